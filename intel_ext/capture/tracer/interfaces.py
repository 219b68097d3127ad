"""Models of a library's interfaces, which whoever asks for a trace may hand to the tracer."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

# Takes a function, its arguments and its keywords, and may give an equal function to trace instead,
# with that one's arguments.
Unwrapper = Callable[[Any, Any, Any], tuple[Any, Any] | None]


@dataclass(frozen=True)
class Interfaces:
    # Functions of ours that are recorded as torch's ops are. Each has no effect but to return a new
    # tensor, of this rank if that is known.
    recorded: Mapping[Callable[..., Any], int | None] = field(default_factory=dict)
    unwrappers: Mapping[CodeType, Unwrapper] = field(default_factory=dict)  # by the function's code
    # The bases of the arguments that are opened, as arguments.py describes.
    opened: tuple[type, ...] = ()
    # Objects that cannot be traced, each with the function that makes its stand-in for a `World`.
    modelled: Sequence[tuple[object, Callable[[Any], Any]]] = ()
    # Likewise for all instances of a class. The function takes the instance too.
    instances: Mapping[type, Callable[[Any, Any], Any]] = field(default_factory=dict)
    # The bases of dataclasses that only hold results.
    records: tuple[type, ...] = ()
    # Functions whose `finally` only undoes what they did themselves.
    tidy: Collection[CodeType] = ()
    # Forward hooks that do nothing while the recording's `hooks_are_idle`.
    idle_hooks: Collection[CodeType] = ()

    def __or__(self, other: "Interfaces") -> "Interfaces":
        both: Any = (
            {**ours, **theirs} if isinstance(ours, Mapping) else (*ours, *theirs)
            for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)
        )
        return Interfaces(*both)
