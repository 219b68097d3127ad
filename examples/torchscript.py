"""Optimize, trace, freeze, save and load, in fp32 and in bf16."""

import tempfile
from pathlib import Path

import photograph
import torch

import intel_ext

model, image = photograph.load(__doc__)

with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
    photograph.show("stock", model(image))

    for dtype in (torch.float32, torch.bfloat16):
        optimized = intel_ext.optimize(model, dtype=dtype)
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            traced = torch.jit.trace(optimized, (image,), check_trace=False, strict=False)
            torch.jit.freeze(traced).save(Path(folder, "model.pt"))
        photograph.show(f"frozen, {dtype}", torch.jit.load(Path(folder, "model.pt"))(image))

    # An archive that was made without intel_ext can be optimized too.
    stock_archive = torch.jit.freeze(torch.jit.script(model))
    photograph.show("stock script, optimized", intel_ext.optimize(stock_archive)(image))
