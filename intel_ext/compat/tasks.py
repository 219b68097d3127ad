"""IPEX's `Task`: calls a module on a thread of its own, which stays on a pool of cores."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any

import torch
from torch import overrides

from .pinning import CPUPool, check_pool, move_team


class _Pending:
    def __init__(self, future: "Future[Any]") -> None:
        self._future = future

    def get(self) -> Any:
        """Waits for the call. Returns its result, or raises its error."""
        return self._future.result()


def wait_for_all(calls: Sequence[_Pending]) -> list[Any]:
    """Their results. Even if one raises, none is still running afterwards."""
    wait([call._future for call in calls])
    return [call.get() for call in calls]


def _in_the_callers_modes(call: Callable[[], Any]) -> Callable[[], Any]:
    """Torch keeps its modes by thread."""
    # These see one thread, and would take another's result for a constant.
    if torch._C._is_tracing() or torch._C._len_torch_dispatch_stack():
        raise RuntimeError(
            "a Task cannot be traced, or run under a dispatch mode: use the module itself"
        )
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError("a Task cannot run under torch.func: use the module itself")
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    autocasts = [
        torch.autocast(device, torch.get_autocast_dtype(device))
        for device in ("cpu", "cuda", "xpu")
        if torch.is_autocast_enabled(device)
    ]
    function_modes = overrides._get_current_function_mode_stack()  # the default device is one

    def wrapped() -> Any:
        with torch.inference_mode(inference), torch.set_grad_enabled(grad), ExitStack() as stack:
            for autocast in autocasts:
                stack.enter_context(autocast)
            for mode in function_modes:
                overrides._push_mode(mode)
                stack.callback(overrides._pop_mode)
            return call()

    return wrapped


class Task:
    """`task(x)` starts `module(x)`, and returns an object whose `get()` waits for the result.

    Calls run one after another, in the caller's gradient, inference, autocast and device modes.
    """

    def __init__(self, module: Callable[..., Any], cpu_pool: CPUPool) -> None:
        if not callable(module):
            raise TypeError(f"Task: module must be callable, but got {type(module).__name__}")
        check_pool("Task", cpu_pool)
        self.module = module
        self.cpu_pool = cpu_pool
        self._start()

    def _start(self) -> None:
        self._worker, self._process = ThreadPoolExecutor(1, "intel_ext_task"), os.getpid()
        threads, cores = torch.get_num_threads(), self.cpu_pool.core_ids
        self._worker.submit(move_team, cores, len(cores)).result()
        torch.set_num_threads(threads)  # new threads take the count that was set last

    def __reduce__(self) -> tuple[Any, ...]:
        return Task, (self.module, self.cpu_pool)

    def __call__(self, /, *args: Any, **kwargs: Any) -> _Pending:
        call = _in_the_callers_modes(lambda: self.module(*args, **kwargs))
        if self._process != os.getpid():  # a fork leaves the thread behind
            self._start()
        return _Pending(self._worker.submit(call))

    def run_sync(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the module on the pool's cores, and waits."""
        return self(*args, **kwargs).get()
