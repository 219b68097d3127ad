"""How the time of an optimized model grows with its batch."""

import statistics
import time

import torch
import workloads
from torch import Tensor, nn

import intel_ext


def seconds(model: nn.Module, input: Tensor, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        model(input)
    return (time.perf_counter() - start) / calls


def main() -> None:
    torch.set_grad_enabled(False)
    print("| workload | time at batch 10 over time at batch 1 |\n|---|---|")
    for name in ("resnet50-b1", "mobilenet_v3_large-b1", "efficientnet_b0-b1", "minilm-l6-32"):
        model, one = workloads.load(name)
        model, ten = intel_ext.optimize(model, inplace=True), torch.cat([one] * 10)
        ratios = [seconds(model, ten, 1) / seconds(model, one, 10) for _ in range(10)]
        print(f"| {name} | {statistics.median(ratios[3:]):.1f} |", flush=True)


if __name__ == "__main__":
    main()
