"""Runs the module of an exported program on a fused copy of its graph."""

import functools
import inspect
import weakref
from types import CodeType, MethodType
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule
from torch.fx._pytree import tree_flatten_spec
from torch.utils import _pytree as pytree

from .. import _C
from ..fusion import Options
from .context import needs_stock_ops, observer_here, overrides
from .plan import Plan
from .whole_graph import plan_graph_module


class ProgramForward:
    """Takes the place of `forward` on the instance, so that the module's input checks still run."""

    def __init__(self, module: GraphModule, options: Options) -> None:
        self.options = options
        self._module = weakref.ref(module)
        self._code: str | None = None
        self._plan = Plan(())
        self._lease = _C.PoolLease()

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """A GraphModule copies its attributes only to drop them. The hook below makes a new one."""

    # `torch.export` reads these two of whatever `forward` is.
    @property
    def __code__(self) -> CodeType:
        code: CodeType = type(self._module()).forward.__code__  # type: ignore[union-attr]
        return code

    @property
    def __signature__(self) -> inspect.Signature:
        module: Any = self._module()
        return inspect.signature(MethodType(type(module).forward, module))

    def plan(self, module: Any) -> Plan:
        if module._code is not self._code:  # the graph was edited and recompiled
            self._plan, self._code = plan_graph_module(module, self.options), module._code
        return self._plan

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        function = None
        if not (torch.compiler.is_compiling() or needs_stock_ops()):
            plan = self.plan(module)
            function = observer(module, plan) if (observer := observer_here()) else plan.function
        # Arguments that are passed otherwise than at export are stock's to accept or refuse.
        if function is None or len(args) != module._in_spec.child(0).num_children:
            return type(module).forward(module, *args, **kwargs)
        inputs = tree_flatten_spec((args, kwargs), module._in_spec)
        with overrides(self.options.override_families()):
            return pytree.tree_unflatten(function(vars(module), *inputs), module._out_spec)


def is_program(module: nn.Module) -> bool:
    return isinstance(module, GraphModule) and getattr(module, "_in_spec", None) is not None


def program_of(module: nn.Module) -> ProgramForward | None:
    forward = vars(module).get("forward")
    return forward if isinstance(forward, ProgramForward) else None


def _is_our_hook(hook: object) -> bool:
    return getattr(hook, "func", None) is install


def install(module: Any, options: Options) -> None:
    vars(module)["forward"] = ProgramForward(module, options)
    # A GraphModule's copy has none of its attributes.
    if not any(map(_is_our_hook, module._deepcopy_hooks)):
        module._register_deepcopy_hook(functools.partial(install, options=options))


def uninstall(module: Any) -> None:
    if program_of(module):
        del vars(module)["forward"]
        hooks = module._deepcopy_hooks
        hooks[:] = [hook for hook in hooks if not _is_our_hook(hook)]
