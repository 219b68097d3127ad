"""The ops that the passes know, in each spelling that models use.

A node that is not described here is left alone, and is assumed to read strides, to read dtypes and
to write to anything.
"""

import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from types import BuiltinFunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from ..ops.norm_call import sample_norm
from ..ops.quantized_call import quantized_layer
from .facts import facts


class Kind(Enum):
    CONVOLUTION = auto()
    LINEAR = auto()
    QUANTIZED = auto()  # either of those
    NORM = auto()  # BatchNorm on running statistics
    BATCH_NORM = auto()  # on the batch's own, which writes to the running ones
    ACTIVATION = auto()
    ADD = auto()
    MUL = auto()
    DROPOUT = auto()  # one that drops nothing
    FOLLOWER = auto()  # takes any layout and float dtype, and its result has the same
    VIEW = auto()  # takes any dtype, and may return an alias
    PERMUTE = auto()  # a view that takes any layout
    ERASER = auto()  # takes any layout, and its result's does not depend on it
    RANK = auto()  # reads only the number of dimensions
    SHAPE = auto()  # reads only sizes
    CHECK = auto()  # a comparison or an assertion


class CheckFailed(Exception):
    """The traced code would have gone another way here."""


def check(value: object, question: Callable[[Any], object], answer: object) -> None:
    if question(value) != answer:
        raise CheckFailed


def unpack(sequence: Any, count: int) -> tuple[Any, ...]:
    """As Python does to assign to `count` names."""
    items = tuple(itertools.islice(sequence, count + 1))
    if len(items) > count:
        raise ValueError(f"too many values to unpack (expected {count})")
    if len(items) < count:
        raise ValueError(f"not enough values to unpack (expected {count}, got {len(items)})")
    return items


def _rank_check(norm: Any) -> Callable[[torch.Tensor], None]:
    stock = norm._check_input_dim
    return lambda input: stock(None, input)


# By the method that raises unless a norm's input has the right rank: the same, without the norm.
RANK_CHECKS = {
    norm._check_input_dim: _rank_check(norm)
    for norm in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
}


def frozen_norm(
    input: Any, mean: Any, var: Any, weight: Any, bias: Any, eps: float, rank: int
) -> Any:
    """Eval BatchNorm in tensor ops, which broadcast and promote."""
    mean, var, weight, bias = (
        t.reshape(1, -1, *[1] * (rank - 2)) for t in (mean, var, weight, bias)
    )
    scale = weight * (var + eps).rsqrt()
    return input * scale + (bias - mean * scale)


@dataclass(frozen=True)
class Call:
    """A node's meaning, with its arguments by name."""

    kind: Kind
    name: str
    args: dict[str, Any] = field(default_factory=dict)
    in_place: bool = False  # writes to, and returns, `input`

    @property
    def input(self) -> Any:
        return self.args["input"]

    @property
    def aliases(self) -> bool:
        """Whether the result is the very tensor that is its input."""
        return self.in_place or self.kind is Kind.DROPOUT

    @property
    def resets_strides(self) -> bool:
        """Whether, as a step of a tail, it picks channels-first where both layouts fit."""
        return not self.in_place and self.name not in ("hardtanh", "relu6", "prelu", "frozen_norm")


@dataclass(frozen=True)
class _Spelling:
    kind: Kind
    name: str
    parameters: dict[str, Any] | None  # after `input`, with defaults; None accepts any
    in_place: bool


_SPELLINGS: dict[Callable[..., Any] | str, _Spelling] = {}


def _spell(kind: Kind, name: str, parameters: dict[str, Any] | None, *extra: Any) -> None:
    """Registers `name` and `name_` as functions and tensor methods, and any `extra` targets."""
    for spelling, in_place in ((name, False), (name + "_", True)):
        targets = [getattr(space, spelling, None) for space in (torch, F)]
        if hasattr(torch.Tensor, spelling):
            targets.append(spelling)
        for target in (*targets, *(() if in_place else extra)):
            if target is not None:
                _SPELLINGS[target] = _Spelling(kind, name, parameters, in_place)


def _spell_operator(kind: Kind, name: str, parameters: dict[str, Any], symbol: str) -> None:
    _spell(kind, name, parameters, getattr(operator, symbol))
    _SPELLINGS[getattr(operator, "i" + symbol)] = _Spelling(kind, name, parameters, True)


# An activation's stock name -> its arguments, in the order that the epilogue takes them.
ACTIVATIONS: dict[str, dict[str, Any]] = {
    "relu": {},
    "relu6": {},
    "hardtanh": {"min_val": -1.0, "max_val": 1.0},
    "clamp": {"min": None, "max": None},
    "clip": {"min": None, "max": None},
    "clamp_min": {"min": None},
    "clamp_max": {"max": None},
    "leaky_relu": {"negative_slope": 0.01},
    "prelu": {"weight": None},
    "elu": {"alpha": 1.0},
    "selu": {},
    "gelu": {"approximate": "none"},
    "silu": {},
    "sigmoid": {},
    "hardsigmoid": {},
    "hardswish": {},
    "mish": {},
    "tanh": {},
    "softplus": {"beta": 1.0, "threshold": 20.0},
    "softsign": {},
}
for _name, _parameters in ACTIVATIONS.items():
    _spell(Kind.ACTIVATION, _name, {**_parameters, "inplace": False})

_LAYER = {"weight": None, "bias": None}
_WINDOW = {**_LAYER, "stride": 1, "padding": 0}
_spell(Kind.LINEAR, "linear", _LAYER)
for _axes in (1, 2, 3):
    _spell(Kind.CONVOLUTION, f"conv{_axes}d", {**_WINDOW, "dilation": 1, "groups": 1})
    _spell(
        Kind.CONVOLUTION,
        f"conv_transpose{_axes}d",
        {**_WINDOW, "output_padding": 0, "groups": 1, "dilation": 1},
    )

_SPELLINGS[quantized_layer] = _Spelling(
    Kind.QUANTIZED, "quantized", {**_LAYER, "form": None, "window": ()}, False
)

# torch.batch_norm and torch.dropout take other arguments than their namesakes.
_NORM = {"running_mean": None, "running_var": None, **_LAYER, "training": False}
_SPELLINGS[F.batch_norm] = _Spelling(
    Kind.NORM, "batch_norm", {**_NORM, "momentum": 0.1, "eps": 1e-5}, False
)
_SPELLINGS[frozen_norm] = _Spelling(
    Kind.NORM,
    "frozen_norm",
    dict.fromkeys(("running_mean", "running_var", *_LAYER, "eps", "rank")),
    False,
)
for _dropout in (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d):
    _SPELLINGS[_dropout] = _Spelling(
        Kind.DROPOUT, "dropout", {"p": 0.5, "training": True, "inplace": False}, False
    )

_spell_operator(Kind.ADD, "add", {"other": None}, "add")
_spell_operator(Kind.MUL, "mul", {"other": None}, "mul")
_spell_operator(Kind.FOLLOWER, "sub", {"other": None}, "sub")
_spell_operator(Kind.FOLLOWER, "div", {"other": None}, "truediv")

for _kind, _names in (
    (Kind.FOLLOWER, "max_pool2d avg_pool2d adaptive_avg_pool2d interpolate pad cat concat"),
    (Kind.FOLLOWER, "max_pool3d pixel_shuffle"),
    (Kind.VIEW, "view reshape flatten squeeze unsqueeze expand expand_as"),
    (Kind.PERMUTE, "permute transpose"),
    (Kind.ERASER, "layer_norm mean"),
    (Kind.RANK, "dim ndimension"),
    (Kind.SHAPE, "size numel"),
):
    for _name in _names.split():
        _spell(_kind, _name, None)
_spell(Kind.FOLLOWER, "sample_norm", None, sample_norm)
# These change a tensor's strides in place.
for _name in ("squeeze_", "unsqueeze_", "transpose_"):
    del _SPELLINGS[_name]
_spell(Kind.VIEW, "getitem", None, operator.getitem)
_spell(Kind.RANK, "check_rank", None, *RANK_CHECKS.values())
_spell(Kind.CHECK, "check", None, check)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _SPELLINGS[getattr(operator, _name)] = _Spelling(Kind.CHECK, _name, None, False)

_ATTRIBUTES = {"ndim": Kind.RANK, "shape": Kind.SHAPE, "device": Kind.SHAPE}


_NATIVE_OPS: Any = [
    getattr(torch._C, f"_{s}") for s in ("VariableFunctions", "nn", "fft", "linalg", "special")
]


def is_native_op(function: object) -> bool:
    return type(function) is BuiltinFunctionType and any(
        getattr(space, function.__name__, None) is function for space in _NATIVE_OPS
    )


def is_number(value: object) -> bool:
    return type(value) in (int, float) and not math.isnan(value)  # type: ignore[arg-type]


def stored_tensor(value: object) -> torch.Tensor | None:
    """The model's tensor that the node reads, or Dynamo's example of its value, if one is known."""
    if not isinstance(value, Node):
        return None
    tensor = read() if (read := facts(value).read) else value.meta.get("example_value")
    return tensor if isinstance(tensor, torch.Tensor) else None


def follows_directly(first: Node, second: Node) -> bool:
    """Whether only reads of the model's tensors lie between the two calls."""
    node = first.next
    while node.op == "get_attr":
        node = node.next
    return node is second


def stands_alone(steps: set[Node], last: Node) -> bool:
    """Whether nothing else reads the steps before `last`, or could write between them."""
    if any(step.users.keys() - steps for step in steps - {last}):
        return False
    node, left = last, len(steps)
    while left:
        if node in steps:
            left -= 1
        elif node.op != "get_attr":
            call = describe(node)
            if call is None or call.in_place or call.kind is Kind.BATCH_NORM:
                return False
        node = node.prev
    return True


def bind(node: Node, parameters: dict[str, Any] | None) -> dict[str, Any] | None:
    if parameters is None:
        changes_meaning = {"out", "dtype", "return_indices"}
        if not node.args or any(node.kwargs.get(name) for name in changes_meaning):
            return None
        return {"input": node.args[0]}
    names = ["input", *parameters]
    if len(node.args) > len(names) or not set(node.kwargs) <= set(names[len(node.args) :]):
        return None
    return {"input": None, **parameters, **dict(zip(names, node.args, strict=False)), **node.kwargs}


def describe(node: Node) -> Call | None:
    """What `node` does, if it is in the vocabulary."""
    if node.op not in ("call_function", "call_method"):
        return None
    if node.target is getattr:
        kind = _ATTRIBUTES.get(str(node.args[1]))
        return kind and Call(kind, "getattr", {"input": node.args[0]})
    spelling = _SPELLINGS.get(node.target)
    args = spelling and bind(node, spelling.parameters)
    if not spelling or not args:
        return None
    in_place = args.pop("inplace", False) or spelling.in_place
    if not isinstance(in_place, bool):
        return None
    if spelling.kind is Kind.NORM and args.get("training", False) is not False:
        return Call(Kind.BATCH_NORM, spelling.name, args) if args["training"] is True else None
    if spelling.kind is Kind.DROPOUT:
        p = args["p"]
        if not (is_number(p) and 0 <= p <= 1 and (args["training"] is False or p == 0)):
            return None
        in_place = False
    if spelling.name == "pad" and "circular" in (*node.args[2:], node.kwargs.get("mode")):
        return None  # its result is channels-first whatever its input is
    if spelling.name.startswith("max_pool") and len(node.args) > 6 and node.args[6]:
        return None
    return Call(spelling.kind, spelling.name, args, in_place)


def is_bookkeeping(node: Node) -> bool:
    """Whether `node` only asks about shapes, or checks the answers."""
    call = describe(node)
    return call is not None and call.kind in (Kind.RANK, Kind.SHAPE, Kind.CHECK)


def epilogue_activation(call: Call) -> tuple[str, tuple[float, ...]] | None:
    """The epilogue's name and arguments for an activation, if its arguments are constants."""
    name, args = call.name, call.args
    if name == "prelu":
        return (name, ()) if isinstance(args["weight"], Node) else None
    if name == "gelu":
        names = {"none": "gelu", "tanh": "gelu_tanh"}
        return (names[args["approximate"]], ()) if args["approximate"] in names else None
    values = [args[parameter] for parameter in ACTIVATIONS[name]]
    if name in ("clamp", "clip", "clamp_min", "clamp_max"):
        low, high = args.get("min"), args.get("max")
        if low is None and high is None:
            return None
        name = "clamp"
        values = [-math.inf if low is None else low, math.inf if high is None else high]
    if not all(map(is_number, values)) or (name == "hardtanh" and values[0] > values[1]):
        return None
    return name, tuple(map(float, values))
