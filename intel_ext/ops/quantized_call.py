"""The calls of the quantized ops, and the settings of a fused one."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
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


def _is_for_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def _on_rows(nested: Any, layer: Callable[[Tensor], Tensor]) -> Tensor:
    if nested.layout == torch.jagged:
        ragged = next(i for i, size in enumerate(nested.shape) if not isinstance(size, int))
        parts = layer(nested.values()), nested.offsets(), nested.lengths()
        return torch.nested.nested_tensor_from_jagged(*parts, jagged_dim=ragged)
    pieces = nested.unbind()
    results = layer(torch.cat([piece.flatten(0, -2) for piece in pieces]))
    results = results.split([piece.shape[:-1].numel() for piece in pieces])
    shaped = [r.unflatten(0, p.shape[:-1]) for r, p in zip(results, pieces, strict=True)]
    return torch.nested.as_nested_tensor(shaped)


def dequantize(
    weight: tuple[Any, ...],
    shape: tuple[int, ...],
    group_size: int,
    groups: int,
    rows: Tensor | None = None,
) -> Any:
    """`weight` has the levels, scales and zeros."""
    return torch.ops.intel_ext.dequantize(*weight, shape, group_size, groups, rows)


def in_floats(
    input: Tensor,
    weight: tuple[Any, ...],
    bias: Tensor | None,
    form: tuple[Any, ...],
    window: tuple[Any, ...],
) -> Any:
    """What `quantized_layer` would give in float32 if its input were not rounded."""
    floats = dequantize(weight[:3], form[0], form[1], window[3] if window else 1)
    floats = floats if weight[4] is None else floats * weight[4]
    bias = None if bias is None else bias.float()
    if not window:
        return F.linear(input.float(), floats, bias)
    stride, padding, dilation, groups = window
    axes = len(stride)
    sides = [side for i in reversed(range(axes)) for side in (padding[i], padding[i - axes])]
    convolve = F.conv1d if axes == 1 else F.conv2d
    return convolve(F.pad(input.float(), sides), floats, bias, stride, 0, dilation, groups)


def quantized_experts(input: Tensor, choices: Tensor, weight: tuple[Any, ...], *form: Any) -> Any:
    """`form` has the op's last four arguments."""
    if _is_for_onnx():
        stack = dequantize(weight, *form[:3]).unflatten(0, (form[2], -1))
        return (stack[choices] @ input.float()[..., None])[..., 0].to(input.dtype)
    return torch.ops.intel_ext.quantized_experts(input, choices, *weight, *form)


def quantized_layer(
    input: Tensor,
    weight: tuple[Any, ...],
    bias: Tensor | None,
    form: tuple[Any, ...],
    window: tuple[Any, ...],
) -> Any:
    """The layer alone. `form` has a `Form`'s fields, and `window` is (stride, padding, dilation,
    groups), or empty."""
    if input.is_nested:
        return _on_rows(input, lambda rows: quantized_layer(rows, weight, bias, form, window))
    if _is_for_onnx():
        return in_floats(input, weight, bias, form, window).to(form[3])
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
