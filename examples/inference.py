"""Classifies a photograph eagerly, stock and optimized."""

import photograph
import torch

import intel_ext

model, image, dtypes = photograph.load(__doc__)

with torch.no_grad():
    photograph.show("stock", model(image))
    for dtype in dtypes:
        photograph.show(f"optimized, {dtype}", intel_ext.optimize(model, dtype)(image))
