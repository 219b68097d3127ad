"""How the time of an optimized model follows the threads, and its batch.

The simulated figures cut each kernel up for --simulate cores and time the shares one by one. They
leave out memory's bandwidth, the cost of meeting, and the help that an idle worker gives.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import workloads
from race import machine

import intel_ext
from intel_ext import _C

Call = Callable[[], object]
ROUNDS = 9


def seconds(call: Call, threads: int) -> float:
    torch.set_num_threads(threads)
    times: list[float] = []
    while len(times) < 5 or sum(times) < 0.2:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def ratio(above: Callable[[], float], below: Callable[[], float]) -> float:
    return statistics.median(above() / below() for _ in range(ROUNDS))


def simulated(call: Call, cores: int) -> tuple[float, float]:
    """The share of the time that has one worker, and the speed-up by the critical path."""
    found = []
    for _ in range(ROUNDS):
        alone = seconds(call, 1)
        _C.simulate_cores(cores)
        start = time.perf_counter()
        call()
        whole = time.perf_counter() - start
        shared, longest = _C.simulate_cores(0)
        found.append(((whole - shared) / alone, alone / (whole - shared + longest)))
    serial, speed_up = map(statistics.median, zip(*found, strict=True))
    return serial, speed_up


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    usual = ["resnet50-b1", "mobilenet_v3_large-b1", "bert-base-128", "minilm-l6-32"]
    parser.add_argument("--workloads", nargs="+", choices=workloads.WORKLOADS, default=usual)
    parser.add_argument("--simulate", type=int, default=16, metavar="CORES")
    options = parser.parse_args()

    torch.set_grad_enabled(False)
    cores = min(torch.get_num_threads(), len(os.sched_getaffinity(0)))
    counts = sorted({cores, *(2**n for n in range(1, cores.bit_length()))})
    titles = [
        *(f"speed-up on {count}" for count in counts),
        f"time with {4 * cores} threads over {cores}",
        "time at batch 10 over 1",
        "serial share, simulated",
        f"speed-up on {options.simulate}, simulated",
    ]
    print(f"{machine(cores)}\n\n| workload | {' | '.join(titles)} |\n|---|{'---|' * len(titles)}")
    for name in options.workloads:
        model, one = workloads.load(name)
        model = intel_ext.optimize(model, inplace=True)
        call, of_ten = partial(model, one), partial(model, torch.cat([one] * 10))
        on = {count: partial(seconds, call, count) for count in (1, *counts, 4 * cores)}
        ratios = [ratio(on[1], on[count]) for count in counts]
        ratios += ratio(on[4 * cores], on[cores]), ratio(partial(seconds, of_ten, cores), on[cores])
        serial, speed_up = simulated(call, options.simulate)
        figures = [*(f"{r:.2f}" for r in ratios), f"{serial:.1%}", f"{speed_up:.1f}"]
        print(f"| {name} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
