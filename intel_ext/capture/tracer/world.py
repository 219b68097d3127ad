"""Hands traced code the data that it reads, each under a guard."""

import functools
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable
from types import CellType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from ... import _C
from ...fusion.facts import facts
from ...inspection.reach import are_same
from ..guards import Guard, expectation
from .decline import Decline
from .examples import Example
from .objects import StandIn
from .recording import Computed, Recording, is_constant
from .values import Tensor


def _contents(container: Any) -> list[Any]:
    if type(container) is CellType:
        return [container.cell_contents]
    if type(container) is OrderedDict:
        return [*container, *container.values(), *vars(container)]
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


class _Copy(NamedTuple):
    real: Any  # held, so that its id stays its own
    copy: Any
    items: list[Any]  # as they were at first
    name: str


class World:
    """`stand_in_for` makes the stand-in of a function, a class or an object, or returns None."""

    def __init__(
        self, recording: Recording, root: nn.Module, stand_in_for: Callable[[Any], Any]
    ) -> None:
        self.recording = recording
        self.unsettled: set[int] = set()  # the modules that an untraced child may have written to
        self._root = root
        self._stand_in_for = stand_in_for
        self._stand_ins: dict[int, tuple[Any, Any]] = {}  # one for each object, so that `is` works
        self._copies: dict[int, _Copy] = {}  # one for each too, so that a write shows in each read

    def wrap(self, value: Any, name: str) -> Any:
        """`value` as traced code may see it. Its own identity must be guarded already."""
        if is_constant(value):
            return value
        if type(value) is tuple:
            return tuple(self.wrap(item, name) for item in value)
        if type(value) in (list, dict, OrderedDict):
            return self._copy(value, name)
        if issubclass(type(value), torch.Tensor):
            raise Decline(f"reads `{name}`, which is no plain, dense tensor attribute")
        if id(value) not in self._stand_ins:
            if issubclass(type(value), ModuleType):
                stand_in = StandIn(value, functools.partial(self.read_entry, vars(value)))
            elif (stand_in := self._stand_in_for(value)) is None:
                raise Decline(f"reads `{name}`, a {type(value).__name__}")
            self._stand_ins[id(value)] = value, stand_in
        return self._stand_ins[id(value)][1]

    def adopt(self, value: object, stand_in: object) -> None:
        self._stand_ins[id(value)] = value, stand_in

    def read_entry(self, entries: dict[Any, Any], key: Any, owner: object = None) -> Any:
        """`entries[key]`, where `entries` may be the `__dict__` of `owner`."""
        value = entries.get(key, _C.ABSENT)
        is_part = issubclass(type(value), nn.Module | torch.Tensor)
        structural = is_part or key in ("training", "_modules")
        if owner is None:
            guard = Guard("dict", entries, key, expectation(value), structural)
        else:
            guard = Guard("object", owner, key, expectation(value), structural)
        self.recording.guard(guard)
        if value is _C.ABSENT:
            raise Decline(f"reads `{key}`, which is not defined")
        if not _C.is_plain_tensor(value):
            return self.wrap(value, str(key))

        node = self.recording.node("get_attr", "tensor")
        known = facts(node)
        known.guard = guard
        if owner is None:
            known.entry, known.read = (entries, key), functools.partial(entries.get, key)
        elif owner is self._root:
            known.entry = None, key
            known.read = functools.partial(getattr, weakref.proxy(owner), key)
        else:
            known.read = lambda: vars(owner).get(key)  # its `__dict__` may be replaced
        return Tensor(Computed(self.recording, node, Example(value), True, is_outside=True))

    def note_read(self, owner: object, name: str) -> None:
        """Guards are checked before the block starts, so they miss what its children write."""
        has_called = self.recording.state.untraced_calls > 0
        if has_called and (id(owner) in self.unsettled or not isinstance(owner, nn.Module)):
            raise Decline(f"reads `{name}` after calling a child that may have changed it")

    # Lists, dicts and cells are handed out as copies, so a write shows afterwards.

    def _copy(self, container: Any, name: str) -> Any:
        if id(container) in self._copies:
            return self._copies[id(container)].copy
        self.recording.guard(Guard("items", container, None, tuple(container), name == "_modules"))
        if type(container) is OrderedDict and vars(container):
            raise Decline(f"reads `{name}`, an OrderedDict with attributes")
        if isinstance(container, list):
            copy: Any = [self.wrap(item, name) for item in container]
        elif all(map(is_constant, container)):
            copy = type(container)((key, self.read_entry(container, key)) for key in container)
        else:
            raise Decline(f"reads `{name}`, whose keys are not constants")
        self._copies[id(container)] = _Copy(container, copy, _contents(copy), name)
        return copy

    def copy_cell(self, cell: CellType, name: str) -> Any:
        if id(cell) not in self._copies:
            self.recording.guard(Guard("items", cell, None, (cell.cell_contents,)))
            copy = CellType(self.wrap(cell.cell_contents, name))
            self._copies[id(cell)] = _Copy(cell, copy, _contents(copy), name)
        return self._copies[id(cell)].copy

    def count_copies(self) -> int:
        return len(self._copies)

    def forget_copies(self, first: int) -> None:
        while len(self._copies) > first:
            self._copies.popitem()

    def check_copies(self, first: int, escaping: list[Any]) -> None:
        """Those since the `first`, when a module returns these objects."""
        returned = set(map(id, escaping))
        for _, copy, items, name in itertools.islice(self._copies.values(), first, None):
            if not are_same(items, _contents(copy)):
                raise Decline("stores state in a list, dict or closure")
            if id(copy) in returned:
                raise Decline(f"returns `{name}`, which its caller may change")
            if self.recording.state.untraced_calls and name not in ("_modules", "__class__"):
                raise Decline(f"reads `{name}`, which an untraced child or a hook may change")
        self.forget_copies(first)
