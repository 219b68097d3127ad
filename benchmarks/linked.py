"""Races deployed models, in Python and from a linked C++ program, against the engines.

python    a frozen trace of the optimized model
c++       a stock frozen archive, in a program that is linked with the library
aoti      a lowered program under AOTInductor, in that program; on ResNet-50 unless it is named
stock     the archive in that program, with INTEL_EXT_JIT_FUSION=0; only if it is named

Each contender has its own process, and they take turns. Exports are kept in --folder.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
from contenders import CONTENDERS, ENGINES
from race import HERE, Entrant, machine, prepared, ratio_quartiles
from workloads import WORKLOADS

import intel_ext

SUITE = ["resnet50-b1", "mobilenet_v3_large-b1", "minilm-l6-8", "minilm-l6-32", "mlp"]
OURS = ["python", "c++", "aoti", "stock"]
PROJECT = f"""
cmake_minimum_required(VERSION 3.18)
project(linked LANGUAGES CXX)
set(CMAKE_BUILD_TYPE Release)
find_package(intel_ext_pt_cpu REQUIRED)
add_executable(linked "{HERE / "linked.cpp"}")
target_link_libraries(linked intel_ext::aoti)
"""

Turns = dict[str, list[float]]  # by contender: the median seconds of a call in each round


def build_program(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "CMakeLists.txt").write_text(PROJECT)
    settings = "-GNinja", f"-Dintel_ext_pt_cpu_DIR={intel_ext.cmake_prefix_path}/intel_ext_pt_cpu"
    for arguments in (("-S", folder, "-B", folder, *settings), ("--build", folder)):
        subprocess.run(["cmake", *arguments], check=True, stdout=subprocess.DEVNULL)
    return folder / "linked"


@torch.no_grad()
def exported(files: Path, name: str) -> Path:
    """archive.pt or package.pt2, with input.pt beside it."""
    if not (files / name).exists():
        print(f"{files.name}: writing {name}", file=sys.stderr)
        model = torch.load(files / "model.pt", weights_only=False)
        input, _ = torch.load(files / "call.pt")
        torch.save(input, files / "input.pt")
        unfinished = files / f"unfinished-{name}"
        if name.endswith(".pt2"):
            program = intel_ext.lower(torch.export.export(model, (input,)))
            torch._inductor.aoti_compile_and_package(program, package_path=str(unfinished))
        else:
            traced = torch.jit.trace(model, (input,), check_trace=False, strict=False)
            torch.jit.freeze(traced).save(unfinished)
        unfinished.rename(files / name)
    return files / name


def race(workload: str, names: list[str], program: Path, options: argparse.Namespace) -> Turns:
    files = prepared(workload, options.folder)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        entrants = {}
        for name in names:
            command: list[str | Path] = []
            if name in OURS[1:]:
                model = exported(files, "package.pt2" if name == "aoti" else "archive.pt")
                fusion = f"INTEL_EXT_JIT_FUSION={int(name != 'stock')}"
                command = ["env", fusion, program, model, files / "input.pt"]
            print(f"{workload}: starting {name}", file=sys.stderr)
            contender = "intel_ext-frozen" if name == "python" else name
            entrants[name] = Entrant(contender, files, "float32", options, folder, program=command)
            stack.enter_context(entrants[name].process)
        for _ in range(options.rounds):
            for entrant in entrants.values():
                entrant.take_turn(options.seconds)
    return {name: entrant.turns for name, entrant in entrants.items()}


def speed_ups(turns: Turns) -> dict[str, list[float]]:
    """The quartiles of each of ours over the faster engine, and of AOTInductor over the archive."""
    found = {}
    if engines := [turns[name] for name in ENGINES if name in turns]:
        faster = min(engines, key=statistics.median)
        found = {n: ratio_quartiles(faster, turns[n]) for n in turns if n not in ENGINES}
    if "aoti" in turns and "c++" in turns:
        found["aoti over c++"] = ratio_quartiles(turns["c++"], turns["aoti"])
    return found


def print_table(title: str, rows: dict[str, dict[str, str]]) -> None:
    names = list(dict.fromkeys(name for row in rows.values() for name in row))
    print(f"\n| {title} | {' | '.join(names)} |\n|---|{'---|' * len(names)}")
    for label, row in rows.items():
        print(f"| {label} | {' | '.join(row.get(name, '') for name in names)} |")


def show(results: dict[str, Turns]) -> None:
    times = {
        workload: {name: f"{statistics.median(found) * 1e3:.4g}" for name, found in turns.items()}
        for workload, turns in results.items()
    }
    print_table("ms", times)
    gains = {workload: speed_ups(turns) for workload, turns in results.items()}
    rows = {
        workload: {name: "{1:.2f} ({0:.2f} to {2:.2f})".format(*q) for name, q in found.items()}
        for workload, found in gains.items()
    }
    everywhere = set.intersection(*map(set, gains.values()))
    rows["geometric mean"] = {
        name: f"{statistics.geometric_mean(found[name][1] for found in gains.values()):.2f}"
        for name in everywhere
    }
    if any(gains.values()):
        print_table("times as fast as the faster engine (quartiles)", rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=SUITE)
    others = [name for name in CONTENDERS if name != "ipex"]
    parser.add_argument("--contenders", nargs="+", choices=OURS + others)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=9, help="turns for each; at least 2")
    parser.add_argument("--seconds", type=float, default=0.4, help="of each turn")
    parser.add_argument(
        "--folder",
        type=Path,
        default=HERE.parent / "build/race",
        help="for the exports, which race.py shares, the program and linked.json",
    )
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    options.folder = options.folder.resolve()

    program = build_program(options.folder / "linked")
    results = {}
    for workload in options.workloads:
        usual = ["python", "c++", *["aoti"] * (workload == SUITE[0]), *ENGINES]
        results[workload] = race(workload, options.contenders or usual, program, options)
        (options.folder / "linked.json").write_text(json.dumps(results, indent=2))
    print(f"{machine(options.threads)}, torch {torch.__version__}")
    show(results)


if __name__ == "__main__":
    main()
