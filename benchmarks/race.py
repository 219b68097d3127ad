"""Races optimize() against stock eager mode and torch.compile with freezing.

Each contender has its own process, and they take turns, so that a noisy machine slows them alike.
A contender is named CONTENDER, or CONTENDER:ISA to run it under that INTEL_EXT_ISA.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from workloads import WORKLOADS

from intel_ext.cli.info import cpu_name
from intel_ext.difference import relative_difference

# Idle OpenMP threads spin for a while, and would slow the next contender.
PAUSE_SECONDS = 0.1


class Entrant:
    def __init__(self, name: str, workload: str, dtype: str, threads: int, folder: Path) -> None:
        self.name = name
        contender, _, isa = name.partition(":")
        output = folder / f"{name}-{dtype}.pt"
        # A new folder makes the compiler start from a cold cache.
        environment = {
            **os.environ,
            "TORCHINDUCTOR_CACHE_DIR": str(folder / dtype),
            "TMPDIR": str(folder),
        }
        if isa:
            environment["INTEL_EXT_ISA"] = isa
        script = Path(__file__).with_name("contenders.py")
        self.process = subprocess.Popen(
            [sys.executable, script, contender, workload, dtype, str(threads), output],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
        )
        self.first_result = self._reply()
        self.output = torch.load(output)
        self.dtype = dtype
        self.turns: list[float] = []

    def _reply(self) -> Any:
        if not (line := self.process.stdout.readline()):
            raise SystemExit(f"{self.name} failed; its error is above")
        return json.loads(line)

    def take_turn(self, seconds: float) -> None:
        time.sleep(PAUSE_SECONDS)
        print(seconds, file=self.process.stdin, flush=True)
        self.turns.append(statistics.median(self._reply()))


def race(workload: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        entrants = []
        for dtype in options.dtypes:
            for name in options.contenders:
                print(f"{workload} {dtype}: starting {name}", file=sys.stderr)
                entrants.append(Entrant(name, workload, dtype, options.threads, folder))
                stack.enter_context(entrants[-1].process)
        for _ in range(options.rounds):
            for entrant in entrants:
                entrant.take_turn(options.seconds)

    rows = []
    for entrant in entrants:
        peers = [e for e in entrants if e.dtype == entrant.dtype]
        ours = next((e for e in peers if e.name.startswith("intel_ext")), peers[0])
        ratios = [a / b for a, b in zip(entrant.turns, ours.turns, strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
        rows.append(
            {
                "workload": workload,
                "dtype": entrant.dtype,
                "contender": entrant.name,
                "milliseconds": statistics.median(entrant.turns) * 1e3,
                "times_ours": middle,
                "times_ours_quartiles": [low, high],
                "first_result_seconds": entrant.first_result,
                "difference": relative_difference(entrant.output, entrants[0].output),
            }
        )
    return rows


def main() -> None:
    native_bf16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", default=["eager", "inductor", "intel_ext"])
    parser.add_argument(
        "--dtypes",
        nargs="+",
        choices=["float32", "bfloat16"],
        default=["float32", "bfloat16"] if native_bf16 else ["float32"],
    )
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=9, help="turns for each; at least 2")
    parser.add_argument("--seconds", type=float, default=0.3, help="of each turn")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()

    print(f"{cpu_name()}, {options.threads} threads, torch {torch.__version__}")
    print("Differences are from the first contender in the first dtype.\n")
    print("| workload | dtype | contender | ms | times ours (quartiles) | first, s | difference |")
    print("|---|---|---|---|---|---|---|")
    results = []
    for workload in options.workloads:
        for row in race(workload, options):
            results.append(row)
            print(
                "| {workload} | {dtype} | {contender} | {milliseconds:.1f} | {times_ours:.2f} "
                "({times_ours_quartiles[0]:.2f} to {times_ours_quartiles[1]:.2f}) "
                "| {first_result_seconds:.2f} | {difference:.0e} |".format(**row),
                flush=True,
            )
    if options.json:
        options.json.write_text(json.dumps({"cpu": cpu_name(), "results": results}, indent=2))


if __name__ == "__main__":
    main()
