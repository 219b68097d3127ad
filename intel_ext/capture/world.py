"""Makes the stand-ins of one trace, and guards what they stand for."""

import abc
import builtins
import enum
import functools
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .. import _C
from . import attributes, library
from .decline import Decline
from .guards import Guard, expectation
from .standins import InstanceStandIn, StandIn, is_constant, real_of
from .value import Value

if TYPE_CHECKING:
    from .tracer import Tracer


class _Globals(dict[str, Any]):
    """Python asks a subclass of dict for each global by `[]`."""

    def __init__(self, read: Callable[[str], Any]) -> None:
        super().__init__()
        self._read = read

    def __getitem__(self, name: str) -> Any:
        return self._read(name)


class World:
    """Makes the stand-ins of one trace."""

    def __init__(self, tracer: "Tracer") -> None:
        self._tracer = tracer
        self._copies: list[tuple[Any, list[Any], str]] = []
        self._only: dict[int, tuple[Any, Any]] = {}
        self._builtins: dict[Any, Any] = {
            builtins.isinstance: self._isinstance,
            builtins.hasattr: self._hasattr,
            builtins.super: self._super,
            builtins.type: StandIn(type, call=self._type),
            inspect.signature: self._signature,
            builtins.callable: lambda value: callable(self._known(value)),
            torch.is_tensor: lambda value: self._isinstance(value, torch.Tensor),
            **library.special_functions(tracer),
        }

    def checkpoint(self) -> int:
        return len(self._copies)

    def roll_back(self, checkpoint: int) -> None:
        del self._copies[checkpoint:]

    def check_copies(self, checkpoint: int, after_untraced_call: bool) -> None:
        """Lists, dicts and cells are handed out as copies, so a write shows afterwards."""
        for copy, items, name in self._copies[checkpoint:]:
            now = _contents(copy)
            if len(now) != len(items) or any(a is not b for a, b in zip(now, items, strict=True)):
                raise Decline("stores state in a list, dict or closure")
            if after_untraced_call and name not in ("_modules", "__class__"):
                raise Decline(f"reads `{name}`, which an untraced child or a hook may change")
        self.roll_back(checkpoint)

    def wrap(self, value: Any, name: str) -> Any:
        """`value` as traced code may see it. Its own identity must be guarded already."""
        if is_constant(value):
            return value
        if isinstance(value, nn.Module):
            return self.instance(value)
        if isinstance(value, ModuleType):
            return StandIn(value, read=functools.partial(self.read_entry, vars(value)))
        if type(value) is tuple:
            return tuple(self.wrap(item, name) for item in value)
        if type(value) in (list, dict, OrderedDict):
            return self._copy(value, name)
        if isinstance(value, torch.Tensor):
            raise Decline(f"reads `{name}`, which is no plain, dense tensor attribute")
        if callable(value):
            # Each function and class has one stand-in, so that `is` works on them.
            if type(value) is not FunctionType and not isinstance(value, type):
                return self._wrap_callable(value)
            if id(value) not in self._only:
                self._only[id(value)] = value, self._wrap_callable(value)
            return self._only[id(value)][1]
        if attributes.is_plain_object(value):
            return self.instance(value)
        raise Decline(f"reads `{name}`, a {type(value).__name__}")

    def _wrap_callable(self, value: Any) -> Any:
        for function, replacement in self._builtins.items():
            if value is function:
                return replacement
        if library.is_pure(value):
            return value
        if library.is_arithmetic(value):
            return StandIn(value, call=functools.partial(self._compute, value))
        if library.is_torch_op(value):
            return StandIn(value, call=lambda *a, **k: self._tracer.record(value, a, k))
        if type(value) is FunctionType:
            call = functools.partial(self._tracer.run_function, value)
            kind = StandIn(FunctionType, _fields(FunctionType, __name__=FunctionType.__name__))
            names = {"__name__": value.__name__, "__module__": value.__module__, "__class__": kind}
            return StandIn(value, _fields(value, **names), call)
        if type(value) is MethodType:
            return self._partial(value, value.__func__, (value.__self__,), {})
        if type(value) is functools.partial:
            return self._partial(value, value.func, value.args, value.keywords)
        if isinstance(value, enum.EnumMeta):
            return StandIn(value, read=lambda name: self.wrap(getattr(value, name), name))
        if type(value) in (type, abc.ABCMeta) and value.__module__ != "builtins":
            return StandIn(value, functools.partial(attributes.from_class, self._tracer, value))
        return StandIn(value)

    def _compute(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if any(type(arg) is Value for arg in args):
            return self._tracer.record(function, args, kwargs)
        return function(*args, **kwargs)

    def _partial(self, real: Any, function: Any, args: Any, keywords: Any) -> StandIn:
        name = library.name_of(function)
        parts = self.wrap(function, name), self.wrap(args, name), self.wrap(keywords, name)
        return StandIn(real, call=lambda *a, **k: parts[0](*parts[1], *a, **{**parts[2], **k}))

    def _copy(self, container: Any, name: str) -> Any:
        self._tracer.guard(Guard("items", container, None, tuple(container), name == "_modules"))
        if isinstance(container, list):
            copy: Any = [self.wrap(item, name) for item in container]
        elif all(map(is_constant, container)):
            copy = {key: self.read_entry(container, key) for key in container}
        else:
            raise Decline(f"reads `{name}`, whose keys are not constants")
        self._copies.append((copy, _contents(copy), name))
        return copy

    def read_entry(self, entries: dict[Any, Any], key: Any, owner: object = None) -> Any:
        """`entries[key]`, where `entries` may be the `__dict__` of `owner`."""
        value = entries.get(key, _C.ABSENT)
        structural = isinstance(value, nn.Module | torch.Tensor) or key in ("training", "_modules")
        if owner is None:
            self._tracer.guard(Guard("dict", entries, key, expectation(value), structural))
        else:
            self._tracer.guard(Guard("object", owner, key, expectation(value), structural))
        if value is _C.ABSENT:
            raise Decline(f"reads `{key}`, which is not defined")
        if _C.is_plain_tensor(value):
            return self._tracer.read_tensor(entries, key, owner)
        return self.wrap(value, str(key))

    def globals_of(self, function: FunctionType) -> dict[str, Any]:
        def read(name: str) -> Any:
            if name in function.__globals__ or not hasattr(builtins, name):
                if is_constant(function.__globals__.get(name, _C.ABSENT)):
                    self._tracer.note_global_read(name)
                return self.read_entry(function.__globals__, name)
            return self.wrap(getattr(builtins, name), name)

        return _Globals(read)

    def closure_of(self, function: FunctionType) -> tuple[CellType, ...]:
        cells = []
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            self._tracer.guard(Guard("items", cell, None, (cell.cell_contents,)))
            cells.append(CellType(self.wrap(cell.cell_contents, name)))
            self._copies.append((cells[-1], _contents(cells[-1]), name))
        return tuple(cells)

    def instance(self, value: Any) -> InstanceStandIn:
        read = functools.partial(attributes.read_attribute, self._tracer, value)
        if isinstance(value, nn.Module):
            return InstanceStandIn(value, read, functools.partial(self._tracer.call_module, value))
        return InstanceStandIn(value, read)

    def _known(self, value: Any) -> Any:
        if type(value) is Value:
            raise Decline("asks what a computed value is")
        return real_of(value)

    def _isinstance(self, value: Any, classes: Any) -> bool:
        if type(classes) is tuple:
            return any(self._isinstance(value, cls) for cls in classes)
        cls = real_of(classes)
        if type(value) is Value and value._type is not None and cls is not nn.Parameter:
            return issubclass(value._type, cls)
        if type(value) is InstanceStandIn:
            self._type(value)
        return isinstance(self._known(value), cls)

    def _type(self, value: Any) -> Any:
        if type(value) is not InstanceStandIn:
            raise Decline("calls `type`")
        return attributes.class_of(self._tracer, real_of(value))

    def _signature(self, stand_in: Any) -> StandIn:
        real = self._known(stand_in)
        function = real.__func__ if type(real) is MethodType else real
        if type(function) is not FunctionType:
            raise Decline("calls `signature`")
        self._tracer.guard_definition(function)
        signature = inspect.signature(real)
        opaque = {name: StandIn(parameter) for name, parameter in signature.parameters.items()}
        return StandIn(signature, _fields(signature, parameters=opaque))

    def _hasattr(self, value: Any, name: str) -> bool:
        self._known(value)
        return hasattr(value, name)

    def _super(self, *args: Any) -> StandIn:
        if not args:
            frame = sys._getframe(1)
            args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        after, instance = map(real_of, args)
        find = functools.partial(attributes.from_class, self._tracer, type(instance))
        return StandIn(super, read=lambda name: find(name, instance, after))


def _fields(real: object, /, **readable: Any) -> Callable[[str], Any]:
    def read(name: str) -> Any:
        if name not in readable:
            raise Decline(f"reads `.{name}` of {library.name_of(real)}")
        return readable[name]

    return read


def _contents(container: Any) -> list[Any]:
    if type(container) is CellType:
        return [container.cell_contents]
    return [*container, *container.values()] if isinstance(container, dict) else list(container)
