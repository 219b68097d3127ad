"""Stands in for a module's call, without changing its class, its `forward` or its children.

`Module.__call__` looks up `_call_impl`, which is private to torch, on the instance. A `Runner` is
put there.
"""

import dataclasses
import inspect
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import _C
from ..fusion import Options
from ..fusion.vocabulary import CheckFailed
from ..ops.low_precision import LowPrecision
from ..ops.lowering import LowerLayers
from .context import BLOCK_EVENT, Observer, needs_stock_ops, observer_here, run_as_stock
from .libraries import loaded_interfaces
from .plan import Plan, make_plan
from .recomputation import as_in_forward_pass
from .tracer import Call
from .tracer.calls import is_our_hook
from .variants import Key, Variants
from .whole_graph import compile_call

_MODULE_CALL = nn.Module._wrapped_call_impl.__code__
_STOCK_CALL_IMPL = nn.Module._call_impl

# Modules that `restore` was called on, which an optimized parent must leave alone.
_restored: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()


class Runner:
    """Pickled models name this class and pass it (options, module): both must stay as they are."""

    def __init__(self, options: Options, module: nn.Module | None) -> None:
        self.options = options
        self._module: Callable[[], Any] = (lambda: None) if module is None else weakref.ref(module)
        self.variants = Variants()
        self._lease = _C.PoolLease()
        _C.cover_torchvision()
        self._policy = options.policy()
        self._precision = LowPrecision(options.dtype)
        self._families = options.override_families()
        self._opened = loaded_interfaces().opened
        self._compiled: Callable[..., Any] | None = None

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
            run = self._run_as_event if observer else self._run
            if self.options.dtype is not None:
                return self._precision.call(run, module, args, kwargs, stock, observer)
            return run(module, args, kwargs, stock, observer)
        finally:
            _C.set_overrides(was_live)

    def _run_as_event(self, module: nn.Module, *call: Any) -> Any:
        with torch._C._profiler._RecordFunctionFast(f"{BLOCK_EVENT}{id(module)}"):
            return self._run(module, *call)

    def _run(
        self, module: nn.Module, args: Any, kwargs: Any, stock: bool, observer: Observer | None
    ) -> Any:
        if (own_call := type(module)._call_impl) is not _STOCK_CALL_IMPL:  # it was patched since
            return own_call(module, *args, **kwargs)
        tracing = torch._C._is_tracing()
        if self.options.graph_mode and not (stock or tracing or observer):
            return self._run_whole_graph(module, args, kwargs)
        if module._forward_pre_hooks:
            for hook in filter(is_our_hook, tuple(module._forward_pre_hooks.values())):
                hook(module, args, kwargs)
        signature, values = _C.take_apart(args, kwargs, () if tracing else self._opened)
        key: Any = signature, module.training, tracing
        failed: tuple[Plan, ...] = ()
        wasted_work = False
        while True:
            if _C.saved_tensors_are_hooked():
                choose = partial(self._choose, module, key, values, failed, stock)
                plan = as_in_forward_pass(self, choose)
            else:
                plan = self._choose(module, key, values, failed, stock)
            function = observer(module, plan) if observer else plan.function if plan else None
            if plan is None or function is None:
                result = nn.Module._call_impl(module, *args, **kwargs)
                break
            inputs = values if plan.inputs is None else [values[index] for index in plan.inputs]
            try:
                result = function(module.__dict__, *inputs)
                break
            except CheckFailed as failure:  # nothing has had an effect, so the call starts again
                failed += (plan,)
                wasted_work |= plan.wasted_work(failure)
            except Exception as error:
                plan.add_traced_frames(error)
                raise
        if plan is not None and (failed or not plan.is_kept):
            # Not before: a plan that was made from bad input may have declined for that.
            self.variants.keep(key, plan, values if failed else None, wasted_work)
        return result

    def _choose(
        self, module: nn.Module, key: Key, values: Any, failed: tuple[Plan, ...], stock: bool
    ) -> Plan | None:
        # A new plan may fail a check on its own example, since our sums round otherwise.
        if stock or key[0] is None or (failed and not failed[-1].is_kept):
            return None
        plan = self.variants.find(module, key, values, failed)
        return plan or self.variants.trace(module, key, values, self._make_plan)

    def _make_plan(self, module: nn.Module, call: Call) -> Plan:
        return make_plan(module, call, self.options, self._has_own_settings)

    def _run_whole_graph(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._compiled is None:
            self._compiled = compile_call(nn.Module._call_impl, self.options)
        return self._compiled(module, *args, **kwargs)

    def _has_own_settings(self, child: nn.Module) -> bool:
        """A child that was added since, and has no runner, takes its parent's."""
        runner = vars(child).get("_call_impl")
        if not isinstance(runner, Runner):
            return runner is not None or id(child) in _restored
        return runner.options != dataclasses.replace(
            self.options, graph_mode=False, skip_padding=runner.options.skip_padding
        )

    def likely_plan(self, module: nn.Module) -> Plan:
        """For the kind of call that it saw last, or else for one tensor per required argument."""
        signature = self.variants.last_signature() or (_C.TENSOR,) * _required_arguments(module)
        seen, assumed = ((signature, module.training, tracing) for tracing in (False, None))
        plan = self.variants.find(module, seen, None) or self.variants.find(module, assumed, None)
        if plan is None:
            plan = self._make_plan(module, Call(signature, None))
            self.variants.keep(assumed if plan.is_assumed else seen, plan)
        return plan


def _required_arguments(module: nn.Module) -> int:
    try:
        parameters = list(inspect.signature(module.forward).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return max(1, sum(p.kind in positional and p.default is p.empty for p in parameters))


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
