"""The real value of each node, for the call that is being traced.

Most blocks ask nothing about what they compute. So the ops are queued, and run only once an answer
is needed. Nothing here writes to the caller's tensors or draws a random number.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.fx.node import map_aggregate

from ...ops.lowering import LowerLayers
from .decline import Decline, declining

MISSING: Any = object()


class Example:
    """Freed with its stand-in, as the tensor would be."""

    __slots__ = ("value",)

    def __init__(self, value: Any = MISSING) -> None:
        self.value = value


@contextmanager
def _unseen() -> Iterator[None]:
    """By autograd, by a profiler, and by autocast's cache, whose casts would have no gradient."""
    cached = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        torch.autograd._enable_record_function(False)  # type: ignore[attr-defined]
        with torch.no_grad():
            yield
    finally:
        torch.autograd._enable_record_function(True)  # type: ignore[attr-defined]
        torch.set_autocast_cache_enabled(cached)


class Examples:
    def __init__(self, layers: LowerLayers) -> None:
        self._layers = layers  # stock's own low precision crawls on most CPUs
        self._queue: deque[tuple[Any, Any, Any, Example]] = deque()

    def later(self, target: Callable[..., Any] | str, args: Any, kwargs: Any) -> Example:
        """Examples among the arguments stand for their values."""
        self._queue.append((target, args, kwargs, result := Example()))
        return result

    def value_of(self, example: Example) -> Any:
        """MISSING if it, or something that it needs, raised. The real call will say why."""
        if example.value is MISSING and self._queue:
            with _unseen():
                while self._queue:
                    self._run(*self._queue.popleft())
        return example.value

    def _run(self, target: Any, args: Any, kwargs: Any, result: Example) -> None:
        values: list[Any] = []

        def value(argument: Any) -> Any:
            values.append(argument.value if type(argument) is Example else argument)
            return values[-1]

        args, kwargs = map_aggregate((args, kwargs), value)
        if any(found is MISSING for found in values):
            return
        if isinstance(target, str):
            target, args = getattr(args[0], target), args[1:]
        run = functools.partial(self._layers.__torch_function__, target, (), args, kwargs)
        with suppress(Decline):
            result.value = declining(run)
