"""IPEX's functions for language models, in stock ops that `optimize` fuses."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .modules import FastLayerNorm, RMSNorm

rms_norm = RMSNorm.apply_function
fast_layer_norm = FastLayerNorm.apply_function


def silu_mul(x: Tensor, y: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.mul(F.silu(x), y, out=out)


def gelu_mul(x: Tensor, y: Tensor, out: Tensor | None = None, approximate: str = "none") -> Tensor:
    return torch.mul(F.gelu(x, approximate=approximate), y, out=out)
