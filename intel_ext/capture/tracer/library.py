"""The functions that traced code may call without their code being traced, and what each does."""

import builtins
import functools
import inspect
import itertools
import math
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable
from types import FunctionType, MethodType, UnionType
from typing import Any

import torch
from torch import nn

from ...fusion.vocabulary import RANK_CHECKS, is_native_op
from ...nn.quantized import QuantizedModule
from ...ops.quantized_call import dequantize, quantized_experts, quantized_layer
from ...ops.tokens import append_tokens, own_copy
from ..effects import Effects, is_python_op
from . import attributes, stock, values
from .decline import Decline
from .interfaces import Interfaces
from .objects import InstanceStandIn, StandIn, fields, real_of
from .recording import computed_of, is_constant, is_value
from .values import Method, Shape, Size, Tensor, Tensors
from .world import World

# These are given to traced code as they are. They have no effects, and learn of a stand-in only by
# its methods. No stand-in raises one of these errors unless the real object would.
_AS_THEY_ARE = (
    *(all, any, bool, dict, enumerate, iter, list, map, filter, next, range, reversed, set),
    *(slice, sorted, str, sum, tuple, zip, itertools.chain, itertools.islice, itertools.repeat),
    *(torch.device, torch.iinfo, torch.promote_types, KeyError, AttributeError, OrderedDict),
    StopIteration,
)
# These run too, unless an argument is a computed value: then they are recorded.
_ARITHMETIC = (
    *(abs, divmod, float, int, max, min, pow, round, operator.index),
    *filter(callable, vars(math).values()),
)
_AS_METHODS = (torch.numel, torch.is_floating_point, torch.is_complex)

# For every model, beside `Interfaces.recorded`.
_RECORDED: dict[Callable[..., Any], int | None] = {
    quantized_layer: None,
    quantized_experts: 2,
    dequantize: None,
}


def _is_among(function: object, functions: Any) -> bool:
    return any(function is other for other in functions)


def stand_in_for(world: World, function: Any, interfaces: Interfaces) -> Any:
    """None if it is not of the library."""
    if _is_among(function, _AS_THEY_ARE):
        return function
    model: Any = _MODELS[function] if _is_among(function, _MODELS) else None
    if _is_among(function, _ARITHMETIC):
        model = functools.partial(_compute, function)
    elif _is_among(function, _AS_METHODS):
        model = functools.partial(_as_method, function.__name__)
    elif _is_among(function, recorded := {**_RECORDED, **interfaces.recorded}):
        model = functools.partial(_call_ours, function, recorded[function])
    elif model is None and (is_native_op(function) or is_python_op(function)):
        model = functools.partial(_call_op, function)
    return model and StandIn(function, call=functools.partial(model, world))


def _compute(function: Any, world: World, /, *args: Any, **kwargs: Any) -> Any:
    if any(map(is_value, args)) and not kwargs:
        return values.compute(function, *args)
    return function(*args, **kwargs)


def _as_method(name: str, world: World, tensor: Any) -> Any:
    return getattr(tensor, name)()


def _call_op(op: Any, world: World, /, *args: Any, **kwargs: Any) -> Any:
    if type(op) is FunctionType:
        stock.guard_function(world.recording, op)
    return values.call_op(world.recording, op, *args, **kwargs)


def _call_ours(function: Any, rank: int | None, world: World, /, *args: Any, **kwargs: Any) -> Any:
    computed = world.recording.record(function, args, kwargs, Effects(True, is_fresh=True))
    computed.rank = rank
    return Tensor(computed)


def _keeping_memory(function: Any, world: World, /, *args: Any) -> Any:
    """For one of ours that may return its first argument's memory."""
    return Tensor(world.recording.record(function, args, {}, Effects(True)))


def _quantized_weight(world: World, module: Any) -> StandIn:
    """Models ask a layer's weight for its kind. Its elements would have to be computed."""
    like = torch.empty(0, device="cpu")

    def read(name: str) -> Any:
        if name not in ("dtype", "device"):
            raise Decline("reads the weight of a quantized layer")
        return getattr(module.anchor, name)

    return StandIn(like, read)


def _len(world: World, value: Any) -> Any:
    return values.compute(len, value) if type(value) in (Tensor, values.Unknown) else len(value)


def _ask_class(value: Any, question: Callable[[Any], Any], assumed: Any) -> Any:
    """For what the class of a computed value decides."""
    computed = computed_of(value)
    if type(value) not in (Tensor, Size, Shape, Tensors) or (
        computed.recording.is_jit_trace and type(value) is not Tensor
    ):
        raise Decline("asks what a computed value is")
    # Some ops return the very parameter that they are given, for some strides.
    of_kind = not computed.is_outside or computed.node.op in ("placeholder", "get_attr")
    return computed.recording.ask(value, question, [question(assumed)], of_kind)


def _assumed(value: Any) -> Any:
    return {Size: 1, Shape: torch.Size(), Tensors: ()}.get(
        type(value), torch.empty(0, device="cpu")
    )


def _isinstance(world: World, value: Any, classes: Any) -> bool:
    classes = classes.__args__ if type(classes) is UnionType else classes
    if type(classes) is tuple:
        return any(_isinstance(world, value, cls) for cls in classes)
    cls = real_of(classes)
    if type(value) is Tensor and (cls is torch.Tensor or (type(cls) is type)):
        return cls in torch.Tensor.__mro__
    if type(value) is Size and cls is torch.Tensor and not world.recording.is_jit_trace:
        return False
    if is_value(value):
        return bool(_ask_class(value, lambda real: isinstance(real, cls), _assumed(value)))
    if type(value) is InstanceStandIn:
        attributes.class_of(world, real_of(value))
    return isinstance(_known(value), cls)


def _jit_isinstance(world: World, value: Any, cls: Any) -> bool:
    if real_of(cls) is not torch.Tensor:
        raise Decline("calls `torch.jit.isinstance`")
    return _isinstance(world, value, cls)


def _known(value: Any) -> Any:
    if is_value(value) or type(value) is Method:
        raise Decline("asks what a computed value is")
    return real_of(value)


def _type(world: World, value: Any) -> Any:
    if type(value) is InstanceStandIn:
        return attributes.class_of(world, real_of(value))
    cls = _ask_class(value, type, _assumed(value)) if is_value(value) else type(_known(value))
    return world.wrap(cls, "type")


def _getattr(world: World, value: Any, name: str, *default: Any) -> Any:
    if default and type(value) is values.Unknown:
        raise Decline("asks what a computed value is")
    return _type(world, value) if name == "__class__" else getattr(value, name, *default)


def _hasattr(world: World, value: Any, name: str) -> bool:
    if type(value) in (Tensor, Size, Shape, Tensors) and type(name) is str:
        guess = hasattr(_assumed(value), name)
        return bool(world.recording.ask(value, lambda real: hasattr(real, name), [guess]))
    _known(value)
    return hasattr(value, name)


def _super(world: World, *args: Any) -> StandIn:
    if not args:
        frame = sys._getframe(2)  # past the stand-in's `__call__`
        args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    after, instance = map(real_of, args)
    find = functools.partial(attributes.from_class, world, type(instance))
    return StandIn(super, read=lambda name: find(name, instance, after))


def _signature(world: World, stand_in: Any) -> StandIn:
    real = _known(stand_in)
    function = real.__func__ if type(real) is MethodType else real
    if type(function) is not FunctionType:
        raise Decline("calls `signature`")
    stock.guard_definition(world.recording, function)
    signature = inspect.signature(real)
    opaque = {name: StandIn(parameter) for name, parameter in signature.parameters.items()}
    return StandIn(signature, fields(signature, parameters=opaque))


def _assert(world: World, condition: object, message: object) -> None:
    held = sys._getframe(2).f_locals.values()  # past the stand-in's `__call__`
    if not any(type(text) is str and values.PLACEHOLDER_TEXT in text for text in held):
        world.recording.state.unexplained_texts -= str(message).count(values.PLACEHOLDER_TEXT)
    if not condition:
        raise AssertionError


def _rank_check(check: Callable[..., None]) -> Callable[..., None]:
    """A norm's own method raises its own error, so the rank need not be asked for."""

    def record(world: World, module: object, input: object) -> None:
        world.recording.record(check, (input,), {})

    return record


def _finfo(world: World, *args: Any, **kwargs: Any) -> torch.finfo:
    world.recording.reads_kinds |= not (args or kwargs)  # they include the default dtype
    return torch.finfo(*args, **kwargs)


def _make_activation(cls: type[nn.Module], world: World, /, *args: Any, **kwargs: Any) -> Any:
    if not is_constant((*args, *kwargs.values())) or not stock.is_torchs(
        attributes.look_up(world, cls, "__init__")
    ):
        raise Decline(f"makes a {cls.__name__}")
    return world.wrap(cls(*args, **kwargs), cls.__name__)


def _is_grad_enabled(world: World) -> bool:
    if world.recording.state.untraced_calls:
        raise Decline("asks for the grad mode after calling a child that may have changed it")
    world.recording.grad_mode = torch.is_grad_enabled()
    return world.recording.grad_mode


def _no(world: World, *args: object) -> bool:
    return False


_MODELS: dict[Any, Callable[..., Any]] = {
    builtins.len: _len,
    builtins.isinstance: _isinstance,
    builtins.getattr: _getattr,
    builtins.hasattr: _hasattr,
    builtins.super: _super,
    builtins.type: _type,
    builtins.callable: lambda world, value: callable(_known(value)),
    inspect.signature: _signature,
    torch.is_tensor: lambda world, value: _isinstance(world, value, torch.Tensor),
    torch.jit.isinstance: _jit_isinstance,
    torch._assert: _assert,
    vars(QuantizedModule)["weight"].fget: _quantized_weight,
    **{ours: functools.partial(_keeping_memory, ours) for ours in (append_tokens, own_copy)},
    torch.finfo: _finfo,
    torch.is_grad_enabled: _is_grad_enabled,
    torch.jit.is_scripting: _no,  # type: ignore[attr-defined]
    torch.compiler.is_compiling: _no,
    torch.compiler.is_exporting: _no,
    torch._C._log_api_usage_once: _no,
    # Each answer has its own plans.
    torch.jit.is_tracing: lambda world: world.recording.is_jit_trace,  # type: ignore[attr-defined]
    **{
        cls: functools.partial(_make_activation, cls)
        for cls in (nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Softmax)
    },
    **{method: _rank_check(check) for method, check in RANK_CHECKS.items()},
}
