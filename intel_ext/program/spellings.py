"""The ways in which Python spells an op, each as a program's nodes.

A spelling takes a builder and the call's arguments, and returns its value or raises `NeedsPython`.
Torch's native functions and methods need none. One of our own may bring its own, as `spelling`.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .. import _C
from ..fusion.pooling import max_pool2d
from ..fusion.vocabulary import RANK_CHECKS, check, is_native_op, unpack
from ..ops.norm_call import sample_norm
from ..ops.quantized_call import dequantize, quantized_experts
from ..ops.tokens import append_tokens
from .indexing import getitem, setitem
from .layers import LAYOUT_SPELLINGS
from .operators import OPERATORS
from .overloads import calculate, call
from .values import Builder, NeedsPython, Type, Value, is_tensor, require, type_of

Spelling = Callable[..., Any]
_SPELLINGS: dict[Any, Spelling] = {
    operator.getitem: getitem,
    operator.setitem: setitem,
    **LAYOUT_SPELLINGS,
    **OPERATORS,
}


def _spells(*targets: Any) -> Callable[[Spelling], Spelling]:
    def register(spelling: Spelling) -> Spelling:
        _SPELLINGS.update(dict.fromkeys(targets, spelling))
        return spelling

    return register


def _spells_wrapper(*wrappers: Any) -> Callable[[Spelling], Spelling]:
    """The spelling gets the wrapper's name, and then all its arguments in order."""

    def register(spelling: Spelling) -> Spelling:
        for wrapper in wrappers:
            _SPELLINGS[wrapper] = functools.partial(_with_defaults, wrapper, spelling)
        return spelling

    return register


_signature = functools.cache(inspect.signature)


def _with_defaults(
    wrapper: Any, spelling: Spelling, builder: Builder, /, *args: Any, **kwargs: Any
) -> Any:
    bound = _signature(wrapper).bind(*args, **kwargs)
    bound.apply_defaults()
    return spelling(builder, wrapper.__name__, *bound.arguments.values())


@_spells(int)
def _int(builder: Builder, number: Any) -> Any:
    return number if type_of(number) is Type.INT else calculate(builder, "aten::Int", number)


@_spells(len)
def _length(builder: Builder, value: Any) -> Any:
    if is_tensor(value):
        return _size(builder, value, 0)
    require(type_of(value) in (Type.SHAPE, Type.TENSORS))
    return builder.add("aten::len.t", [value], Type.INT)[0]


@_spells("size")
def _size(builder: Builder, tensor: Any, dim: Any = None) -> Any:
    require(is_tensor(tensor))
    if dim is None:
        return builder.add("aten::size", [tensor], Type.SHAPE)[0]
    return call(builder, "size", tensor, dim)


@_spells("dim", "ndimension")
def _rank(builder: Builder, tensor: Any) -> Value:
    require(is_tensor(tensor))
    return builder.add("aten::dim", [tensor], Type.INT)[0]


@_spells("numel")
def _count(builder: Builder, tensor: Any) -> Value:
    require(is_tensor(tensor))
    return builder.add("aten::numel", [tensor], Type.INT)[0]


@_spells(getattr)
def _attribute(builder: Builder, tensor: Any, name: str) -> Any:
    if name in ("shape", "ndim"):
        return _size(builder, tensor) if name == "shape" else _rank(builder, tensor)
    if name == "dtype" and is_tensor(tensor):
        return builder.add("prim::dtype", [tensor], Type.DTYPE)[0]
    require(name in ("T", "mT"))
    return call(builder, "numpy_T" if name == "T" else name, tensor)


@_spells_wrapper(F.grouped_mm)
def _grouped_product(builder: Builder, name: str, *arguments: Any) -> Any:
    return call(builder, "_grouped_mm", *arguments)


@_spells(unpack)
def _unpack(builder: Builder, sequence: Any, count: int) -> Any:
    if type(sequence) is tuple:
        require(len(sequence) == count)
        return sequence
    sequence = call(builder, "unbind", sequence) if is_tensor(sequence) else sequence
    require(type_of(sequence) in (Type.SHAPE, Type.TENSORS))
    return builder.unpack(sequence, count)


@_spells(check)
def _check(builder: Builder, value: Any, question: Any, answer: Any) -> None:
    if type(question) is operator.attrgetter:
        name = question.__reduce__()[1][0]
        if name != "device":
            return builder.check(_attribute(builder, value, name), answer)
        require(is_tensor(value))
        return builder.check(builder.add("prim::device", [value], Type.INT)[0], answer)
    if question is bool and is_tensor(value):
        value = call(builder, "is_nonzero", value)
    elif question is bool and type_of(value) is not Type.BOOL:
        value = calculate(builder, "aten::ne", value, 0)
    elif question is not bool:
        require(question in (len, int))
        value = _SPELLINGS[question](builder, value)
    builder.check(value, answer)


def _check_rank(ranks: range, builder: Builder, tensor: Any) -> None:
    rank = _rank(builder, tensor)
    for name, bound in (("aten::ge", ranks.start), ("aten::lt", ranks.stop)):
        builder.check(calculate(builder, name, rank, bound), True)


for _layer, _ranks in (
    (nn.BatchNorm1d, range(2, 4)),
    (nn.BatchNorm2d, range(4, 5)),
    (nn.BatchNorm3d, range(5, 6)),
):
    _SPELLINGS[RANK_CHECKS[_layer._check_input_dim]] = functools.partial(_check_rank, _ranks)


@_spells("to")
def _to(builder: Builder, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and isinstance(args[0], str | torch.device):
        return call(builder, "to", self=tensor, device=args[0], **kwargs)
    if not args and set(kwargs) == {"dtype"}:
        args, kwargs = (kwargs["dtype"],), {}
    return call(builder, "to", tensor, *args, **kwargs)


for _name in ("float", "double", "half", "bfloat16", "long", "int", "bool"):
    _SPELLINGS[_name] = functools.partial(_to, dtype=getattr(torch, _name))


@_spells("split", torch.split)
def _split(builder: Builder, tensor: Any, split_size: Any, dim: Any = 0) -> Any:
    name = "split" if type_of(split_size) is Type.INT else "split_with_sizes"
    return call(builder, name, tensor, split_size, dim)


@_spells("unflatten")
def _unflatten(builder: Builder, tensor: Any, dim: Any, sizes: Any) -> Any:
    return call(builder, "unflatten", tensor, dim, sizes)


@_spells_wrapper(
    *(F.relu, F.relu6, F.silu, F.hardswish, F.hardsigmoid, F.mish, F.selu, F.elu, F.leaky_relu)
)
def _activation(builder: Builder, name: str, *arguments: Any) -> Any:
    require(type(arguments[-1]) is bool)
    return call(builder, name + "_" * arguments[-1], *arguments[:-1])


@_spells_wrapper(F.hardtanh)
def _hardtanh(builder: Builder, name: str, input: Any, low: Any, high: Any, in_place: Any) -> Any:
    require(not isinstance(low, Value) and not isinstance(high, Value) and low <= high)
    return _activation(builder, name, input, low, high, in_place)


@_spells_wrapper(F.dropout)
def _dropout(builder: Builder, name: str, input: Any, p: Any, training: Any, _: Any) -> Any:
    require(is_tensor(input) and type(p) in (int, float) and 0 <= p <= 1)
    require(training is False or (training is True and p == 0))
    return input


@_spells_wrapper(F.softmax, F.log_softmax)
def _softmax(builder: Builder, name: str, input: Any, dim: Any, _: Any, dtype: Any) -> Any:
    return call(builder, name, input, dim, dtype)


@_spells_wrapper(F.layer_norm, F.rms_norm, F.adaptive_avg_pool2d, F.pad, F.sigmoid, F.tanh)
def _plain(builder: Builder, name: str, *arguments: Any) -> Any:
    return call(builder, name, *arguments)


@_spells_wrapper(F.group_norm)
def _group_norm(builder: Builder, name: str, input: Any, groups: Any, *rest: Any) -> Any:
    # The wrapper refuses groups of one value.
    builder.check(calculate(builder, "aten::ne", _count(builder, input), groups), True)
    return call(builder, name, input, groups, *rest)


@_spells_wrapper(F.batch_norm)
def _batch_norm(builder: Builder, name: str, input: Any, mean: Any, var: Any, *rest: Any) -> Any:
    weight, bias, training, momentum, eps = rest
    require(type(eps) is float and eps > 0)
    return call(builder, name, input, weight, bias, mean, var, training, momentum, eps, False)


@_spells_wrapper(F.embedding)
def _embedding(builder: Builder, name: str, input: Any, weight: Any, *rest: Any) -> Any:
    padding, max_norm, _, by_frequency, sparse = rest
    require(max_norm is None)
    if padding is not None:
        require(type(padding) is int and padding >= 0)
        builder.check(calculate(builder, "aten::gt", _size(builder, weight, 0), padding), True)
    padding = -1 if padding is None else padding
    return call(builder, name, weight, input, padding, by_frequency, sparse)


@_spells_wrapper(F.interpolate)
def _interpolate(builder: Builder, _: str, input: Any, size: Any, scale: Any, *rest: Any) -> Any:
    mode, aligned, recomputes, antialias = rest
    require(not recomputes and antialias is False and (size is None) != (scale is None))
    require((mode == "nearest" and aligned is None) or mode in ("bilinear", "trilinear"))
    given = size if scale is None else scale
    axes = 3 if mode == "trilinear" or (type(given) in (tuple, list) and len(given) == 3) else 2
    builder.assume_rank(input, axes + 2)
    size, scale = ([v] * axes if type_of(v) in (Type.INT, Type.FLOAT) else v for v in (size, scale))
    corners = {} if mode == "nearest" else {"align_corners": aligned or False}
    operands = {"input": input, "output_size": size, "scale_factors": scale}
    return call(builder, f"upsample_{mode}{axes}d", **operands, **corners)


@_spells(torch.einsum)
def _einsum(builder: Builder, equation: Any, *operands: Any) -> Any:
    require(len(operands) <= 2)  # for more, the wrapper may choose an order
    return call(builder, "einsum", equation, operands)


@_spells("norm")
def _norm(
    builder: Builder, input: Any, p: Any = "fro", dim: Any = None, keepdim: Any = False
) -> Any:
    if p == "fro":
        require(dim is None or type(dim) is int or (type(dim) in (tuple, list) and len(dim) <= 2))
        p = 2
    return call(builder, "linalg_vector_norm", input, p, dim, keepdim)


@_spells(F.normalize)
def _normalize(builder: Builder, input: Any, p: Any = 2.0, dim: Any = 1, eps: Any = 1e-12) -> Any:
    least = call(builder, "clamp_min", _norm(builder, input, p, dim, True), eps)
    return call(builder, "div", input, call(builder, "expand_as", least, input))


@_spells(F.max_pool3d)
def _max_pool3d(builder: Builder, *args: Any, **kwargs: Any) -> Any:
    bound = _signature(max_pool2d).bind(*args, **kwargs)
    bound.apply_defaults()
    require(bound.args[-1] is False)
    return _max_pool(builder, "max_pool3d", *bound.args)


@_spells_wrapper(max_pool2d)
def _max_pool(builder: Builder, name: str, input: Any, kernel: Any, stride: Any, *rest: Any) -> Any:
    return call(builder, name, input, kernel, [] if stride is None else stride, *rest[:-1])


@_spells(sample_norm)
def _sample_norm(builder: Builder, input: Any, groups: int, *rest: Any) -> Any:
    # Torch's wrappers refuse one value for each group, or for each channel of a sample.
    count = _count(builder, input)
    sizes = (_size(builder, input, axis) for axis in (0, 1))
    least = groups or calculate(builder, "aten::mul", *sizes)
    builder.check(calculate(builder, "aten::ne", count, least), True)
    return call(builder, "intel_ext::sample_norm", input, groups, *rest)


@_spells(dequantize)
def _dequantize(builder: Builder, weight: Any, *rest: Any) -> Any:
    return call(builder, "intel_ext::dequantize", *weight, *rest)


@_spells(quantized_experts)
def _experts(builder: Builder, input: Any, choices: Any, weight: Any, *form: Any) -> Any:
    return call(builder, "intel_ext::quantized_experts", input, choices, *weight, *form)


@_spells(append_tokens)
def _append(builder: Builder, held: Any, added: Any, use: Any) -> Any:
    require(is_tensor(held) and is_tensor(added) and type_of(use) is Type.INT)
    return builder.add(_C.append_op(), [held, added, use], Type.TENSOR)[0]


@_spells(torch.tensor)
def _tensor(builder: Builder, data: Any, dtype: Any = None, device: Any = None) -> Any:
    """Of a number, or of none."""
    if isinstance(data, list) and not data:
        return call(builder, "empty", [0], dtype=dtype, device=device)
    return call(builder, "full", [], data, dtype=dtype, device=device)


def _native(name: str, builder: Builder, /, *args: Any, **kwargs: Any) -> Any:
    return call(builder, name, *args, **kwargs)


def _method(name: str, builder: Builder, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    require(is_tensor(tensor))
    return call(builder, name, *args, self=tensor, **kwargs)


def spelling_of(target: Any) -> Spelling:
    if found := _SPELLINGS.get(target) or getattr(target, "spelling", None):
        return found
    if isinstance(target, str):
        native = getattr(torch._C.TensorBase, target, None)
        require(native is not None and native is getattr(torch.Tensor, target))
        return functools.partial(_method, target)
    if isinstance(target, torch._ops.OpOverload) and target.namespace == "aten":
        return functools.partial(_native, target.overloadpacket.__name__)
    if is_native_op(target):
        return functools.partial(_native, target.__name__)
    raise NeedsPython
