"""Races our int8 against our fp32 and ONNX Runtime's int8: static for images, dynamic for text.

Each contender has its own process, and they take turns, as in race.py. ONNX Runtime enters in
each form that prepare_int8.py makes, and the fastest counts.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
from race import HERE, Entrant, machine, prepared, ratio_quartiles
from workloads import WORKLOADS

OURS = ("intel_ext-int8", "intel_ext")
CHOICES = [name for name in WORKLOADS if name.startswith(("resnet", "bert", "minilm"))]
# From stock fp32. Random weights amplify rounding, so this catches only an unrelated answer.
LARGEST_DIFFERENCE = 1.0


def onnxruntime_forms(files: Path) -> list[Path]:
    if not (files / "int8").exists():
        print(f"{files.name}: quantizing for ONNX Runtime", file=sys.stderr)
        subprocess.run([sys.executable, HERE / "prepare_int8.py", files], check=True)
    return sorted((files / "int8").iterdir())


def race(workload: str, options: argparse.Namespace) -> dict[str, Entrant]:
    files = prepared(workload, options.folder)
    starts = {name: (name, files) for name in OURS}
    starts |= {f"onnxruntime {f.name}": ("onnxruntime", f) for f in onnxruntime_forms(files)}
    entrants = {}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for label, (name, place) in starts.items():
            print(f"{workload}: starting {label}", file=sys.stderr)
            entrants[label] = Entrant(name, place, "float32", options, folder, LARGEST_DIFFERENCE)
            stack.enter_context(entrants[label].process)
        for _ in range(options.rounds):
            for entrant in entrants.values():
                entrant.take_turn(options.seconds)
    return entrants


def show(workload: str, entrants: dict[str, Entrant]) -> None:
    print(f"\n| {workload} | ms | times {OURS[0]} (quartiles) | difference from stock fp32 |")
    print("|---|---|---|---|")
    ratios = {}
    for label, entrant in entrants.items():
        low, ratios[label], high = ratio_quartiles(entrant.turns, entrants[OURS[0]].turns)
        print(
            f"| {label} | {statistics.median(entrant.turns) * 1e3:.1f} "
            f"| {ratios[label]:.2f} ({low:.2f} to {high:.2f}) "
            f"| {entrant.figures['difference']:.1e} |"
        )
    peer = min(ratios.keys() - set(OURS), key=ratios.get)
    print(
        f"\nOur int8 is {ratios[OURS[1]]:.2f} times as fast as our fp32, "
        f"and {ratios[peer]:.2f} times as fast as the fastest peer, {peer}.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads", nargs="+", choices=CHOICES, default=["resnet50-b1", "bert-base-128"]
    )
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=9, help="turns for each; at least 2")
    parser.add_argument("--seconds", type=float, default=0.4, help="of each turn")
    parser.add_argument(
        "--folder", type=Path, default=HERE.parent / "build/race", help="for the exported models"
    )
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("quartiles need at least 2 rounds")
    print(f"{machine(options.threads)}, torch {torch.__version__}")
    for workload in options.workloads:
        show(workload, race(workload, options))


if __name__ == "__main__":
    main()
