"""`intel-ext run --auto-ipex`: optimizes each model of a script when it is first called."""

import functools
import threading
import weakref
from typing import Any

import torch
from torch import nn

from ..capture.runner import runner_of
from ..capture.tracer.calls import PASSES_CALLS_ON
from ..optimize import optimize


def optimize_on_first_call(dtype: torch.dtype) -> None:
    """Wraps `nn.Module.__call__` for the rest of the process."""
    stock_call = nn.Module.__call__
    seen: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
    lock = threading.Lock()
    thread = threading.local()

    def adopt(model: nn.Module) -> None:
        modules = list(model.modules())
        scripted = any(isinstance(module, torch.jit.ScriptModule) for module in modules)
        has_own_settings = any(runner_of(m) and id(m) not in seen for m in modules)
        if not scripted and not has_own_settings and next(model.parameters(), None) is not None:
            optimize(model, dtype, inplace=True)
            seen.update((id(module), module) for module in modules)

    @functools.wraps(stock_call)
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or getattr(thread, "is_in_model", False):
            return stock_call(self, *args, **kwargs)
        thread.is_in_model = True
        try:
            if id(self) not in seen and runner_of(self) is None:
                with lock:
                    if id(self) not in seen:
                        adopt(self)
            return stock_call(self, *args, **kwargs)
        finally:
            thread.is_in_model = False

    setattr(call, PASSES_CALLS_ON, True)
    nn.Module.__call__ = call  # type: ignore[method-assign]
