"""Runs ResNet-50 as a user of IPEX would, and saves each mode's output to a file."""

import sys

import intel_extension_for_pytorch as ipex
import torch
import torchvision

torch.manual_seed(0)
original = torchvision.models.resnet50().eval()
data = torch.rand(1, 3, 32, 32)

results = {}
for dtype in (torch.float32, torch.bfloat16):
    model = ipex.optimize(original, dtype=dtype)
    with torch.no_grad(), torch.cpu.amp.autocast(enabled=dtype == torch.bfloat16):
        results[dtype, "imperative"] = model(data)
        model = torch.jit.trace(model, data)
        model = torch.jit.freeze(model)
        for _ in range(3):
            results[dtype, "torchscript"] = model(data)
        assert "intel_ext::convolution" in str(model.graph)

torch.save(results, sys.argv[1])
