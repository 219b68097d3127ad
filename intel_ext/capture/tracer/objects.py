"""What traced code sees in place of modules, other objects and functions.

Every read goes through one of these, and every write declines unless it is to an argument. Nothing
is patched, so other threads are undisturbed.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from .decline import STORES_STATE, Decline, name_of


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
            raise Decline(f"reads `.{name}` of {name_of(real)}")
        return read(name)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise Decline(f"{STORES_STATE} in `.{name}`")

    __delattr__ = __setattr__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        real, _, call = _parts(self)
        if call is None:
            is_manager = isinstance(real, type) and hasattr(real, "__enter__")
            raise Decline("uses `with`" if is_manager else f"calls {name_of(real)}")
        return call(*args, **kwargs)

    def __enter__(self, *error: object) -> NoReturn:
        raise Decline("uses `with`")

    __exit__ = __enter__

    def __eq__(self, other: object) -> bool:
        return bool(real_of(self) == real_of(other))

    def __hash__(self) -> int:
        return hash(real_of(self))

    def __bool__(self) -> bool:
        cls = type(real_of(self))
        if hasattr(cls, "__bool__") or hasattr(cls, "__len__"):
            raise Decline(f"tests {name_of(real_of(self))}")
        return True

    def __or__(self, other: object) -> Any:
        """For a union of classes."""
        classes = real_of(self), real_of(other)
        return classes[0] | classes[1] if isinstance(classes[0], type) else NotImplemented

    __ror__ = __or__

    def __repr__(self) -> NoReturn:
        raise Decline(f"prints {name_of(real_of(self))}")


class InstanceStandIn(StandIn):
    """Python looks special methods up on the class, so containers' are passed on by hand."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        if any(_has_own(x, name) for x in (self, other) if _is(x) for name in ("__eq__", "__ne__")):
            raise Decline(f"compares {name_of(real_of(self))}")
        return real_of(self) is real_of(other)

    def __hash__(self) -> int:
        if _has_own(self, "__hash__"):
            raise Decline(f"hashes {name_of(real_of(self))}")
        return hash(real_of(self))

    def __iter__(self) -> Any:
        return iter(_special(self, "__iter__")())

    def __reversed__(self) -> Any:
        if hasattr(type(real_of(self)), "__reversed__"):
            return _special(self, "__reversed__")()
        return (self[index] for index in reversed(range(len(self))))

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


class Opened(InstanceStandIn):
    """For an argument whose attributes may be set, by `write`."""

    __slots__ = ("_write",)

    def __init__(
        self, real: Any, read: Callable[[str], Any], write: Callable[[str, Any], None]
    ) -> None:
        StandIn.__init__(self, real, read)
        object.__setattr__(self, "_write", write)

    def __setattr__(self, name: str, value: object) -> None:  # type: ignore[override]
        object.__getattribute__(self, "_write")(name, value)


def _is(value: object) -> bool:
    return issubclass(type(value), StandIn)


def _has_own(stand_in: object, name: str) -> bool:
    return getattr(type(real_of(stand_in)), name) is not getattr(object, name)


def _parts(stand_in: StandIn) -> tuple[Any, Any, Any]:
    parts: tuple[Any, Any, Any] = object.__getattribute__(stand_in, "_parts")
    return parts


def _special(stand_in: StandIn, name: str) -> Any:
    if not hasattr(type(real_of(stand_in)), name):
        raise Decline(f"needs `{name}` of {name_of(real_of(stand_in))}")
    return _parts(stand_in)[1](name)


def real_of(value: Any) -> Any:
    return _parts(value)[0] if _is(value) else value


def fields(real: object, /, **readable: Any) -> Callable[[str], Any]:
    """A stand-in's `read`, for these attributes alone."""

    def read(name: str) -> Any:
        if name not in readable:
            raise Decline(f"reads `.{name}` of {name_of(real)}")
        return readable[name]

    return read
