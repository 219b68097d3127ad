"""Plans for graphs that torch captured: those of `torch.compile` and of exported programs."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from ..fusion import Options
from ..fusion.aten import respell
from ..fusion.facts import facts
from ..fusion.vocabulary import Call, Kind, describe
from .context import overrides
from .plan import Plan, plan_graph


def _read(module: "weakref.ref[GraphModule]", path: str) -> Any:
    return functools.reduce(getattr, path.split("."), module())


def _fix_floats(graph: Graph) -> None:
    """With dynamic shapes, Dynamo passes even a norm's `eps` as an input. This fixes it."""
    for node in list(graph.nodes):
        value = node.meta.get("example_value")
        if (
            node.target != "item"
            or not isinstance(value, torch.SymFloat)
            or not value.node.has_hint()
        ):
            continue
        calls = {user: describe(user) for user in node.users}
        if all(_is_setting(user, call) for user, call in calls.items()):
            constant = float(value)  # which has Dynamo guard on it
            for user in calls:
                user.args, user.kwargs = map_arg(
                    (user.args, user.kwargs),
                    lambda n: constant if n is node else n,  # noqa: B023
                )
            graph.erase_node(node)


def _is_setting(user: Node, call: Call | None) -> bool:
    return user.target is F.dropout or (
        call is not None and call.kind in (Kind.NORM, Kind.ACTIVATION)
    )


def plan_graph_module(module: GraphModule, options: Options) -> Plan:
    """Its function takes the graph's placeholders, flat, and reads `module`'s tensors live."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    root = weakref.ref(module)
    names = dict(module.named_modules())
    for node in graph.nodes:
        stack = node.meta.get("nn_module_stack")
        path = list(stack.values())[-1][0] if stack else ""
        known = facts(node)
        known.module = weakref.ref(names.get(path, module))
        if node.op == "get_attr":
            known.read = functools.partial(_read, root, str(node.target))
        elif node.op == "call_module":
            known.callee = module.get_submodule(str(node.target))
            known.left = "it is called as it is"
        elif node.op == "placeholder":
            known.is_weight = isinstance(node.meta.get("example_value"), nn.Parameter)
    _fix_floats(graph)
    respell(graph)
    return plan_graph(graph, type(module).__name__, options)


def compile_graph(module: GraphModule, options: Options) -> Callable[..., Any]:
    function = plan_graph_module(module, options).function

    def run(*inputs: Any) -> Any:
        with overrides(options.override_families()):
            # The plan holds the module weakly.
            return function(vars(module), *inputs) if function else module.forward(*inputs)

    return run


def compile_call(call: Callable[..., Any], options: Options) -> Callable[..., Any]:
    """For `graph_mode`: `call` under `torch.compile`, for any shape."""

    def whole(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    # Dynamo keeps only a few graphs for each code object, so each model gets its own.
    whole.__code__ = whole.__code__.replace()
    compiled = torch.compile(
        whole, backend=lambda graph, _: compile_graph(graph, options), dynamic=True
    )
    # By default Dynamo does not notice a hook that is added after it has captured the graph.
    watchful: Callable[..., Any] = torch._dynamo.config.patch(skip_nnmodule_hook_guards=False)(
        compiled
    )
    return watchful
