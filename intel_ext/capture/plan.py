"""What a block does for one kind of call: traced, rewritten and ready to run."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Graph, Node

from .. import _C
from ..fusion import Group, Options, rewrite
from ..fusion.facts import Frames, facts
from ..fusion.vocabulary import CheckFailed, check, is_bookkeeping
from ..program import Run, cut_into_runs
from .codegen import to_function
from .guards import Compiled, compile_guards, is_about_tree
from .libraries import loaded_interfaces
from .tracebacks import Line, add_traced_frames, users_line
from .tracer import Call, trace
from .tracer.arguments import inputs_among


class Site(NamedTuple):
    """What a node was traced from."""

    module: "weakref.ref[nn.Module] | None"
    line: Line | None
    group: Group | None


@dataclass(eq=False)
class Plan:
    guards: Compiled
    tree: Compiled = ()  # those of the guards that say which modules there are
    kinds: bytes | None = None  # of the inputs, if it relies on them
    grad_mode: bool | None = None  # likewise
    has_checks: bool = False
    first_work: int = 0  # the line of `function` that runs its first group
    is_assumed: bool = False  # made without inputs, and fit only to be looked at
    is_kept: bool = False
    frames: dict[int, Frames] = field(default_factory=dict)  # by the line of `function`
    seen: _C.Seen = field(default_factory=_C.Seen)
    function: Callable[..., Any] | None = None  # None if the block runs as stock
    programs: list[Callable[..., Any]] = field(default_factory=list)  # which `function` tries
    refusal: str | None = None  # why it was not traced
    refused_at: Line | None = None
    sites: dict[int, Site] = field(default_factory=dict)  # by the label of each node
    splits: list[tuple[str, Site]] = field(default_factory=list)  # the calls between programs
    inputs: tuple[int, ...] | None = None  # which arguments `function` takes, unless it is all
    groups: list[Group] = field(default_factory=list)
    called: list[nn.Module] = field(default_factory=list)  # children that were not inlined
    # The modules whose ops still run on stock, each with the reason if there is a particular one.
    left: list[tuple["weakref.ref[nn.Module]", str | None]] = field(default_factory=list)

    def add_traced_frames(self, error: Exception) -> None:
        if self.function is not None:
            add_traced_frames(error, self.function.__code__, self.frames)

    def wasted_work(self, failure: CheckFailed) -> bool:
        """`failure` has been caught by the caller of `function`."""
        inner = failure.__traceback__ and failure.__traceback__.tb_next
        return inner is not None and inner.tb_lineno > self.first_work

    def with_wrapped_groups(self, wrap: Callable[[Group, Any], Any]) -> Callable[..., Any]:
        """A copy of `function` that calls `wrap(group, run)` in place of each group's `run`.

        Its programs decline, since they would hide the groups.
        """
        assert isinstance(self.function, FunctionType)
        calls = {id(group.call.at_once): (group, group.call) for group in self.groups if group.call}
        scope = dict(self.function.__globals__)
        for name, value in scope.items():
            if found := calls.get(id(value)):
                scope[name] = wrap(found[0], found[1].run)
            elif any(value is program for program in self.programs):
                scope[name] = lambda *inputs: None
        return FunctionType(self.function.__code__, scope)


@contextmanager
def _unseen_by_jit_trace() -> Iterator[None]:
    """It would record each look at a weight's shape, and so differ from the next trace."""
    state = torch._C._get_tracing_state()
    try:
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def _site(node: Node) -> Site:
    known = facts(node)
    module = known.group.modules[0] if known.group else known.module
    return Site(module, users_line(known.frames), known.group)


def _splits(node: Node) -> bool:
    return (
        node.op in ("call_function", "call_method")
        and not facts(node).group
        and not is_bookkeeping(node)
    )


@_unseen_by_jit_trace()
def plan_graph(graph: Graph, name: str, options: Options) -> Plan:
    """Uses `graph` up. The plan has no guards yet."""
    plan = Plan((), groups=rewrite(graph, options))
    if plan.groups:
        steps = cut_into_runs(graph, options.skip_padding)
        plan.function, plan.frames, plan.first_work = to_function(steps, name)
        plan.programs = [step.program for step in steps if isinstance(step, Run)]
        plan.sites = {facts(node).label: _site(node) for node in graph.nodes}
        last_run = max((i for i, step in enumerate(steps) if isinstance(step, Run)), default=0)
        plan.splits = [
            (getattr(step.target, "__name__", str(step.target)), _site(step))
            for step in steps[:last_run]
            if isinstance(step, Node) and _splits(step)
        ]
        plan.has_checks = any(node.target is check for node in graph.nodes)
    for node in graph.nodes:
        known = facts(node)
        if known.callee is not None:
            plan.called.append(known.callee)
            plan.left.append((weakref.ref(known.callee), known.left))
        elif known.module and node.op != "get_attr" and not is_bookkeeping(node):
            plan.left.append((known.module, known.left))
        # A graph is a cycle, and would hold the model's tensors until it is collected.
        node.meta.clear()
        node.target = ""
    return plan


@_unseen_by_jit_trace()
def make_plan(
    module: nn.Module, call: Call, options: Options, has_own_settings: Callable[[nn.Module], bool]
) -> Plan:
    # TorchScript is to record a library's own code.
    if not call.is_jit_trace:
        call = replace(call, interfaces=loaded_interfaces())
    traced = trace(module, call, options, has_own_settings)
    plan = (
        Plan((), refusal=traced.refusal, refused_at=traced.refused_at)
        if traced.graph is None
        else plan_graph(traced.graph, type(module).__name__, options)
    )
    plan.is_assumed, plan.grad_mode = traced.is_assumed, traced.grad_mode
    plan.guards = compile_guards(traced.guards, module)
    plan.tree = compile_guards(filter(is_about_tree, traced.guards), module)
    if traced.reads_kinds and call.values is not None:
        plan.kinds = _C.kinds_of(call.values)
    count = len(call.values or ())
    if len(inputs := inputs_among(call.signature, count)) < count:
        plan.inputs = inputs
    return plan
