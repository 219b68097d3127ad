"""What traced code sees in place of modules, functions and globals.

Every read goes through here and leaves a guard; every write declines. Nothing is patched, so other
threads are undisturbed.
"""

import builtins
import enum
import functools
import sys
from collections import OrderedDict
from collections.abc import Callable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import nn

from .. import _C
from . import library
from .decline import Decline
from .guards import Guard, expectation
from .value import Value

if TYPE_CHECKING:
    from .tracer import Tracer

_CONSTANTS = (
    type(None), type(...), bool, int, float, complex, str, bytes, range,
    torch.dtype, torch.device, torch.memory_format, torch.layout,
)  # fmt: skip


def is_constant(value: object) -> bool:
    if type(value) in (tuple, torch.Size, frozenset):
        return all(map(is_constant, value))  # type: ignore[call-overload]
    return type(value) in _CONSTANTS or isinstance(value, enum.Enum)


def class_attribute(classes: tuple[type, ...], name: str) -> Any:
    return next((vars(cls)[name] for cls in classes if name in vars(cls)), _C.ABSENT)


class StandIn:
    """Stands for `real`. Reading an attribute calls `read`, and calling it calls `call`."""

    __slots__ = ("_parts",)

    def __init__(
        self,
        real: Any,
        read: Callable[[str], Any] | None = None,
        call: Callable[..., Any] | None = None,
    ) -> None:
        object.__setattr__(self, "_parts", (real, read, call))

    def __getattribute__(self, name: str) -> Any:
        real, read, _ = _parts(self)
        if read is None:
            raise Decline(f"reads `.{name}` of {library.name_of(real)}")
        return read(name)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise Decline(f"stores state in `.{name}`")

    __delattr__ = __setattr__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        real, _, call = _parts(self)
        if call is None:
            raise Decline(f"calls {library.name_of(real)}")
        return call(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return bool(real_of(self) == real_of(other))

    def __hash__(self) -> int:
        return hash(real_of(self))

    def __repr__(self) -> NoReturn:
        raise Decline(f"prints {library.name_of(real_of(self))}")


class ModuleStandIn(StandIn):
    """Python looks special methods up on the class, so containers' are passed on by hand."""

    __slots__ = ()

    def __iter__(self) -> Any:
        return iter(_special(self, "__iter__")())

    def __len__(self) -> Any:
        return _special(self, "__len__")()

    def __contains__(self, key: object) -> Any:
        return _special(self, "__contains__")(key)

    def __getitem__(self, key: object) -> Any:
        return _special(self, "__getitem__")(key)

    def __bool__(self) -> bool:
        for name in ("__bool__", "__len__"):
            if hasattr(type(real_of(self)), name):
                return bool(_special(self, name)())
        return True


def _parts(stand_in: StandIn) -> tuple[Any, Any, Any]:
    parts: tuple[Any, Any, Any] = object.__getattribute__(stand_in, "_parts")
    return parts


def _special(stand_in: StandIn, name: str) -> Any:
    return _parts(stand_in)[1](name)


def real_of(value: Any) -> Any:
    return _parts(value)[0] if issubclass(type(value), StandIn) else value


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
        self._builtins: dict[Any, Any] = {
            builtins.isinstance: self._isinstance,
            builtins.hasattr: self._hasattr,
            builtins.super: self._super,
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
            return self.module(value)
        if isinstance(value, ModuleType):
            return StandIn(value, read=functools.partial(self.read_entry, vars(value)))
        if type(value) is tuple:
            return tuple(self.wrap(item, name) for item in value)
        if type(value) in (list, dict, OrderedDict):
            return self._copy(value, name)
        if isinstance(value, torch.Tensor):
            raise Decline(f"reads `{name}`, which is no plain, dense tensor attribute")
        if callable(value):
            return self._wrap_callable(value)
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
            return StandIn(value, call=functools.partial(self._tracer.run_function, value))
        if type(value) is MethodType:
            return self._partial(value, value.__func__, (value.__self__,), {})
        if type(value) is functools.partial:
            return self._partial(value, value.func, value.args, value.keywords)
        if isinstance(value, enum.EnumMeta):
            return StandIn(value, read=lambda name: self.wrap(getattr(value, name), name))
        if isinstance(value, type) and type(value) is type and value.__module__ != "builtins":
            return StandIn(value, read=lambda name: self._from_class(value, name, None))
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

    def module(self, module: nn.Module) -> ModuleStandIn:
        return ModuleStandIn(
            module,
            read=functools.partial(self._read_attribute, module),
            call=functools.partial(self._tracer.call_module, module),
        )

    def _from_class(
        self, cls: type, name: str, instance: nn.Module | None, after: type | None = None
    ) -> Any:
        classes = cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__
        value = class_attribute(classes, name)
        holder = next((c for c in classes if name in vars(c)), cls) if after else cls
        self._tracer.guard(Guard("class", holder, name, value))
        if value is _C.ABSENT:
            raise AttributeError(name)
        if isinstance(value, staticmethod):
            return self.wrap(value.__func__, name)
        if instance is not None and type(value) is property:
            return self.wrap(value.fget, name)(self.module(instance))
        if instance is not None and type(value) is FunctionType:
            function = self.wrap(value, name)
            return StandIn(value, call=lambda *a, **k: function(self.module(instance), *a, **k))
        if type(value) is not FunctionType and hasattr(type(value), "__get__"):
            raise Decline(f"reads `{name}`, a {type(value).__name__}")
        return self.wrap(value, name)

    def _read_attribute(self, module: nn.Module, name: str) -> Any:
        """Python's order: properties, the instance, the class, then `nn.Module.__getattr__`."""
        cls, state = type(module), vars(module)
        if cls.__getattribute__ is not object.__getattribute__:
            raise Decline("has its own `__getattribute__`")
        in_class = class_attribute(cls.__mro__, name)
        if in_class is nn.Sequential.__getitem__ or in_class is nn.ModuleList.__getitem__:
            self.read_entry(state, "_modules", module)
            return lambda index: self.module(module[index])  # type: ignore[index]
        if hasattr(type(in_class), "__set__"):
            return self._from_class(cls, name, module)
        if name in state:
            if name not in ("training", "_modules"):
                self._tracer.note_plain_read(module, name)
            return self.read_entry(state, name, module)
        if in_class is _C.ABSENT and cls.__getattr__ is not nn.Module.__getattr__:
            raise Decline("has its own `__getattr__`")
        for kind in ("_parameters", "_buffers", "_modules") if in_class is _C.ABSENT else ():
            if name in state[kind]:
                self._tracer.guard(Guard("object", module, kind, state[kind], structural=True))
                if state[kind][name] is None:
                    self._tracer.note_plain_read(module, name)
                return self.read_entry(state[kind], name)

        if type(in_class) is not FunctionType:
            self._tracer.note_plain_read(module, name)
        self._tracer.guard(Guard("object", module, name, _C.ABSENT))
        if in_class is _C.ABSENT:
            for kind in ("_parameters", "_buffers", "_modules"):
                self._tracer.guard(Guard("dict", state[kind], name, _C.ABSENT))
        return self._from_class(cls, name, module)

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
        if isinstance(real := self._known(value), nn.Module):
            self._tracer.guard(Guard("object", real, "_modules", real._modules))  # and its class
        return isinstance(real, cls)

    def _hasattr(self, value: Any, name: str) -> bool:
        self._known(value)
        return hasattr(value, name)

    def _super(self, *args: Any) -> StandIn:
        if not args:
            frame = sys._getframe(1)
            args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        after, module = map(real_of, args)
        return StandIn(super, read=lambda name: self._from_class(type(module), name, module, after))


def _contents(container: Any) -> list[Any]:
    if type(container) is CellType:
        return [container.cell_contents]
    return [*container, *container.values()] if isinstance(container, dict) else list(container)
