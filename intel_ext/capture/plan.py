"""What a block does for one kind of call: traced, rewritten and ready to run."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from torch import nn
from torch.fx import Graph

from .. import _C
from ..fusion import Group, Options, rewrite
from ..fusion.vocabulary import is_bookkeeping
from .codegen import to_function
from .guards import Compiled, compile_guards
from .tracer import trace


@dataclass
class Plan:
    guards: Compiled
    function: Callable[..., Any] | None = None  # None if the block runs as stock
    refusal: str | None = None  # why it was not traced
    inputs: tuple[int, ...] | None = None  # which arguments `function` takes, unless it is all
    groups: list[Group] = field(default_factory=list)
    called: list[nn.Module] = field(default_factory=list)  # children that were not inlined
    # The modules whose ops still run on stock, each with the reason if there is a particular one.
    left: list[tuple["weakref.ref[nn.Module]", str | None]] = field(default_factory=list)

    def with_wrapped_groups(self, wrap: Callable[[Group, Any], Any]) -> Callable[..., Any]:
        """A copy of `function` that calls `wrap(group, run)` in place of each group's `run`."""
        assert isinstance(self.function, FunctionType)
        groups = {id(group.call): group for group in self.groups}
        scope = dict(self.function.__globals__)
        for name, value in scope.items():
            if group := groups.get(id(getattr(value, "__self__", None))):
                scope[name] = wrap(group, value)
        return FunctionType(self.function.__code__, scope)


def plan_graph(graph: Graph, name: str, options: Options) -> Plan:
    """Uses `graph` up. The plan has no guards yet."""
    plan = Plan((), groups=rewrite(graph, options))
    if plan.groups:
        plan.function = to_function(graph, name)
    for node in graph.nodes:
        if "callee" in node.meta:
            plan.called.append(node.meta["callee"])
            plan.left.append((weakref.ref(node.meta["callee"]), node.meta["left"]))
        elif "module" in node.meta and node.op != "get_attr" and not is_bookkeeping(node):
            plan.left.append((node.meta["module"], node.meta.get("left")))
        # A graph is a cycle, and would hold the model's tensors until it is collected.
        node.meta.clear()
        node.target = ""
    return plan


def make_plan(
    module: nn.Module,
    signature: tuple[Any, ...],
    options: Options,
    has_own_settings: Callable[[nn.Module], bool],
) -> Plan:
    traced = trace(module, signature, has_own_settings)
    guards = compile_guards(traced.guards, module)
    if traced.graph is None:
        return Plan(guards, refusal=traced.refusal)

    plan = plan_graph(traced.graph, type(module).__name__, options)
    plan.guards = guards
    kinds = [kind[1] if isinstance(kind, tuple) else kind for kind in signature]
    inputs = tuple(i for i, kind in enumerate(kinds) if kind is _C.TENSOR or kind is _C.NUMBER)
    if len(inputs) < len(kinds) or any(isinstance(kind, tuple) for kind in signature):
        plan.inputs = inputs
    return plan
