"""Whole graphs: intel_ext as a backend of torch.compile, and graph_mode."""

import photograph
import torch

import intel_ext

model, image, _ = photograph.load(__doc__)

with torch.no_grad():
    photograph.show("stock", model(image))
    photograph.show("backend", torch.compile(model, backend="intel_ext")(image))
    photograph.show("graph_mode", intel_ext.optimize(model, graph_mode=True)(image))
