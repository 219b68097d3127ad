"""The settings of one call to `intel_ext::quantized_layer`, and the call."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .fused_call import FusedCall


@dataclass(frozen=True)
class Form:
    shape: tuple[int, ...]  # of the float weight
    group_size: int
    rounding: str
    dtype: torch.dtype  # of the float weight, and so of the result


class Tensors(NamedTuple):
    """What stands in a weight's place. The layer owns the first five."""

    levels: Any
    scale: Any
    zero: Any
    input_grid: Any
    smoothing: Any
    before_grid: Any = None
    out_grid: Any = None


def quantized_layer(
    input: Tensor,
    weight: tuple[Any, ...],
    bias: Tensor | None,
    form: tuple[Any, ...],
    window: tuple[Any, ...],
) -> Any:
    """The layer alone. `form` has a `Form`'s fields, and `window` is (stride, padding, dilation,
    groups), or empty."""
    shape, group_size, rounding, dtype = form
    levels, scale, zero, input_grid, smoothing = weight
    operands = input, levels, scale, zero, shape, group_size, rounding, bias, input_grid, smoothing
    return torch.ops.intel_ext.quantized_layer(*operands, None, None, *window, out_dtype=dtype)


class QuantizedCall(FusedCall):
    def route(self, weight: Any) -> str:
        return super().route(weight[0] if isinstance(weight, tuple) else weight)

    def run_in_steps(self, input: Any, weight: Any, bias: Any, *rest: Any) -> Any:
        self.ran_in_steps = True
        g, tensors = self.geometry, Tensors(*weight)
        window = (g.stride, g.padding, g.dilation, g.groups) if g else ()
        y = quantized_layer(input, tensors[:5], bias, tuple(vars(self.form).values()), window)
        *norm, before, slope, after = rest
        if (grid := tensors.before_grid) is not None:
            before = ((before - grid[1]) * grid[0]).to(y.dtype)
        y = self._stock_tail(y, *norm, before, slope, after)
        if (grid := tensors.out_grid) is not None:
            y = (y.float() / grid[0] + grid[1]).round().clamp(0, 255).to(torch.uint8)
        return y
