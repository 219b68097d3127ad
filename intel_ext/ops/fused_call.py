"""The settings of one call to `intel_ext::convolution` or `intel_ext::linear`, and the call."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F

from .. import _C

# How the model wrote a residual: `y + r`, `r + y` or `y += r`.
Order = Literal["second", "first", "in_place"]

# The stock steps after the layer: (y, mean, var, norm_weight, norm_bias, before, slope, after).
StockTail = Callable[..., Any]


@dataclass(frozen=True)
class Geometry:
    axes: int
    stride: tuple[int, ...]
    padding: tuple[int, ...] | Literal["same"]
    dilation: tuple[int, ...]
    groups: int
    transposed: bool = False
    output_padding: tuple[int, ...] = (0,)


@dataclass(frozen=True)
class Tail:
    norm_eps: float = 1e-5
    norm_promotes: bool = False  # it is written out in tensor ops, whose dtypes promote
    before_order: Order = "second"
    activation: str = "none"
    activation_args: tuple[float, ...] = ()
    after_op: Literal["add", "mul"] = "add"
    after_order: Order = "second"
    # Stock's steps give a result of one channel or one pixel the strides of channels-first.
    resets_strides: bool = False


@dataclass(frozen=True)
class Policy:
    dtype: torch.dtype | None = None
    narrow: bool = False  # the result may stay in `dtype`, since only we read it
    narrow_input: bool = False  # the input may be such a result
    channels_last: bool = False  # the result may be channels-last where stock's is not
    prepack: bool = True
    auto_kernel: bool = True
    winograd: bool = True
    open_ended: bool = False  # in a `torch.jit.trace`, the TorchScript pass may take what is left


class FusedCall:
    """Runs a layer and its tail as one op, or step by step for inputs that the op treats otherwise.

    `geometry` is None for a linear layer, and `form` unless the layer is quantized.
    """

    def __init__(
        self,
        geometry: Geometry | None,
        tail: Tail,
        policy: Policy,
        stock_tail: StockTail,
        form: Any = None,
    ) -> None:
        self.geometry = geometry
        self.tail = tail
        self.policy = policy
        self.form = form
        self._stock_tail = stock_tail
        self.native = _C.FusedCall(geometry, tail, policy, form)
        self.at_once = self.native.call  # returns None if the call must run in steps
        self.ran_in_steps = False  # for `explain`, which resets it
        self._layer_alone: _C.FusedCall | None = None

    def route(self, weight: Any) -> str:
        return self.native.route(weight)

    def run(self, *tensors: Any) -> Any:
        """Takes (input, weight, bias, mean, var, norm_weight, norm_bias, before, slope, after)."""
        result = self.at_once(*tensors)
        return result if result is not None else self.run_in_steps(*tensors)

    def run_in_steps(self, input: Any, weight: Any, bias: Any, *rest: Any) -> Any:
        self.ran_in_steps = True
        if self._layer_alone is None:
            policy = replace(self.policy, narrow=False, channels_last=False)
            self._layer_alone = _C.FusedCall(self.geometry, Tail(), policy, None)
        y = self._layer_alone.call(input, weight, bias, *[None] * len(rest))
        if y is None:
            y = self._stock_layer(input, weight, bias)
        return self._stock_tail(y, *rest)

    def _stock_layer(self, input: Any, weight: Any, bias: Any) -> Any:
        if self.policy.dtype is not None and getattr(input, "dtype", None) == self.policy.dtype:
            input = input.to(weight.dtype)
        g = self.geometry
        if g is None:
            return F.linear(input, weight, bias)
        if g.transposed:
            return getattr(F, f"conv_transpose{g.axes}d")(
                input, weight, bias, g.stride, g.padding, g.output_padding, g.groups, g.dilation
            )
        return getattr(F, f"conv{g.axes}d")(
            input, weight, bias, g.stride, g.padding, g.dilation, g.groups
        )


def convolution_geometry(
    axes: int,
    stride: object,
    padding: object,
    dilation: object,
    groups: object,
    transposed: bool = False,
    output_padding: object = 0,
) -> Geometry | None:
    """Reads the arguments of `F.conv2d` and its kin; None unless they are plain constants."""

    def per_axis(value: object) -> tuple[int, ...] | None:
        values = tuple(value) if isinstance(value, tuple | list) else (value,)
        if len(values) not in (1, axes) or any(type(v) is not int for v in values):
            return None
        return values * (axes // len(values))

    strides, dilations, extra = per_axis(stride), per_axis(dilation), per_axis(output_padding)
    if strides is None or dilations is None or extra is None or type(groups) is not int:
        return None
    if isinstance(padding, str) and not transposed:
        if padding == "same" and set(strides) == {1}:
            return Geometry(axes, strides, "same", dilations, groups)
        padding = 0 if padding == "valid" else None
    pads = per_axis(padding)
    if pads is None:
        return None
    return Geometry(axes, strides, pads, dilations, groups, transposed, extra)
