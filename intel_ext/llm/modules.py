"""IPEX's building blocks for language models. `optimize` finds the same in a model's own code."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..nn.fused import FusedLinear
from .attention import IndirectAccessKVCacheAttention as IndirectAccessKVCacheAttention
from .attention import PagedAttention as PagedAttention
from .attention import VarlenAttention as VarlenAttention
from .rotary import RotaryEmbedding as RotaryEmbedding


class LinearSilu(FusedLinear):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear, activation=nn.SiLU())


class LinearRelu(FusedLinear):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear, activation=nn.ReLU())


class LinearGelu(FusedLinear):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear, activation=nn.GELU())


class LinearNewGelu(FusedLinear):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear, activation=nn.GELU("tanh"))


class LinearMul(nn.Module):
    def __init__(self, linear: nn.Linear, activation: nn.Module | None = None) -> None:
        super().__init__()
        self.linear = FusedLinear(linear, activation=activation, after_op="mul")

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        result: Tensor = self.linear(x, after=y)
        return result


class LinearSiluMul(LinearMul):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear, nn.SiLU())


class Linear2SiluMul(nn.Module):
    def __init__(self, linear_s: nn.Linear, linear_m: nn.Linear) -> None:
        super().__init__()
        self.gate, self.up = LinearSiluMul(linear_s), FusedLinear(linear_m)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.gate(x, self.up(x))
        return result


class LinearAdd(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = FusedLinear(linear)

    def forward(self, x: Tensor, y: Tensor, z: Tensor | None = None) -> Tensor:
        result: Tensor = self.linear(x, before=y, after=z)
        return result


class LinearAddAdd(LinearAdd):
    pass


class RMSNorm(nn.RMSNorm):
    def __init__(self, hidden_size: int, eps: float = 1e-6, weight: Tensor | None = None) -> None:
        super().__init__(hidden_size, eps)
        if weight is not None:
            self.weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight)

    @staticmethod
    def apply_function(hidden_states: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(hidden_states, weight.shape, weight, eps)


class FastLayerNorm(nn.LayerNorm):
    def __init__(
        self, normalized_shape: list[int], eps: float, weight: Tensor, bias: Tensor | None = None
    ) -> None:
        super().__init__(normalized_shape, eps, bias=False)
        for name, t in (("weight", weight), ("bias", bias)):
            setattr(self, name, t if isinstance(t, nn.Parameter | None) else nn.Parameter(t))

    @staticmethod
    def apply_function(
        hidden_states: Tensor, normalized_shape: Any, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        shape = [normalized_shape] if isinstance(normalized_shape, int) else normalized_shape
        return F.layer_norm(hidden_states, shape, weight, bias, eps)
