"""Stand-ins for a library's dataclasses of results, such as transformers' `ModelOutput`.

A real one is made of empty tensors, and answers for the stand-in. So nothing is assumed about the
class, except that it looks into no tensor. The block makes its own only of those that it returns.
"""

import dataclasses
import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from ..effects import Effects
from . import attributes
from .decline import Decline, name_of
from .objects import InstanceStandIn, Opened, real_of
from .recording import Recording, is_constant
from .values import Tensor, Unknown
from .world import World

_GENERATED = {"__init__", "__repr__", "__eq__", "__replace__", "__annotate_func__"}
_MAKERS = ("__init__", "__post_init__", "__setattr__", "__setitem__")
_READERS = ("to_tuple", "get", "__getitem__", "__len__", "__contains__")
_LISTERS = ("keys", "values", "items", "__iter__")


class Record(InstanceStandIn):
    __slots__ = ("_arguments",)


def _is_plain(cls: type, base: type) -> bool:
    """Whether it adds only fields to its base."""
    init = inspect.unwrap(inspect.getattr_static(cls, "__init__"))
    added = (item for own in cls.__mro__ if own not in base.__mro__ for item in vars(own).items())
    return (
        dataclasses.is_dataclass(cls)
        and type(init) is FunctionType
        and init.__code__.co_filename == "<string>"
        and all(name in _GENERATED or not hasattr(value, "__get__") for name, value in added)
    )


def make_record(world: World, cls: type, base: type, /, *args: Any, **kwargs: Any) -> Record:
    if not _is_plain(cls, base):
        raise Decline(f"makes a {name_of(cls)}, which has code of its own")
    for name in _MAKERS:
        attributes.look_up(world, cls, name)
    stand_ins: dict[int, tuple[Any, Any]] = {}  # by the id of what the real one holds for each

    def to_real(value: Any) -> Any:
        if is_constant((value.start, value.stop, value.step) if type(value) is slice else value):
            return value
        if type(value) is tuple:
            return tuple(map(to_real, value))
        if type(value) not in (Tensor, Record, Opened):
            raise Decline(f"puts something other than tensors and constants in a {name_of(cls)}")
        real = torch.empty(0, device="cpu") if type(value) is Tensor else real_of(value)
        stand_ins[id(real)] = real, value
        return real

    def to_stand_in(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(to_stand_in, value))
        if not is_constant(value) and id(value) not in stand_ins:
            raise Decline(f"reads a {type(value).__name__} from a {name_of(cls)}")
        return value if is_constant(value) else stand_ins[id(value)][1]

    record = cls(*to_real(args), **{name: to_real(value) for name, value in kwargs.items()})

    def call(name: str, *arguments: Any) -> Any:
        result = getattr(record, name)(*to_real(arguments))
        return to_stand_in(tuple(result) if name in _LISTERS else result)

    def read(name: str) -> Any:
        if hasattr(attributes.look_up(world, cls, name), "__get__"):
            if name not in (*_READERS, *_LISTERS):
                raise Decline(f"reads `.{name}` of a {name_of(cls)}")
            return functools.partial(call, name)
        return to_stand_in(getattr(record, name))

    stand_in = Record(record, read)
    object.__setattr__(stand_in, "_arguments", (args, kwargs))
    return stand_in


def with_records_made(
    recording: Recording, result: Any, given: dict[int, tuple[Any, Unknown]]
) -> Any:
    """A block's result, with a node in place of each record, `OrderedDict` and opened argument."""
    made: dict[int, Unknown] = {}

    def make(value: Any) -> Any:
        if id(value) in given:
            return given[id(value)][1]
        if type(value) in (tuple, list):
            return type(value)(map(make, value))
        if type(value) is dict:
            return {key: make(item) for key, item in value.items()}
        if type(value) is OrderedDict and id(value) not in made:
            if vars(value):
                raise Decline("sets an attribute of an OrderedDict")
            items = make(list(value.items()))
            made[id(value)] = Unknown(recording.record(OrderedDict, (items,), {}, Effects()))
        if type(value) is Record and id(value) not in made:
            args, kwargs = make(object.__getattribute__(value, "_arguments"))
            cls: Callable[..., Any] = type(real_of(value))
            made[id(value)] = Unknown(recording.record(cls, args, kwargs, Effects()))
        return made[id(value)] if type(value) in (Record, OrderedDict) else value

    return make(result)
