"""GFLOP/s of single layers on each route, with cold weights as in a real model.

The choices in csrc/ops/route.cpp and csrc/cpu/kernels/methods.cpp rest on this.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from intel_ext import _C

# rows, inputs, outputs
LINEAR = [
    (1, 2048, 1000), (4, 768, 3072), (8, 768, 3072), (16, 768, 3072), (32, 384, 1536),
    (128, 768, 768), (128, 768, 3072), (128, 3072, 768), (197, 768, 2304), (512, 768, 3072),
    (3136, 96, 384), (3136, 384, 96), (4096, 256, 10), (64, 8192, 2048),
]  # fmt: skip
# side, inputs, outputs, kernel, stride, groups
CONVOLUTION = [
    (224, 3, 64, 7, 2, 1), (224, 3, 16, 3, 2, 1), (56, 64, 64, 3, 1, 1), (56, 64, 256, 1, 1, 1),
    (56, 256, 64, 1, 1, 1), (28, 128, 128, 3, 1, 1), (28, 128, 512, 1, 1, 1),
    (14, 256, 256, 3, 1, 1), (14, 1024, 256, 1, 1, 1), (14, 1024, 2048, 1, 2, 1),
    (7, 512, 512, 3, 1, 1), (7, 512, 2048, 1, 1, 1), (112, 16, 64, 1, 1, 1), (56, 72, 24, 1, 1, 1),
    (112, 16, 16, 3, 1, 16), (112, 64, 64, 3, 2, 64), (28, 120, 120, 5, 1, 120),
    (14, 672, 672, 3, 1, 672), (7, 960, 960, 5, 1, 960), (56, 96, 96, 7, 1, 96),
    (56, 128, 128, 3, 1, 32), (28, 256, 256, 3, 1, 32), (14, 512, 512, 3, 1, 32),
    (56, 60, 60, 3, 1, 20), (28, 256, 128, 3, 1, 32), (28, 240, 240, 3, 1, 40),
    (28, 240, 240, 3, 1, 10), (56, 128, 64, 3, 1, 64), (56, 32, 64, 3, 1, 32),
    (56, 64, 64, 3, 1, 32), (112, 64, 3, 3, 1, 1), (112, 64, 1, 3, 1, 1),
]  # fmt: skip
ROUTES = ("intel_ext", "int16", "onednn", "stock")
COLD_BYTES = 96 << 20  # more than the last-level cache


def rates(
    ours: Callable, eager: Callable, shape: tuple[int, ...], dtype: torch.dtype
) -> list[float]:
    """For each route, and then for stock eager mode."""
    first = torch.randn(shape)
    flops = 2 * eager(first.to(dtype)).numel() * first[0].numel()
    count = max(2, min(COLD_BYTES // first.nbytes, int(2e9 // flops), 200))
    contenders = [(route, ours, [first.clone() for _ in range(count)]) for route in ROUTES[:3]]
    cast = [first.to(dtype, copy=True) for _ in range(count)]
    contenders += [("stock", ours, cast), (None, eager, cast)]
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(8):
        for (route, run, weights), found in zip(contenders, times, strict=True):
            _C.force_route(route)
            start = time.perf_counter()
            for weight in weights:
                run(weight)
            found.append((time.perf_counter() - start) / count)
    return [flops / statistics.median(found[1:]) / 1e9 for found in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--only", choices=["linear", "convolution"])
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype)

    def show(name: str, figures: list[float]) -> None:
        print(f"{name:40}" + "".join(f"{figure:10.1f}" for figure in figures), flush=True)

    print(f"{_C.active_target():40}" + "".join(f"{name:>10}" for name in (*ROUTES, "eager")))
    for rows, inputs, outputs in LINEAR if options.only != "convolution" else []:
        x = torch.randn(rows, inputs, dtype=dtype)
        ours = partial(torch.ops.intel_ext.linear, x, dtype=dtype)
        show(
            f"linear {rows} x {inputs} -> {outputs}",
            rates(ours, partial(F.linear, x), (outputs, inputs), dtype),
        )
    for side, inputs, outputs, k, stride, groups in CONVOLUTION if options.only != "linear" else []:
        x = torch.randn(1, inputs, side, side, dtype=dtype).to(memory_format=torch.channels_last)
        geometry = {"stride": [stride] * 2, "padding": [k // 2] * 2, "groups": groups}
        ours = partial(torch.ops.intel_ext.convolution, x, dtype=dtype, **geometry)
        show(
            f"conv {side}^2 {inputs} -> {outputs} k{k} s{stride} g{groups}",
            rates(ours, partial(F.conv2d, x, **geometry), (outputs, inputs // groups, k, k), dtype),
        )


if __name__ == "__main__":
    main()
