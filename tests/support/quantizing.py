"""Quantizes with any config, and says what came of it."""

import torch

from intel_ext import quantize
from intel_ext.nn.quantized import QuantizedModule
from intel_ext.quantization import SmoothQuant, Static


def quantized(model, config, x):
    """`x` is the calibration, if the config takes one."""
    return quantize(model, config, [x] if isinstance(config, Static | SmoothQuant) else None)


def error(actual, exact):
    assert (actual.shape, actual.dtype) == (exact.shape, exact.dtype)
    actual, exact = actual.detach().float(), exact.detach().float()
    return float(torch.dist(actual, exact) / exact.norm())


def schemes(model):
    return {n: m.scheme for n, m in model.named_modules() if isinstance(m, QuantizedModule)}
