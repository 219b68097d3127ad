"""Writes a workload's files into a folder, from which each contender loads what it needs.

usage: prepare.py WORKLOAD FOLDER
"""

import json
import sys
import time
from pathlib import Path

import torch
import workloads
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode


def main(workload: str, folder: Path) -> None:
    model, input = workloads.load(workload)
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(model, folder / "model.pt")
    with torch.no_grad():
        torch.save((input, model(input)), folder / "call.pt")
        # The counter does not know the CPU's fused attention, nor oneDNN's LSTM.
        plain = torch.backends.mkldnn.flags(enabled=False)
        with plain, sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            model(input)
        start = time.perf_counter()
        torch.onnx.export(model, (input,), folder / "model.onnx", verbose=False)
    facts = {
        "operations": counter.get_total_flops(),
        "export_seconds": time.perf_counter() - start,
        "imports": sorted({type(module).__module__ for module in model.modules()}),
    }
    (folder / "facts.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
