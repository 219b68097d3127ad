"""IPEX's functions for language models, in stock ops that `optimize` fuses."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import indirect_access_kv_cache_attention as indirect_access_kv_cache_attention
from .attention import varlen_attention as varlen_attention
from .modules import FastLayerNorm, RMSNorm
from .rotary import rotary_embedding as rotary_embedding

rms_norm = RMSNorm.apply_function
fast_layer_norm = FastLayerNorm.apply_function


def silu_mul(x: Tensor, y: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.mul(F.silu(x), y, out=out)


def gelu_mul(x: Tensor, y: Tensor, out: Tensor | None = None, approximate: str = "none") -> Tensor:
    return torch.mul(F.gelu(x, approximate=approximate), y, out=out)


def _summed(residual: Tensor | None, x: Tensor, add_back: bool) -> Tensor:
    return x if residual is None else residual.add_(x) if add_back else residual + x


def add_rms_norm(
    residual: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    add_back: bool = False,
) -> Tensor:
    normed = rms_norm(_summed(residual, x, add_back), weight, eps)
    return normed if bias is None else normed + bias


def add_layer_norm(
    residual: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    add_back: bool = False,
) -> Tensor:
    return F.layer_norm(_summed(residual, x, add_back), weight.shape, weight, bias, eps)
