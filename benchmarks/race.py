"""Races optimize() against stock PyTorch and against the other ways to run a model on a CPU.

Each contender has its own process, and they take turns, so that a noisy machine slows them alike.
A contender is named CONTENDER, or CONTENDER:ISA to run it under that INTEL_EXT_ISA.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import results
import torch
from ceiling import Ceiling
from contenders import CONTENDERS
from workloads import SUITE, WORKLOADS

from intel_ext import _C
from intel_ext.cli.info import cpu_name
from intel_ext.inspection.difference import relative_difference

HERE = Path(__file__).parent
# Idle threads spin for a while, and would slow the next contender.
PAUSE_SECONDS = 0.15
# From stock fp32. Random weights amplify rounding far more than trained ones do.
LARGEST_DIFFERENCE = {"float32": 2e-3, "bfloat16": 0.8, "float16": 0.1}


class Entrant:
    def __init__(
        self,
        name: str,
        files: Path,
        dtype: str,
        options: argparse.Namespace,
        folder: Path,
        largest_difference: float | None = None,
        program: Sequence[str | Path] = (),
    ) -> None:
        """`program` stands in for contenders.py, with its last two arguments and its replies."""
        self.name = name
        self.dtype = dtype
        contender, _, isa = name.partition(":")
        output = folder / f"{name}-{dtype}.pt"
        # A new folder makes the compiler start from a cold cache.
        environment = {
            **os.environ,
            "TORCHINDUCTOR_CACHE_DIR": str(folder / name / dtype),
            "TMPDIR": str(folder),
        }
        if isa:
            environment["INTEL_EXT_ISA"] = isa
        python = options.ipex_python if contender == "ipex" else sys.executable
        program = program or [python, HERE / "contenders.py", contender, files, dtype]
        self.process = subprocess.Popen(
            [*program, str(options.threads), output],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
        )
        self.figures = self._reply()
        difference = relative_difference(torch.load(output), torch.load(files / "call.pt")[1])
        if not difference <= (largest_difference or LARGEST_DIFFERENCE[dtype]):
            raise SystemExit(f"{name} in {dtype} differs from stock by {difference:.1e}")
        self.figures["difference"] = difference
        self.turns: list[float] = []

    def _reply(self) -> Any:
        while not (line := self.process.stdout.readline()).startswith(("{", "[")):
            if not line:
                raise SystemExit(f"{self.name} failed; its error is above")
        return json.loads(line)

    def take_turn(self, seconds: float) -> None:
        time.sleep(PAUSE_SECONDS)
        print(seconds, file=self.process.stdin, flush=True)
        self.turns.append(statistics.median(self._reply()))


def ratio_quartiles(above: list[float], below: list[float]) -> list[float]:
    """Of the ratios within each round, which a machine's drift leaves alone."""
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    return statistics.quantiles(ratios, n=4, method="inclusive")


def machine(threads: int) -> str:
    return f"{cpu_name()}, {_C.active_target()}, {threads} threads"


def prepared(workload: str, folder: Path) -> Path:
    files = folder / torch.__version__ / workload
    if not (files / "facts.json").exists():
        print(f"{workload}: exporting", file=sys.stderr)
        subprocess.run([sys.executable, HERE / "prepare.py", workload, files], check=True)
    return files


def race(workload: str, options: argparse.Namespace, ceiling: Ceiling) -> list[dict[str, Any]]:
    files = prepared(workload, options.folder)
    ceilings: dict[str, list[float]] = {dtype: [] for dtype in options.dtypes}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        entrants = []
        for dtype in options.dtypes:
            for name in options.contenders:
                if name != "onnxruntime" or dtype == "float32":  # it has no bf16 on x86
                    print(f"{workload} {dtype}: starting {name}", file=sys.stderr)
                    entrants.append(Entrant(name, files, dtype, options, folder))
                    stack.enter_context(entrants[-1].process)
        for _ in range(options.rounds):
            for entrant in entrants:
                entrant.take_turn(options.seconds)
            time.sleep(PAUSE_SECONDS)
            for dtype, found in ceilings.items():
                found.append(ceiling.measure(dtype, options.threads))

    operations = json.loads((files / "facts.json").read_text())["operations"]
    rows = []
    for entrant in entrants:
        first = next(e for e in entrants if e.dtype == entrant.dtype)
        low, middle, high = ratio_quartiles(entrant.turns, first.turns)
        widest = next(e for e in entrants if e.name == entrant.name)
        seconds = statistics.median(entrant.turns)
        rate = statistics.median(ceilings[entrant.dtype])
        rows.append(
            {
                "workload": workload,
                "dtype": entrant.dtype,
                "contender": entrant.name,
                "milliseconds": seconds * 1e3,
                "ratio": middle,
                "ratio_quartiles": [low, high],
                "gain_from_dtype": ratio_quartiles(widest.turns, entrant.turns)[1],
                "ceiling_gflops": rate / 1e9,
                "share_of_ceiling": operations / seconds / rate,
                **entrant.figures,
            }
        )
    return rows


def installed(ipex_python: str | None) -> list[str]:
    names = ["intel_ext", "eager", "inductor", "onnxruntime", "openvino", "zentorch"]
    found = [name for name in names if importlib.util.find_spec(CONTENDERS[name][1])]
    return found + ["ipex"] * (ipex_python is not None)


def main() -> None:
    native_bf16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=SUITE)
    parser.add_argument(
        "--contenders",
        nargs="+",
        help=f"of {', '.join(CONTENDERS)}; ratios are to the first (default: those installed)",
    )
    parser.add_argument(
        "--dtypes",
        nargs="+",
        choices=list(LARGEST_DIFFERENCE),
        default=["float32", "bfloat16"] if native_bf16 else ["float32"],
    )
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=9, help="turns for each; at least 2")
    parser.add_argument("--seconds", type=float, default=0.4, help="of each turn")
    parser.add_argument("--ipex-python", help="the Python of an environment that has IPEX")
    parser.add_argument(
        "--folder",
        type=Path,
        default=HERE.parent / "build/race",
        help="for the exported models, race.json and race.svg",
    )
    options = parser.parse_args()
    options.contenders = options.contenders or installed(options.ipex_python)
    for name in options.contenders:
        if name.partition(":")[0] not in CONTENDERS or (name == "ipex" and not options.ipex_python):
            parser.error(f"'{name}' is no contender, or needs --ipex-python")

    record: dict[str, Any] = {
        "machine": machine(options.threads),
        "torch": torch.__version__,
        "rows": [],
    }
    ceiling = Ceiling()
    for workload in options.workloads:
        record["rows"] += race(workload, options, ceiling)
        (options.folder / "race.json").write_text(json.dumps(record, indent=2))
    results.show(record, options.folder / "race.svg")


if __name__ == "__main__":
    main()
