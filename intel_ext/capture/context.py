"""What is going on around a call, that decides whether a plan may run."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _has_any_global_hook
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from .. import _C
from .plan import Plan

# Is told of each block's call and plan, and returns the function to run, or None for stock.
Observer = Callable[[nn.Module, Plan | None], Callable[..., Any] | None]
_observers: dict[int, Observer] = {}  # by thread


# An observed block's call is an event of this name in a profile, with the module's id after it.
BLOCK_EVENT = "#"


def run_as_stock(module: nn.Module, plan: Plan | None) -> None:
    """The observer that turns everything off."""


@contextmanager
def overrides(families: int) -> Iterator[None]:
    (was_live,) = map(_C.set_overrides, (families,))  # Ctrl-C cannot come between this and `try`
    try:
        yield
    finally:
        _C.set_overrides(was_live)


@contextmanager
def observed(observer: Observer) -> Iterator[None]:
    thread, outer = threading.get_ident(), observer_here()
    _observers[thread] = observer
    try:
        yield
    finally:
        if outer:
            _observers[thread] = outer
        else:
            del _observers[thread]


def observer_here() -> Observer | None:
    return _observers.get(threading.get_ident()) if _observers else None


def needs_stock_ops() -> bool:
    """Whether something is watching the ops, and expects torch's own."""
    if _C.ops_are_intercepted() or _has_any_global_hook():
        return True
    if torch._C._len_torch_function_stack():
        return not all(isinstance(m, DeviceContext) for m in _get_current_function_mode_stack())
    return torch._C._is_tracing() and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
