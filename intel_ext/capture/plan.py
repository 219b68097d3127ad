"""What a block does for one kind of call: traced, rewritten and ready to run."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any

from torch import nn
from torch.fx import Graph, Node

from .. import _C
from ..fusion import ADDED_FUNCTIONS, Group, Options, rewrite
from ..fusion.vocabulary import describe, is_bookkeeping
from .codegen import to_function, to_reader
from .guards import Compiled, compile_guards
from .guesses import has_no_effect
from .tracer import is_input, trace

# Finding a recording costs about as much as one fused call.
_FEWEST_TO_REPLAY = 2


@dataclass
class Plan:
    guards: Compiled
    seen: _C.Seen = field(default_factory=_C.Seen)
    function: Callable[..., Any] | None = None  # None if the block runs as stock
    run: Callable[..., Any] | None = None  # `function`, or its recorded kernel calls where it can
    replays: _C.Replays | None = None
    refusal: str | None = None  # why it was not traced
    inputs: tuple[int, ...] | None = None  # which arguments `function` takes, unless it is all
    groups: list[Group] = field(default_factory=list)
    called: list[nn.Module] = field(default_factory=list)  # children that were not inlined
    # The modules whose ops still run on stock, each with the reason if there is a particular one.
    left: list[tuple["weakref.ref[nn.Module]", str | None]] = field(default_factory=list)

    def with_wrapped_groups(self, wrap: Callable[[Group, Any], Any]) -> Callable[..., Any]:
        """A copy of `function` that calls `wrap(group, run)` in place of each group's `run`."""
        assert isinstance(self.function, FunctionType)
        calls = {id(group.call.at_once): (group, group.call) for group in self.groups if group.call}
        scope = dict(self.function.__globals__)
        for name, value in scope.items():
            if found := calls.get(id(value)):
                scope[name] = wrap(found[0], found[1].run)
        return FunctionType(self.function.__code__, scope)


def _can_replay(node: Node) -> bool:
    """Whether all that it does with elements is done by ops, which the recorder sees."""
    known = node.op == "output" or "group" in node.meta or node.target in ADDED_FUNCTIONS
    return known or describe(node) is not None or has_no_effect(node)


def plan_graph(graph: Graph, name: str, options: Options) -> Plan:
    """Uses `graph` up. The plan has no guards yet."""
    plan = Plan((), groups=rewrite(graph, options))
    if plan.groups:
        plan.function = plan.run = to_function(graph, name)
    if len(plan.groups) >= _FEWEST_TO_REPLAY and all(map(_can_replay, graph.nodes)):
        plan.replays = _C.Replays()
        plan.run = partial(plan.replays.call, plan.function, to_reader(graph, name))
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
    may_guess: bool,
) -> Plan:
    traced = trace(module, signature, has_own_settings, may_guess)
    guards = compile_guards(traced.guards, module)
    if traced.graph is None:
        return Plan(guards, refusal=traced.refusal)

    plan = plan_graph(traced.graph, type(module).__name__, options)
    plan.guards = guards
    kinds = [kind[1] if isinstance(kind, tuple) else kind for kind in signature]
    inputs = tuple(i for i, kind in enumerate(kinds) if is_input(kind))
    if len(inputs) < len(kinds) or any(isinstance(kind, tuple) for kind in signature):
        plan.inputs = inputs
    return plan
