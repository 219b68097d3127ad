"""Quantizes ResNet-50 as a user of IPEX would, and saves it as a TorchScript archive."""

import sys

import intel_extension_for_pytorch as ipex
import torch
import torchvision
from intel_extension_for_pytorch.quantization import convert, prepare

torch.manual_seed(0)
model = torchvision.models.resnet50().eval()
data = torch.rand(2, 3, 32, 32)

qconfig_mapping = ipex.quantization.default_static_qconfig_mapping
prepared = prepare(model, qconfig_mapping, example_inputs=data, inplace=False)
with torch.no_grad():
    prepared(data)
    traced = torch.jit.freeze(torch.jit.trace(convert(prepared), data))
traced.save(sys.argv[1])
