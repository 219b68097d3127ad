"""Optimize, trace, freeze, save and load, in each dtype."""

import tempfile
from pathlib import Path

import photograph
import torch

import intel_ext

model, image, dtypes = photograph.load(__doc__)

with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
    photograph.show("stock", model(image))

    for dtype in dtypes:
        optimized = intel_ext.optimize(model, dtype=dtype)
        with intel_ext.autocast(image.device, dtype, cache_enabled=False):
            traced = torch.jit.trace(optimized, (image,), strict=False)
            torch.jit.freeze(traced).save(Path(folder, "model.pt"))
        photograph.show(f"frozen, {dtype}", torch.jit.load(Path(folder, "model.pt"))(image))

    # An archive that was made without intel_ext can be optimized too.
    stock_archive = torch.jit.freeze(torch.jit.script(model))
    photograph.show("stock script, optimized", intel_ext.optimize(stock_archive)(image))
