"""What traced code sees in place of modules, other objects and functions.

Every read goes through one of these, and every write declines. Nothing is patched, so other threads
are undisturbed.
"""

import enum
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from . import library
from .decline import Decline

_CONSTANTS = (
    type(None), type(...), bool, int, float, complex, str, bytes, range,
    torch.dtype, torch.device, torch.memory_format, torch.layout,
)  # fmt: skip


def is_constant(value: object) -> bool:
    if type(value) in (tuple, torch.Size, frozenset):
        return all(map(is_constant, value))  # type: ignore[call-overload]
    return type(value) in _CONSTANTS or isinstance(value, enum.Enum)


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


class InstanceStandIn(StandIn):
    """Python looks special methods up on the class, so containers' are passed on by hand."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        cls: Any = type(real_of(self))
        if cls.__eq__ is not object.__eq__:
            raise Decline(f"compares {library.name_of(real_of(self))}")
        return real_of(self) is real_of(other)

    def __hash__(self) -> int:
        return hash(real_of(self))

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
