"""Stands in for a module's call, without changing its class, its `forward` or its children.

This is the one file that uses `nn.Module._call_impl`, which is private to torch: `Module.__call__`
looks it up on the instance, and a `Runner` is put there.
"""

import dataclasses
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import _C
from ..fusion import Options
from ..fusion.vocabulary import AssumptionFailed
from ..ops.low_precision import LowPrecision
from ..ops.lowering import LowerLayers
from .context import Observer, needs_stock_ops, observer_here, run_as_stock
from .guesses import WrongGuess
from .plan import Plan, make_plan
from .whole_graph import compile_call

_MODULE_CALL = nn.Module._wrapped_call_impl.__code__

_MOST_PLANS = 8
# Tracing costs about as much as a few calls. A block whose attributes keep changing may be traced
# this often at once, earns another trace every 64 calls, and runs as stock in between.
_MOST_TRACES = 16
_TRACES_PER_CALL = 1 / 64
# After this many, a block is taken to branch one way or another with each input.
_MOST_WRONG_GUESSES = 6


# Modules that `restore` was called on, which an optimized parent must leave alone.
_restored: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()


class Runner:
    """Pickled models name this class and pass it (options, module): both must stay as they are."""

    def __init__(self, options: Options, module: nn.Module | None) -> None:
        self.options = options
        self._module: Callable[[], Any] = (lambda: None) if module is None else weakref.ref(module)
        self._plans: dict[Any, Plan] = {}
        self._lease = _C.PoolLease()
        _C.cover_torchvision()
        self._policy = options.policy()
        self._precision = LowPrecision(options.dtype)
        self._families = options.override_families()
        self._compiled: Callable[..., Any] | None = None
        self._traces: float = _MOST_TRACES
        self._wrong_guesses = 0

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
            if torch.compiler.is_exporting():
                return nn.Module._call_impl(module, *args, **kwargs)
            with LowerLayers(self._policy), self._precision.for_inputs(module, args, kwargs):
                return nn.Module._call_impl(module, *args, **kwargs)
        # A shallow copy, such as a DataParallel replica, has this runner in its `__dict__` too.
        frame = sys._getframe(1)
        if frame.f_code is _MODULE_CALL and (caller := frame.f_locals["self"]) is not module:
            return install(caller, self.options)(*args, **kwargs)

        observer = observer_here()
        stock = needs_stock_ops()
        families = 0 if stock or observer is run_as_stock else self._families
        # Python looks for Ctrl-C after a call, which would be before the `try`, but not after
        # unpacking.
        (was_live,) = map(_C.set_overrides, (families,))
        try:
            if self.options.dtype is not None:
                return self._precision.call(self._run, module, args, kwargs, stock, observer)
            return self._run(module, args, kwargs, stock, observer)
        finally:
            _C.set_overrides(was_live)

    def _run(
        self, module: nn.Module, args: Any, kwargs: Any, stock: bool, observer: Observer | None
    ) -> Any:
        tracing = torch._C._is_tracing()
        plan = None
        if not stock:
            if self.options.graph_mode and not tracing and observer is None:
                return self._run_whole_graph(module, args, kwargs)
            if (signature := _C.signature(args, kwargs)) is not None:
                plan = self.plan(module, signature, tracing)
        function = plan.run if plan else None
        if observer is not None:
            function = observer(module, plan)
        if plan is not None and function is not None:
            inputs: Any = args
            if plan.inputs is not None:
                given = (*args, *kwargs.values())
                inputs = [given[index] for index in plan.inputs]
            try:
                return function(module.__dict__, *inputs)
            except WrongGuess:
                # Nothing has had an effect yet, so the call can start again.
                self._wrong_guesses += 1
                self._plans = {key: kept for key, kept in self._plans.items() if kept is not plan}
                again = True
            except AssumptionFailed:
                again = False  # the stock code raises its own error
            if again:
                return self._run(module, args, kwargs, stock, observer)
        return nn.Module._call_impl(module, *args, **kwargs)

    def _run_whole_graph(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._compiled is None:
            self._compiled = compile_call(nn.Module._call_impl, self.options)
        return self._compiled(module, *args, **kwargs)

    def plan(self, module: nn.Module, signature: tuple[Any, ...], tracing: bool) -> Plan | None:
        # Activation checkpointing runs a block twice, and both runs must save the same tensors.
        repeated = _C.saved_tensors_are_hooked()
        key = (signature, module.training, tracing, repeated)
        plan = self._plans.get(key)
        if self._traces < _MOST_TRACES:
            self._traces += _TRACES_PER_CALL
        if plan is not None and _C.guards_hold(module, plan.guards, plan.seen):
            return plan
        # Replaced rather than changed, since other threads may be reading it.
        kept = [item for item in self._plans.items() if item[0] != key][1 - _MOST_PLANS :]
        if self._traces < 1 and not repeated:
            self._plans = dict(kept)
            return None
        self._traces = max(0, self._traces - 1)
        may_guess = self._wrong_guesses < _MOST_WRONG_GUESSES and not (tracing or repeated)
        plan = make_plan(module, signature, self.options, self._has_own_settings, may_guess)
        self._plans = dict([*kept, (key, plan)])
        return plan

    def _has_own_settings(self, child: nn.Module) -> bool:
        """A child that was added since, and has no runner, takes its parent's."""
        runner = vars(child).get("_call_impl")
        if not isinstance(runner, Runner):
            return runner is not None or id(child) in _restored
        return runner.options != dataclasses.replace(self.options, graph_mode=False)

    def likely_plan(self, module: nn.Module) -> Plan | None:
        """For the kind of call that it saw last, or else for one tensor per required argument."""
        for signature, _, tracing, _ in reversed(self._plans):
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
        not isinstance(module, torch.jit.ScriptModule)
        and type(module)._call_impl is nn.Module._call_impl
        and getattr(module.forward, "__name__", "") != "_forward_unimplemented"  # a ModuleList, say
        and (own is None or isinstance(own, Runner))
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
        _restored[id(module)] = module
