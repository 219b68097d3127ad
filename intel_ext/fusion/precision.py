"""Lets a result stay in bf16 or fp16 where nothing but our own ops can notice.

Without autocast, every other result has the dtype that stock gives it.
"""

from dataclasses import replace
from itertools import accumulate

import torch
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import Graph, Node

from .facts import facts
from .group import OPERANDS
from .vocabulary import Kind, describe

# Ops that lose no more than one rounding in low precision, and cannot overflow.
_HARMLESS = {"max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "mean", "cat", "concat", "dropout"}
_HARMLESS |= {"relu", "relu6", "leaky_relu", "gelu", "silu", "sigmoid", "hardsigmoid", "hardswish"}


def _tolerates(user: Node, value: Node, narrow: set[Node]) -> bool:
    if group := facts(user).group:
        # A norm's result has the dtype of its operands, which a slope must have too.
        if group.is_norm and (user not in narrow or group.tail.activation == "prelu"):
            return False
        places = {name for name, arg in zip(OPERANDS, user.args, strict=True) if arg is value}
        return places <= {"input", "before", "after"}
    call = describe(user)
    if call is None:
        return False
    if call.kind in (Kind.RANK, Kind.SHAPE):
        return True
    if call.name == "mul":  # by a gate, as in squeeze-and-excite
        harmless = any(map(_is_gate, user.all_input_nodes))
    elif call.kind in (Kind.VIEW, Kind.PERMUTE):
        harmless = not any(isinstance(arg, torch.dtype) for arg in user.args)  # `view(dtype)`
    else:
        harmless = call.name in _HARMLESS
    return harmless and user in narrow


def _is_gate(node: Node) -> bool:
    if group := facts(node).group:
        return group.names[-1] in ("sigmoid", "hardsigmoid")
    call = describe(node)
    return call is not None and call.name in ("sigmoid", "hardsigmoid")


def _regions(graph: Graph) -> dict[Node, int]:
    """Numbers the stretches between the edges of autocast regions, which Dynamo's graphs have."""
    edges = _enter_autocast, _exit_autocast
    numbers = accumulate(int(node.target in edges) for node in graph.nodes)
    return dict(zip(graph.nodes, numbers, strict=True))


def keep_narrow(graph: Graph) -> None:
    region = _regions(graph)
    narrow: set[Node] = set()
    for node in reversed(graph.nodes):
        if all(region[u] == region[node] and _tolerates(u, node, narrow) for u in node.users):
            narrow.add(node)

    narrowed: set[Node] = set()  # by us, and not by the model
    for node in graph.nodes:
        group = facts(node).group
        if group:
            is_fed = node.args[0] in narrowed
            group.policy = replace(group.policy, narrow=node in narrow, narrow_input=is_fed)
        is_layer = group and not group.is_norm
        if node in narrow and (is_layer or not narrowed.isdisjoint(node.all_input_nodes)):
            narrowed.add(node)
