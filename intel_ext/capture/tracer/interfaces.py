"""Models of a library's interfaces, which whoever asks for a trace may hand to the tracer."""

from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any, ClassVar

# Takes a function, its arguments and its keywords, and may give an equal function to trace instead,
# with that one's arguments.
Unwrapper = Callable[[Any, Any, Any], tuple[Any, Any] | None]


class Interfaces:
    """This one models none. A subclass is handed over as a class, which pickles by its name."""

    # Functions of ours that are recorded as torch's ops are. Each has no effect but to return a new
    # tensor, of this rank if that is known.
    recorded: ClassVar[Mapping[Callable[..., Any], int | None]] = {}
    unwrappers: ClassVar[Mapping[CodeType, Unwrapper]] = {}  # by the function's code
    # The classes of argument that a block may pass on, with the methods that it may call on each.
    handed_on: ClassVar[Mapping[type, frozenset[str]]] = {}
