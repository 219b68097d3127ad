"""Looks among several hundred random layer shapes for one that optimize() makes slower."""

import argparse
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import intel_ext

MOST_OPERATIONS = 4e8


class Attention(nn.Module):
    def __init__(self, heads: int, features: int, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.norm = nn.LayerNorm(heads * features)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(x).view(x.shape[0], x.shape[1], self.heads, -1).transpose(1, 2)
        return F.scaled_dot_product_attention(y, y, y, is_causal=self.causal)

    def extra_repr(self) -> str:
        return f"heads={self.heads}, causal={self.causal}"


def layers(seed: int) -> Iterator[tuple[nn.Module, Tensor]]:
    pick = random.Random(seed).choice
    widths = [1, 2, 3, 7, 16, 24, 33, 64, 100, 128, 255, 256, 512, 768, 1001, 2048, 4096]
    while True:
        others = ["depthwise", "grouped", "1-D", "3-D", "transposed", "attention"]
        kind = pick(["linear"] * 3 + ["dense"] * 4 + others)
        batch = pick([1, 1, 2, 8])
        if kind == "linear":
            rows, inputs, outputs = pick([5, 9, 12, *widths]), pick(widths), pick(widths)
            if 2 * rows * inputs * outputs < MOST_OPERATIONS:
                yield nn.Linear(inputs, outputs), torch.randn(rows, inputs)
        elif kind == "attention":
            heads, features, tokens = pick([1, 4, 12]), pick([8, 64, 80]), pick(widths[:13])
            if 4 * batch * heads * features * tokens**2 < MOST_OPERATIONS:
                x = torch.randn(batch, tokens, heads * features)
                yield Attention(heads, features, pick([False, True])), x
        else:
            groups = {"depthwise": pick(widths[1:14]), "grouped": pick([2, 3, 8, 32])}.get(kind, 1)
            choices = {"depthwise": [1], "grouped": widths[:8]}.get(kind, widths[:13])
            inputs, outputs = groups * pick(choices), groups * pick(choices)
            kernel, stride, dilation = (
                pick([1, 1, 2, 3, 3, 3, 5, 7]),
                pick([1, 1, 2]),
                pick([1, 1, 1, 2]),
            )
            side = pick([1, 2, 5, 7, 14, 17, 28, 56, 112])
            axes = {"1-D": 1, "3-D": 3, "transposed": pick([1, 2, 2, 3])}.get(kind, 2)
            sides = [[side * side], [side, side], [side // 2 + 1] * 3][axes - 1]
            make = getattr(nn, f"Conv{'Transpose' * (kind == 'transposed')}{axes}d")
            padding = (kernel - (kind == "transposed")) // 2 * dilation
            layer = make(inputs, outputs, kernel, stride, padding, dilation=dilation, groups=groups)
            pixels = batch * math.prod(sides)
            if (
                2 * pixels * layer.weight.numel() < MOST_OPERATIONS
                and pixels * (inputs + outputs) < 4e6
            ):
                x = torch.randn(batch, inputs, *sides)
                last = axes > 1 and pick([False, True])
                yield layer, x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x


def ratio(ours: Callable, stock: Callable, x: Tensor, turns: int) -> tuple[float, float]:
    """Our time over stock's, and stock's in seconds."""

    def seconds(model: Callable) -> float:
        start, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < 1e-3 or not calls:
            model(x)
            calls += 1
        return elapsed / calls

    pairs = [(seconds(ours), seconds(stock)) for _ in range(turns + 2)][2:]
    return statistics.median(a / b for a, b in pairs), statistics.median(b for _, b in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    ratios = []
    for _, (layer, x) in zip(range(options.count), layers(options.seed), strict=False):
        optimized = intel_ext.optimize(layer)
        found, seconds = ratio(optimized, layer, x, 5)
        if found > 1:  # looks again, for longer
            found, seconds = ratio(optimized, layer, x, 25)
        if found > 1.1:
            name = " ".join(repr(layer).split())
            layout = "" if x.is_contiguous() else " channels-last"
            print(f"{found:5.2f} of {seconds * 1e6:6.0f} us  {list(x.shape)}{layout} {name}")
        ratios.append(found)
    print(
        f"Our time over stock's, of {len(ratios)}: mean {statistics.geometric_mean(ratios):.2f}, "
        f"highest {max(ratios):.2f}; {sum(r > 1.1 for r in ratios)} over 1.1"
    )


if __name__ == "__main__":
    main()
