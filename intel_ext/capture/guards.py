"""The facts that a trace relied on. csrc/python/guards.cpp checks them on every call."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from .. import _C

Compiled = tuple[Any, ...]


@dataclass(frozen=True)
class Guard:
    # "object": an entry in owner's __dict__.
    # "dict": an entry in owner.
    # "class": an attribute of the class owner.
    # "items": a list's items, a dict's keys, a cell's value, or a function's code and defaults.
    place: Literal["object", "dict", "class", "items"]
    owner: Any
    key: Any
    expected: Any  # an object, or one of the markers in _C
    # Whether it is about the module tree rather than a value. Only these can change a refusal for
    # good: a value that `forward` itself writes would have it traced again on every call.
    structural: bool = False


def expectation(value: object) -> object:
    """Plain tensors are read afresh on each call, so any other will do as well."""
    return _C.TENSOR if _C.is_plain_tensor(value) else value


def is_about_tree(guard: Guard) -> bool:
    return issubclass(type(guard.expected), nn.Module)


def compile_guards(guards: Iterable[Guard], root: object) -> Compiled:
    """The form for `_C.guards_hold`. It does not refer to `root`, which would be a cycle."""
    owners: dict[tuple[str, int], tuple[Any, dict[Any, Any]]] = {}
    for guard in guards:
        entry = owners.setdefault((guard.place, id(guard.owner)), (guard.owner, {}))
        if guard.key not in entry[1] or type(guard.expected) is _C.TensorKind:
            entry[1][guard.key] = guard.expected

    objects, dicts, classes, containers = [], [], [], []
    for (place, _), (owner, entries) in owners.items():
        flat = tuple(item for pair in entries.items() for item in pair)
        if place == "object":
            objects.append((None if owner is root else owner, type(owner), flat))
        elif place == "dict":
            dicts.append((owner, flat))
        elif place == "class":
            classes += [(owner, *pair) for pair in entries.items()]
        else:
            containers.append((owner, entries[None]))
    return tuple(objects), tuple(dicts), tuple(classes), tuple(containers)
