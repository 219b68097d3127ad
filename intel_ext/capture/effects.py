"""What a node's call does besides returning a value, from torch's schemas and tags."""

import functools
import inspect
import math
import operator
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from ..fusion.vocabulary import Kind, describe, is_native_op, unpack


@dataclass(frozen=True)
class Effects:
    gives_tensor: bool = False  # for certain, if its arguments are tensors and numbers
    is_fresh: bool = False  # its result shares no memory with an argument
    writes: bool = False  # to its first argument, which it returns
    is_irreversible: bool = False  # it draws random numbers, or writes to statistics or a table


_BINARY = "add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift".split()  # noqa: SIM905
_OTHERS = "eq ne lt le gt ge neg invert abs".split()  # noqa: SIM905
_OF_PYTHON: dict[Any, Effects] = {
    **{getattr(operator, name): Effects(True, is_fresh=True) for name in (*_BINARY, *_OTHERS)},
    **{getattr(operator, "i" + name.rstrip("_")): Effects(True, writes=True) for name in _BINARY},
    **dict.fromkeys((operator.getitem, operator.pos, torch.as_tensor), Effects(True)),
    **dict.fromkeys((abs, torch.tensor), Effects(True, is_fresh=True)),
    **dict.fromkeys((getattr, unpack, divmod, float, int, len, max, min, pow, round), Effects()),
    **dict.fromkeys((operator.index, *filter(callable, vars(math).values())), Effects()),
    operator.setitem: Effects(writes=True),
}
# Tensor methods that are no op of ATen's.
_CASTS = {
    "float",
    "double",
    "half",
    "bfloat16",
    "long",
    "int",
    "short",
    "byte",
    "bool",
    "cpu",
    "type",
}
_NUMBERS = {"size", "stride", "numel", "dim", "item", "is_contiguous"}
_FRESH_KINDS = {
    *(Kind.CONVOLUTION, Kind.LINEAR, Kind.QUANTIZED, Kind.NORM, Kind.BATCH_NORM),
    *(Kind.ACTIVATION, Kind.ADD, Kind.MUL, Kind.FOLLOWER, Kind.ERASER),
}
_FRESH_OPS = {"clone", "matmul", "bmm", "softmax", "zeros_like", "ones_like", "empty_like"}
# These change what a tensor is, under the other names that it has.
_REFUSED = {"requires_grad_", "detach_", "set_", "retain_grad", "record_stream", "backward"}
# With these arguments, an op writes to a tensor and its schema does not say so.
_HIDDEN_WRITES = ("running_mean", "max_norm", "running_min")


@functools.cache
def _of_aten(name: str) -> Effects | None:
    packet = (
        None if name.startswith("__") or name in _REFUSED else getattr(torch.ops.aten, name, None)
    )
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return None
    every = (getattr(packet, overload) for overload in packet.overloads())
    ops = [op for op in every if torch._C._dispatch_has_kernel(op.name())]
    ops = [op for op in ops if not any(argument.is_out for argument in op._schema.arguments)]
    tags = {tag for op in ops for tag in op.tags}
    if not ops or torch.Tag.inplace_view in tags:
        return None
    arguments = [argument for op in ops for argument in op._schema.arguments]
    return Effects(
        gives_tensor=all([str(r.type) for r in op._schema.returns] == ["Tensor"] for op in ops),
        is_fresh=name in _FRESH_OPS or name.startswith("new_"),
        writes=name.endswith("_"),
        is_irreversible=torch.Tag.nondeterministic_seeded in tags
        or any(
            a.name in _HIDDEN_WRITES or (a.is_write and not name.endswith("_")) for a in arguments
        ),
    )


@functools.cache
def _draws(function: FunctionType) -> bool:
    """Whether this wrapper in Python names a random op, or calls a wrapper that does."""
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    names = function.__code__.co_names
    inner = [f for f in (*cells, *map(vars(F).get, names)) if type(f) is FunctionType]
    known = (_of_aten(name) for name in names if "norm" not in name and "embedding" not in name)
    own = any(effects and effects.is_irreversible for effects in known)
    home = function.__globals__
    return own or any(
        f is not function and f.__globals__ in (home, vars(F)) and _draws(f) for f in inner
    )


@functools.cache
def _parameters(function: FunctionType) -> list[str]:
    return list(inspect.signature(function).parameters)


def _of_python_op(function: FunctionType, node: Node) -> Effects:
    given = dict(zip(_parameters(function), node.args, strict=False)) | node.kwargs
    return Effects(
        gives_tensor=function.__annotations__.get("return") in (torch.Tensor, "Tensor"),
        is_fresh=function in (F.group_norm, F.instance_norm),
        writes=bool(given.get("inplace")),
        is_irreversible=_draws(function) or any(given.get(n) is not None for n in _HIDDEN_WRITES),
    )


def is_python_op(function: object) -> bool:
    """Whether it is one of the thin wrappers in torch.nn.functional and torch.functional."""
    if type(function) is not FunctionType or function is F.multi_head_attention_forward:
        return False
    home = function.__globals__.get("__name__")
    if home == "torch._jit_internal":  # the wrapper around max_pool2d and its kin
        return function is getattr(F, function.__name__, None)
    return home in ("torch.nn.functional", "torch.functional") and function.__name__[0] != "_"


def effects_of(node: Node) -> Effects | None:
    """None if they are not known."""
    target: Any = node.target
    if node.op not in ("call_function", "call_method") or node.kwargs.get("out") is not None:
        return None
    if call := describe(node):
        if call.kind in (Kind.RANK, Kind.SHAPE) or call.name == "check":
            return Effects()
        is_fresh = call.kind in _FRESH_KINDS and not call.in_place
        return Effects(True, is_fresh, call.in_place, call.kind is Kind.BATCH_NORM)
    if target is F.scaled_dot_product_attention:
        drops = node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p", 0)
        return Effects(True, is_fresh=True, is_irreversible=bool(drops != 0))
    if isinstance(target, str):
        if target in _NUMBERS or (target == "type" and not (node.args[1:] or node.kwargs)):
            return Effects()
        return Effects(True) if target in _CASTS else _of_aten(target)
    if is_python_op(target):
        return _of_python_op(target, node)
    if type(target) is not FunctionType and not isinstance(target, type | BuiltinFunctionType):
        return None
    return _OF_PYTHON.get(target) or (_of_aten(target.__name__) if is_native_op(target) else None)
