"""Python's lookup of an attribute, done by hand so that each step leaves a guard."""

import functools
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from ... import _C
from ..guards import Guard
from .decline import Decline
from .objects import InstanceStandIn, StandIn, fields
from .recording import computed_of, is_value
from .stock import class_attribute
from .world import World

_REGISTRIES = ("_parameters", "_buffers", "_modules")
_HEAP_TYPE = 1 << 9
_MODULES_GETATTR = vars(nn.Module)["__getattr__"]
_INDEXING = (nn.Sequential.__getitem__, nn.ModuleList.__getitem__)


class _State(InstanceStandIn):
    """For an object's `__dict__`."""

    __slots__ = ()


def is_plain_class(cls: type) -> bool:
    """Whether it and its bases are written in Python, and an instance's state is its `__dict__`."""
    return cls.__dictoffset__ != 0 and all(c.__flags__ & _HEAP_TYPE for c in cls.__mro__[:-1])


def look_up(world: World, cls: type, name: str, structural: bool = False) -> Any:
    """The class's own attribute, as it lies there, or ABSENT."""
    value = class_attribute(cls.__mro__, name)
    world.recording.guard(Guard("class", cls, name, value, structural))
    return value


def from_class(
    world: World, cls: type, name: str, instance: object = None, after: type | None = None
) -> Any:
    """With `after`, as `super(after, instance)` finds it."""
    if name == "__name__" and instance is None:
        return cls.__name__
    if after is None:
        value = look_up(world, cls, name)
    else:
        later = cls.__mro__[cls.__mro__.index(after) + 1 :]
        value = class_attribute(later, name)
        for base in later:  # any of them may gain one
            look_up(world, base, name)
    if value is _C.ABSENT:
        if instance is None and hasattr(type(cls), name):
            raise Decline(f"reads `.{name}` of a class")
        raise AttributeError(name)
    if isinstance(value, staticmethod):
        return world.wrap(value.__func__, name)
    if instance is not None:
        if value is object.__getattribute__:
            return StandIn(value, call=functools.partial(_read_plainly, world, instance))
        if value is _MODULES_GETATTR:
            return StandIn(value, call=functools.partial(_read_registered, world, instance))
        if type(value) is property:
            return world.wrap(value.fget, name)(world.wrap(instance, name))
        if type(value) is FunctionType:
            bound = functools.partial(world.wrap(value, name), world.wrap(instance, name))
            return StandIn(MethodType(value, instance), call=bound)
    if type(value) is not FunctionType:
        if hasattr(type(value), "__get__"):
            raise Decline(f"reads `{name}`, a {type(value).__name__}")
        world.note_read(cls if instance is None else instance, name)
    return world.wrap(value, name)


def class_of(world: World, instance: object) -> Any:
    # Any guard on an object checks its class too.
    world.recording.guard(Guard("object", instance, "__class__", _C.ABSENT, structural=True))
    return world.wrap(type(instance), "__class__")


def read_attribute(world: World, instance: object, name: str) -> Any:
    cls = type(instance)
    class_of(world, instance)
    if look_up(world, cls, "__getattribute__") is object.__getattribute__:
        return _read_plainly(world, instance, name)
    if isinstance(instance, nn.Module) or hasattr(cls, "__getattr__"):
        raise Decline("has its own `__getattribute__`")
    return from_class(world, cls, "__getattribute__", instance)(name)


def read_own(world: World, instance: object, name: str) -> Any:
    """The entry in its `__dict__`, or ABSENT."""
    world.note_read(instance, name)
    if name in vars(instance):
        return world.read_entry(vars(instance), name, instance)
    world.recording.guard(Guard("object", instance, name, _C.ABSENT))
    return _C.ABSENT


def _state_of(world: World, instance: object) -> StandIn:
    def get(name: str, default: Any = None) -> Any:
        return default if (found := read_own(world, instance, name)) is _C.ABSENT else found

    def contains(name: str) -> bool:
        return read_own(world, instance, name) is not _C.ABSENT

    def item(name: str) -> Any:
        if (found := read_own(world, instance, name)) is _C.ABSENT:
            raise KeyError(name)
        return found

    return _State(
        vars(instance), fields(vars(instance), get=get, __contains__=contains, __getitem__=item)
    )


def _read_plainly(world: World, instance: Any, name: str) -> Any:
    """Python's order: properties, the instance, the class, then `__getattr__`."""
    guard, cls, state = world.recording.guard, type(instance), vars(instance)
    if name == "__class__":
        return class_of(world, instance)
    if name == "__dict__":
        return _state_of(world, instance)
    in_class = look_up(world, cls, name)
    if any(in_class is method for method in _INDEXING):
        world.note_read(instance, "_modules")
        world.read_entry(state, "_modules", instance)
        return lambda index: world.wrap(instance[index], name)
    if hasattr(type(in_class), "__set__"):
        try:
            return from_class(world, cls, name, instance)
        except AttributeError:
            return _read_missing(world, instance, name)
    if name in state:
        world.note_read(instance, name)
        return world.read_entry(state, name, instance)
    guard(Guard("object", instance, name, _C.ABSENT))
    if in_class is not _C.ABSENT:
        return from_class(world, cls, name, instance)

    return _read_missing(world, instance, name)


def _read_missing(world: World, instance: object, name: str) -> Any:
    if look_up(world, type(instance), "__getattr__") is not _C.ABSENT:
        return from_class(world, type(instance), "__getattr__", instance)(name)
    world.note_read(instance, name)
    raise AttributeError(name)


def _read_registered(world: World, instance: Any, name: str) -> Any:
    """`nn.Module.__getattr__`."""
    guard, state = world.recording.guard, vars(instance)
    for kind in _REGISTRIES:
        guard(Guard("object", instance, kind, state[kind], structural=True))
        if name in state[kind]:
            found = world.read_entry(state[kind], name)
            if not is_value(found):
                world.note_read(instance, name)
            elif id(instance) in world.unsettled:
                # It is read as the block runs, and may be another.
                computed_of(found).example = None
            return found
        guard(Guard("dict", state[kind], name, _C.ABSENT))
    world.note_read(instance, name)
    raise AttributeError(name)
