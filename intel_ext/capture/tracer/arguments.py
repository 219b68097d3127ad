"""Stand-ins for a call's arguments, from the signature that csrc/python/arguments.cpp writes.

An *opened* argument, such as a cache of keys and values, is an object whose tensors and numbers are
inputs of the block, and whose methods are traced. Traced code changes copies of its attributes. The
block stores those at its end, or ahead of an untraced child, so a failed check leaves it as it was.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ... import _C
from ..effects import Effects
from . import attributes
from .decline import Decline, name_of
from .examples import Example
from .objects import Opened, StandIn
from .recording import Computed, is_constant
from .records import make_record
from .values import Size, Tensor, Unknown
from .world import World


def is_input(kind: object) -> bool:
    """Whether a value of this kind is a placeholder, rather than a constant of the trace."""
    return any(kind is marker for marker in (_C.TENSOR, _C.NUMBER, _C.PAIR, _C.OPENED))


def _named(signature: tuple[Any, ...]) -> list[tuple[Any, Any]]:
    """A positional argument's name is empty. The opened ones' parts come last, under None."""
    return [entry if type(entry) is tuple else ("", entry) for entry in signature]


def inputs_among(signature: tuple[Any, ...], values: int) -> tuple[int, ...]:
    """Which of the values are placeholders. All that follow the arguments' own are."""
    kinds = [kind for name, kind in _named(signature) if name is not None]
    return tuple(i for i in range(values) if i >= len(kinds) or is_input(kinds[i]))


def store(changes: tuple[tuple[Any, Any, Any], ...]) -> None:
    for holder, key, value in changes:
        (holder if type(holder) in (dict, list) else holder.__dict__)[key] = value


def _items(entries: Any) -> dict[Any, Any]:
    return dict(enumerate(entries)) if type(entries) is list else dict(entries)


@dataclass
class _Holder:
    real: Unknown  # as the block has it
    entries: Any  # a list or a dict, of stand-ins
    stored: dict[Any, Any]  # what the real one has


class Arguments:
    def __init__(self, world: World, records: tuple[type, ...]) -> None:
        self._world, self._records = world, records
        self._holders: list[_Holder] = []
        # By the id of each opened one's stand-in: that, and the real one as the block has it.
        self.reals: dict[int, tuple[Any, Unknown]] = {}

    def take(
        self, signature: tuple[Any, ...], values: tuple[Any, ...] | None
    ) -> tuple[list[Any], dict[str, Any]]:
        entries = _named(signature)
        parts = iter(entries.pop()[1] if entries and entries[-1][0] is None else ())
        given = iter(values or ())
        taken = [self._input(kind, next(given, None)) for _, kind in entries]
        taken = [self._open(t, parts, given) if type(t) is Unknown else t for t in taken]
        count = sum(type(entry) is not tuple for entry in signature)
        names = (name for name, _ in entries[count:])
        return taken[:count], dict(zip(names, taken[count:], strict=True))

    def _input(self, kind: Any, value: Any) -> Any:
        if not is_input(kind):
            return kind
        recording = self._world.recording
        node = recording.node("placeholder", "input")
        if kind is _C.NUMBER:
            node.meta["example_value"] = value
            return Size(Computed(recording, node, Example(value)))
        if kind is _C.OPENED:
            return Unknown(Computed(recording, node, None))
        if kind is _C.TENSOR:
            return Tensor(Computed(recording, node, Example(value), True, is_outside=True))
        items = [recording.graph.call_function(operator.getitem, (node, i)) for i in (0, 1)]
        return tuple(
            Tensor(Computed(recording, item, Example(value and value[i]), True, is_outside=True))
            for i, item in enumerate(items)
        )

    def _open(self, real: Unknown, parts: Iterator[Any], given: Iterator[Any]) -> Any:
        cls, items = next(parts), []
        for _ in range(next(parts)):
            key, kind = next(parts), next(parts)
            if kind is _C.ABSENT:
                raise Decline(f"takes a {name_of(cls)} whose `{key}` is of an unknown kind")
            item = (
                self._input(kind, next(given, None))
                if is_input(kind)
                else self._world.wrap(kind, "")
            )
            items.append((key, self._open(item, parts, given) if kind is _C.OPENED else item))
        entries: Any = [item for _, item in items] if cls is list else dict(items)
        if base := next((base for base in self._records if base in cls.__mro__), None):
            stand_in: Any = make_record(self._world, cls, base, **entries)
        else:
            stand_in = entries if cls in (list, dict) else self._object(cls, entries)
            self._holders.append(_Holder(real, entries, _items(entries)))
        self.reals[id(stand_in)] = stand_in, real
        return stand_in

    def _object(self, cls: type, entries: dict[str, Any]) -> Opened:
        if not attributes.is_plain_class(cls) or hasattr(cls, "__del__"):
            raise Decline(f"takes a {name_of(cls)}")
        # It stands for any instance, and holds nothing of this call's.
        blank: object = object.__new__(cls)
        read, write = (functools.partial(way, blank, entries) for way in (self._read, self._write))
        self._world.adopt(blank, stand_in := Opened(blank, read, write))
        return stand_in

    def _look_up(self, blank: object, name: str) -> Any:
        world, cls = self._world, type(blank)
        world.note_read(blank, name)
        for special in ("__getattribute__", "__getattr__", "__setattr__"):
            if attributes.look_up(world, cls, special) is not vars(object).get(special, _C.ABSENT):
                raise Decline(f"takes a {name_of(cls)}, which has its own `{special}`")
        return attributes.look_up(world, cls, name)

    def _read(self, blank: object, entries: dict[str, Any], name: str) -> Any:
        in_class = self._look_up(blank, name)
        if name in ("__class__", "__dict__"):
            return entries if name == "__dict__" else self._world.wrap(type(blank), name)
        if name in entries and not hasattr(type(in_class), "__set__"):
            return entries[name]
        return attributes.from_class(self._world, type(blank), name, blank)

    def _write(self, blank: object, entries: dict[str, Any], name: str, value: Any) -> None:
        in_class = self._look_up(blank, name)
        if type(in_class) is property and in_class.fset:
            self._world.wrap(in_class.fset, name)(self._world.wrap(blank, name), value)
        elif hasattr(type(in_class), "__set__"):
            raise Decline(f"sets `.{name}`, a {type(in_class).__name__}")
        else:
            entries[name] = self._storable(value)

    def _storable(self, value: Any) -> Any:
        """Nothing that may stand for a constant: the tracer takes `x.y is z` to be decided."""
        is_number = type(value) is Size and not self._world.recording.state.has_hidden_constants
        if not (is_number or type(value) is Tensor or is_constant(value)):
            raise Decline("stores something other than a tensor or a constant in an argument")
        return value

    def commit(self) -> None:
        """Records the stores so far. What the arguments hold is not known after that."""
        changes = []
        for holder in self._holders:
            now, before = _items(holder.entries), holder.stored
            is_grown = type(holder.entries) is list and len(now) > len(before)
            if (
                is_grown
                or list(now)[: len(before)] != list(before)
                or not all(map(is_constant, now))
            ):
                raise Decline("adds to or removes from a list or dict in an argument")
            for key, value in now.items():
                if value is not before.get(key, _C.ABSENT):
                    changes.append((holder.real, key, self._storable(value)))
                holder.entries[key] = StandIn(holder)
            holder.stored = _items(holder.entries)
        if changes:
            self._world.recording.record(
                store, (tuple(changes),), {}, Effects(is_irreversible=True)
            )

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that undoes all changes from here on."""
        kept = [(holder, holder.entries.copy(), holder.stored) for holder in self._holders]

        def undo() -> None:
            for holder, entries, stored in kept:
                holder.stored = stored
                refill(holder.entries, entries)

        return undo


def refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if type(container) is list else container.update)(contents)
