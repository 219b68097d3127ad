"""Python's lookup of an attribute, done by hand so that each step leaves a guard."""

import functools
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from torch import nn

from .. import _C
from .decline import Decline
from .guards import Guard
from .standins import StandIn

if TYPE_CHECKING:
    from .tracer import Tracer

_REGISTRIES = ("_parameters", "_buffers", "_modules")
_HEAP_TYPE = 1 << 9


def is_plain_object(value: object) -> bool:
    """Whether its classes are all written in Python, and its state is its `__dict__`."""
    cls = type(value)
    return cls.__dictoffset__ != 0 and all(c.__flags__ & _HEAP_TYPE for c in cls.__mro__[:-1])


def _class_attribute(classes: tuple[type, ...], name: str) -> Any:
    return next((vars(cls)[name] for cls in classes if name in vars(cls)), _C.ABSENT)


def from_class(
    tracer: "Tracer", cls: type, name: str, instance: object = None, after: type | None = None
) -> Any:
    """With `after`, as `super(after, instance)` finds it."""
    world = tracer.world
    if name == "__name__" and instance is None:
        return cls.__name__
    classes = cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__
    value = _class_attribute(classes, name)
    holder = next((c for c in classes if name in vars(c)), cls) if after else cls
    tracer.guard(Guard("class", holder, name, value))
    if value is _C.ABSENT:
        raise AttributeError(name)
    if isinstance(value, staticmethod):
        return world.wrap(value.__func__, name)
    if instance is not None:
        if value is object.__getattribute__:
            return functools.partial(_read_plainly, tracer, instance)
        if type(value) is property:
            return world.wrap(value.fget, name)(world.instance(instance))
        if type(value) is FunctionType:
            bound = functools.partial(world.wrap(value, name), world.instance(instance))
            return StandIn(MethodType(value, instance), call=bound)
    if type(value) is not FunctionType and hasattr(type(value), "__get__"):
        raise Decline(f"reads `{name}`, a {type(value).__name__}")
    return world.wrap(value, name)


def class_of(tracer: "Tracer", instance: object) -> Any:
    # Any guard on an object checks its class too.
    tracer.guard(Guard("object", instance, "__class__", _C.ABSENT, structural=True))
    return tracer.world.wrap(type(instance), "__class__")


def read_attribute(tracer: "Tracer", instance: object, name: str) -> Any:
    cls = type(instance)
    if cls.__getattribute__ is object.__getattribute__:
        return _read_plainly(tracer, instance, name)
    if isinstance(instance, nn.Module) or hasattr(cls, "__getattr__"):
        raise Decline("has its own `__getattribute__`")
    class_of(tracer, instance)
    return from_class(tracer, cls, "__getattribute__", instance)(name)


def _state_of(tracer: "Tracer", instance: object) -> StandIn:
    def get(name: str, default: Any = None) -> Any:
        tracer.note_plain_read(instance, name)
        if name in vars(instance):
            return tracer.world.read_entry(vars(instance), name, instance)
        tracer.guard(Guard("object", instance, name, _C.ABSENT))
        return default

    def read(name: str) -> Any:
        if name != "get":
            raise Decline("reads `__dict__`")
        return get

    return StandIn(vars, read=read)


def _read_plainly(tracer: "Tracer", instance: Any, name: str) -> Any:
    """Python's order: properties, the instance, the class, then `nn.Module.__getattr__`."""
    world, cls, state = tracer.world, type(instance), vars(instance)
    if name == "__class__":
        return class_of(tracer, instance)
    if name == "__dict__":
        return _state_of(tracer, instance)
    in_class = _class_attribute(cls.__mro__, name)
    if in_class is nn.Sequential.__getitem__ or in_class is nn.ModuleList.__getitem__:
        world.read_entry(state, "_modules", instance)
        return lambda index: world.instance(instance[index])
    if hasattr(type(in_class), "__set__"):
        class_of(tracer, instance)
        return from_class(tracer, cls, name, instance)
    is_module = isinstance(instance, nn.Module)
    if name in state:
        if not is_module or name not in ("training", "_modules"):
            tracer.note_plain_read(instance, name)
        return world.read_entry(state, name, instance)
    usual = nn.Module.__getattr__ if is_module else None
    if in_class is _C.ABSENT and getattr(cls, "__getattr__", None) is not usual:
        raise Decline("has its own `__getattr__`")
    registries = _REGISTRIES if is_module and in_class is _C.ABSENT else ()
    for kind in registries:
        if name in state[kind]:
            tracer.guard(Guard("object", instance, kind, state[kind], structural=True))
            if state[kind][name] is None:
                tracer.note_plain_read(instance, name)
            return world.read_entry(state[kind], name)

    if type(in_class) is not FunctionType:
        tracer.note_plain_read(instance, name)
    tracer.guard(Guard("object", instance, name, _C.ABSENT))
    for kind in registries:
        tracer.guard(Guard("dict", state[kind], name, _C.ABSENT))
    return from_class(tracer, cls, name, instance)
