"""Times a whole training step (forward, backward, update), and measures its peak memory.

Each contender has its own process, and they take turns.
"""

import argparse
import importlib
import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from ceiling import Ceiling
from contenders import megabytes
from torch.utils.flop_counter import FlopCounterMode
from training_jobs import JOBS, SUITE, load

# Stock's two tuned ways both have channels-last and `fused=True`.
CONTENDERS = ("intel_ext", "eager", "tuned", "inductor")
SHORTEST_TURN = 0.2  # seconds


def prepare(contender: str, workload: str, dtype: torch.dtype) -> Callable[[], float]:
    """Returns a function that takes a step and returns its loss."""
    import intel_ext

    job = load(workload)
    model, x = job.model, job.x
    is_tuned = contender in ("tuned", "inductor")
    if is_tuned and x.dim() == 4:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        x = x.contiguous(memory_format=torch.channels_last)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = job.optimizer(trained, fused=is_tuned or None)
    if contender == "intel_ext":
        model, optimizer = intel_ext.optimize(model, optimizer, dtype)
    call = torch.compile(model) if contender == "inductor" else model

    def step() -> float:
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = job.loss(call, x, job.labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def serve(contender: str, workload: str, dtype: torch.dtype) -> None:
    """Takes a turn for each line of input."""
    for library in ("intel_ext", "peft", "torchvision"):  # so that the peak leaves them out
        importlib.import_module(library)
    Path("/proc/self/clear_refs").write_text("5")
    after_imports = megabytes("VmRSS")
    step = prepare(contender, workload, dtype)
    for _ in sys.stdin:
        times: list[float] = []
        while sum(times) < SHORTEST_TURN:
            start = time.perf_counter()
            loss = step()
            times.append(time.perf_counter() - start)
        peak = megabytes("VmHWM") - after_imports
        print(json.dumps([statistics.median(times), loss, peak]), flush=True)


def _convolution_backward(gradient: Any, _: Any, weight: Any, *rest: Any, **__: Any) -> int:
    return 2 * math.prod(gradient) * math.prod(weight[1:]) * sum(rest[-1][:2])


def _attention(query: Any, key: Any, _: Any, p: Any = 0, causal: bool = False, **__: Any) -> int:
    """Both passes, without the half that a causal mask hides."""
    return 12 * math.prod(query) * key[2] // (1 + causal)


def operations(workload: str) -> int:
    """Of a step's products, by the direct algorithms."""
    job, aten = load(workload), torch.ops.aten
    formulas = {
        aten.convolution_backward: _convolution_backward,  # torch's own ignores groups
        aten._scaled_dot_product_flash_attention_for_cpu: _attention,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda *_, **__: 0,
    }
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    with torch.backends.mkldnn.flags(enabled=not workload.startswith("lstm")), counter:
        job.loss(job.model, job.x, job.labels).backward()
    return counter.get_total_flops()


def race(workload: str, options: argparse.Namespace, ceiling: Ceiling) -> None:
    names = options.contenders
    turns: dict[str, list[list[float]]] = {name: [] for name in names}
    rates = []
    with ExitStack() as stack:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = sys.executable, __file__, "--workloads", workload, "--dtype", options.dtype
        processes = {
            name: stack.enter_context(subprocess.Popen([*command, "--serve", name], **pipes))
            for name in names
        }
        for _ in range(options.rounds + 2):
            for name, process in processes.items():
                time.sleep(0.15)  # idle threads spin for a while
                print(file=process.stdin, flush=True)
                if not (line := process.stdout.readline()):
                    raise SystemExit(f"{name} failed; its error is above")
                turns[name].append(json.loads(line))
            time.sleep(0.15)
            rates.append(ceiling.measure(options.dtype, torch.get_num_threads()))

    seconds = statistics.median(turn[0] for turn in turns[names[0]][2:])
    share = operations(workload) / seconds / statistics.median(rates)
    print(f"{workload}, {options.dtype}: {names[0]} reaches {share:.0%} of the ceiling", flush=True)
    for name, found in turns.items():
        ratios = [a[0] / b[0] for a, b in zip(found[2:], turns[names[0]][2:], strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
        print(
            f"  {name:14}{statistics.median(turn[0] for turn in found[2:]) * 1e3:7.1f} ms  "
            f"{middle:.2f} ({low:.2f} to {high:.2f})  first step {found[0][0]:5.1f} s  "
            f"peak {found[-1][2]:5.0f} MB  loss {found[0][1]:.4f} to {found[-1][1]:.4f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=JOBS, default=SUITE)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=9, help="at least 2")
    parser.add_argument("--serve", choices=CONTENDERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve, options.workloads[0], getattr(torch, options.dtype))
    ceiling = Ceiling()
    for workload in options.workloads:
        race(workload, options, ceiling)


if __name__ == "__main__":
    main()
