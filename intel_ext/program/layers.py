"""Fused groups as nodes, and the questions about layout that go with them."""

from collections.abc import Callable
from typing import Any

from .. import _C
from ..fusion import Group
from ..fusion.layout import joins_channels_last
from ..ops.fused_call import FusedCall
from .overloads import call
from .values import Builder, NeedsPython, Type, Value, is_tensor, require

_OPERANDS = (
    "input", "weight", "bias", "norm_mean", "norm_var", "norm_weight", "norm_bias",
    "before", "slope", "after",
)  # fmt: skip


def layer(builder: Builder, group: Group, *operands: Any) -> Any:
    fused = group.call
    if not isinstance(fused, FusedCall):
        raise NeedsPython
    if fused.form:
        input, parts, *rest = operands
        flat = [input, None, *rest, *parts, *[None] * (7 - len(parts))]
        require(all(operand is None or is_tensor(operand) for operand in flat))
        return builder.add(fused.native.as_op(), flat, Type.TENSOR)[0]

    tail, policy, g = fused.tail, fused.policy, fused.geometry
    settings: dict[str, Any] = dict(zip(_OPERANDS, operands, strict=True))
    settings.update(norm_eps=tail.norm_eps, activation=tail.activation, after_op=tail.after_op)
    settings.update(dtype=policy.dtype, prepack=policy.prepack, auto_kernel=policy.auto_kernel)
    settings.update(winograd=policy.winograd, as_written=fused.native.written)
    settings.update(activation_args=tail.activation_args)
    if g is None:
        return call(builder, "intel_ext::linear", **settings)
    if g.axes == 1:  # the op would take its one stride for each of several axes
        builder.assume_rank(settings["weight"], 3)
    settings.update(stride=g.stride, dilation=g.dilation, groups=g.groups, transposed=g.transposed)
    settings.update(output_padding=g.output_padding, channels_last=policy.channels_last)
    if g.padding != "same":
        settings.update(padding=g.padding)
    return call(builder, "intel_ext::convolution", **settings)


def _ask(builder: Builder, op: _C.Op, *operands: Any) -> Value:
    return builder.add(op, operands, Type.BOOL)[0]


def _joins(builder: Builder, is_cat: bool, *operands: tuple[Any, tuple[Any, ...]]) -> Value:
    flat: list[Any] = []
    for value, sources in operands:
        flat += value, _ask(builder, _C.stays_op(), value, False, *sources)
    return _ask(builder, _C.joins_op(), is_cat, *flat)


LAYOUT_SPELLINGS: dict[Any, Callable[..., Any]] = {
    _C.looks_channels_last: lambda b, value: _ask(b, _C.looks_op(), value),
    _C.convolves_channels_last: lambda b, fused, *rest: _ask(b, _C.convolves_op(fused), *rest),
    _C.stays_channels_last: lambda b, *operands: _ask(b, _C.stays_op(), *operands),
    joins_channels_last: _joins,
    _C.restore_layout: lambda b, *operands: b.add(_C.restore_op(), operands, Type.TENSOR)[0],
}
