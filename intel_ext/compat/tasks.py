"""IPEX's `Task`: calls a module on a thread of its own, which stays on a pool of cores."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from .pinning import CPUPool, check_pool, move_team


class _Pending:
    def __init__(self, future: "Future[Any]") -> None:
        self._future = future

    def get(self) -> Any:
        """Waits for the call. Returns its result, or raises its error."""
        return self._future.result()


class Task:
    """`task(x)` starts `module(x)`, and returns an object whose `get()` waits for the result.

    Calls run one after another, in the caller's gradient, inference and autocast modes.
    """

    def __init__(self, module: Callable[..., Any], cpu_pool: CPUPool) -> None:
        if not callable(module):
            raise TypeError(f"Task: module must be callable, but got {type(module).__name__}")
        check_pool("Task", cpu_pool)
        self.module = module
        self.cpu_pool = cpu_pool
        self._worker = ThreadPoolExecutor(1, "intel_ext_task")
        threads = torch.get_num_threads()
        self._worker.submit(move_team, cpu_pool.core_ids, len(cpu_pool.core_ids)).result()
        torch.set_num_threads(threads)  # new threads take the count that was set last

    def __reduce__(self) -> tuple[Any, ...]:
        return Task, (self.module, self.cpu_pool)

    def __call__(self, /, *args: Any, **kwargs: Any) -> _Pending:
        if torch._C._is_tracing():
            # A trace sees one thread, and would take another's result for a constant.
            raise RuntimeError("a Task cannot be traced: trace the module, then wrap it")
        inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        autocast = torch.autocast(
            "cpu", torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
        )

        def call() -> Any:
            with torch.inference_mode(inference), torch.set_grad_enabled(grad), autocast:
                return self.module(*args, **kwargs)

        return _Pending(self._worker.submit(call))

    def run_sync(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the module on the pool's cores, and waits."""
        return self(*args, **kwargs).get()
