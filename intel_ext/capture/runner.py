"""Stands in for a module's call, without changing its class, its `forward` or its children.

This is the one file that uses `nn.Module._call_impl`, which is private to torch: `Module.__call__`
looks it up on the instance, and a `Runner` is put there.
"""

import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _has_any_global_hook
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from .. import _C
from ..fusion import Options
from ..fusion.vocabulary import AssumptionFailed
from .plan import Plan, make_plan

_MODULE_CALL = nn.Module._wrapped_call_impl.__code__

_MOST_PLANS = 8
# Tracing costs about as much as a few calls. A block whose attributes keep changing may be traced
# this often at once, earns another trace every 64 calls, and runs as stock in between.
_MOST_TRACES = 16
_TRACES_PER_CALL = 1 / 64

# Is told of each runner's call and plan, and returns the function to run, or None for stock.
Observer = Callable[[nn.Module, Plan | None], Callable[..., Any] | None]
_observers: dict[int, Observer] = {}  # by thread


@contextmanager
def observed(observer: Observer) -> Iterator[None]:
    _observers[threading.get_ident()] = observer
    try:
        yield
    finally:
        del _observers[threading.get_ident()]


def _needs_stock_ops() -> bool:
    """Whether something is recording or watching the ops, and expects torch's own."""
    if _C.ops_are_intercepted() or _has_any_global_hook():
        return True
    if torch._C._len_torch_function_stack():
        return not all(isinstance(m, DeviceContext) for m in _get_current_function_mode_stack())
    return False


def _exporting_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


class Runner:
    """Pickled models name this class and pass it (options, module): both must stay as they are."""

    def __init__(self, options: Options, module: nn.Module | None) -> None:
        self.options = options
        self._module: Callable[[], Any] = (lambda: None) if module is None else weakref.ref(module)
        self._plans: dict[Any, Plan] = {}
        self._traces: float = _MOST_TRACES

    def __reduce__(self) -> tuple[Any, ...]:
        module = self._module()
        # A class with its own `__reduce__` may need its state before it exists, as GraphModule
        # does. Its runner learns the module on the first call instead.
        cls: Any = type(module)
        plain = cls.__reduce__ is object.__reduce__ and cls.__reduce_ex__ is object.__reduce_ex__
        return Runner, (self.options, module if plain else None)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Runner":
        return Runner(self.options, memo.get(id(self._module())))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if torch.compiler.is_compiling():
            return nn.Module._call_impl(module, *args, **kwargs)
        # A shallow copy, such as a DataParallel replica, has this runner in its `__dict__` too.
        frame = sys._getframe(1)
        if frame.f_code is _MODULE_CALL and (caller := frame.f_locals["self"]) is not module:
            return install(caller, self.options)(*args, **kwargs)

        signature = _C.signature(args, kwargs)
        tracing = torch._C._is_tracing()
        plan = None
        if signature is not None and not _needs_stock_ops() and not (tracing and _exporting_onnx()):
            plan = self.plan(module, signature, tracing)
        function = plan.function if plan else None
        if _observers and (observer := _observers.get(threading.get_ident())):
            function = observer(module, plan)
        if plan is not None and function is not None:
            inputs: Any = args
            if plan.inputs is not None:
                given = (*args, *kwargs.values())
                inputs = [given[index] for index in plan.inputs]
            try:
                return function(module.__dict__, *inputs)
            except AssumptionFailed:
                pass  # the stock code raises its own error
        return nn.Module._call_impl(module, *args, **kwargs)

    def plan(self, module: nn.Module, signature: tuple[Any, ...], tracing: bool) -> Plan | None:
        key = (signature, module.training, tracing)
        plan = self._plans.get(key)
        if self._traces < _MOST_TRACES:
            self._traces += _TRACES_PER_CALL
        if plan is not None and _C.guards_hold(module, plan.guards):
            return plan
        # Replaced rather than changed, since other threads may be reading it.
        kept = [item for item in self._plans.items() if item[0] != key][1 - _MOST_PLANS :]
        if self._traces < 1:
            self._plans = dict(kept)
            return None
        self._traces -= 1
        plan = make_plan(module, signature, self.options)
        self._plans = dict([*kept, (key, plan)])
        return plan

    def likely_plan(self, module: nn.Module) -> Plan | None:
        """For the kind of call that it saw last, or else for one tensor per required argument."""
        for signature, _, tracing in reversed(self._plans):
            if not tracing:
                return self.plan(module, signature, False)
        try:
            parameters = list(inspect.signature(module.forward).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        required = [p for p in parameters if p.kind in positional and p.default is p.empty]
        return self.plan(module, (_C.TENSOR,) * max(1, len(required)), False)


def can_install(module: nn.Module) -> bool:
    own = vars(module).get("_call_impl")
    return (
        type(module)._call_impl is nn.Module._call_impl
        and (own is None or isinstance(own, Runner))
        and not isinstance(module, torch.jit.ScriptModule)
    )


def install(module: nn.Module, options: Options) -> Runner:
    runner = vars(module)["_call_impl"] = Runner(options, module)
    return runner


def runner_of(module: nn.Module) -> Runner | None:
    runner = vars(module).get("_call_impl")
    if not isinstance(runner, Runner):
        return None
    return runner if runner._module() is module else install(module, runner.options)


def uninstall(module: nn.Module) -> None:
    if runner_of(module):
        del vars(module)["_call_impl"]
