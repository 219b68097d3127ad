"""Which functions traced code may call, and what becomes of each call."""

import itertools
import math
import operator
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import nn

from ..fusion.vocabulary import require, require_rank
from ..ops.quantized_call import quantized_layer
from .value import PLACEHOLDER_TEXT

if TYPE_CHECKING:
    from .tracer import Tracer

# These run while tracing. They have no effects, and cannot learn anything from a stand-in unasked.
_PURE = {
    id(function)
    for function in (
        *(all, any, bool, dict, enumerate, getattr, iter, list, map, next, range, reversed, set),
        *(slice, sorted, str, sum, tuple, zip, itertools.chain, itertools.islice, itertools.repeat),
        KeyError,
    )
}
# These too, unless an argument is a computed value: then they are recorded.
_ARITHMETIC = {
    id(function)
    for function in (
        *(abs, divmod, float, int, len, max, min, pow, round, operator.index),
        *filter(callable, vars(math).values()),
    )
}

_NATIVE_OPS = (
    torch._C._VariableFunctions,
    torch._C._nn,
    torch._C._fft,  # type: ignore[attr-defined]
    torch._C._linalg,  # type: ignore[attr-defined]
    torch._C._special,  # type: ignore[attr-defined]
)


# Functions of ours that are recorded as torch's ops are. Each has no effect but to return a new
# tensor, of this rank if that is known.
RECORDED: dict[Callable[..., Any], int | None] = {quantized_layer: None}
# By a function's code: takes it, its arguments and its keywords, and may give an equal function to
# trace instead, with that one's arguments.
UNWRAPPERS: dict[CodeType, Callable[[Any, Any, Any], tuple[Any, Any] | None]] = {}


def name_of(value: object) -> str:
    return f"`{getattr(value, '__name__', type(value).__name__)}`"


def is_pure(function: object) -> bool:
    return id(function) in _PURE


def is_arithmetic(function: object) -> bool:
    return id(function) in _ARITHMETIC


def is_torch_op(function: object) -> bool:
    """Whether a call is recorded, to be made again each time the block runs."""
    if type(function) is BuiltinFunctionType:
        return any(getattr(space, function.__name__, None) is function for space in _NATIVE_OPS)
    if type(function) is not FunctionType or function is F.multi_head_attention_forward:
        return False  # its second result may be None
    if function in RECORDED:
        return True
    home = function.__globals__.get("__name__")
    if home == "torch._jit_internal":  # the wrapper around max_pool2d and its kin
        return function is getattr(F, function.__name__, None)
    return home in ("torch.nn.functional", "torch.functional") and function.__name__[0] != "_"


def special_functions(tracer: "Tracer") -> dict[Any, Callable[..., Any]]:
    """Functions that are neither run nor recorded as they are."""

    def assertion(condition: object, message: object) -> None:
        # On failure the stock code runs again, and raises with its own message.
        tracer.unexplained_texts -= str(message).count(PLACEHOLDER_TEXT)
        tracer.record(require, (condition, True))

    def rank_check(*ranks: int) -> Callable[..., Any]:
        return lambda module, input: tracer.record(require_rank, (input, ranks))

    def no(*args: object) -> bool:
        return False

    return {
        torch._assert: assertion,
        torch.jit.is_scripting: no,  # type: ignore[attr-defined]
        torch.compiler.is_compiling: no,
        torch.compiler.is_exporting: no,
        # Each answer has its own plans.
        torch.jit.is_tracing: torch._C._is_tracing,  # type: ignore[attr-defined]
        torch._C._log_api_usage_once: no,
        nn.BatchNorm1d._check_input_dim: rank_check(2, 3),
        nn.BatchNorm2d._check_input_dim: rank_check(4),
        nn.BatchNorm3d._check_input_dim: rank_check(5),
    }
