"""Finds the formulas that models write out in several ops, and puts one call in place of each.

A formula is a function, whose trace is the pattern. These are the ones that an epilogue can take;
csrc/program/rewrites.cpp has the others.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from .facts import copy_facts
from .vocabulary import stands_alone


def _gelu_tanh(x: Any) -> Any:
    cubic = x + 0.044715 * torch.pow(x, 3.0)
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * cubic))


# Each formula, with the function and the keywords that replace it.
_FORMULAS: list[tuple[Callable[..., Any], Callable[..., Any], dict[str, Any]]] = [
    (_gelu_tanh, F.gelu, {"approximate": "tanh"}),
]


@functools.cache
def _pattern(formula: Callable[..., Any]) -> tuple[Node, list[Node]]:
    """Its result and its operands."""
    graph = Graph()
    operands = [graph.placeholder(name) for name in inspect.signature(formula).parameters]
    tracer = GraphAppendingTracer(graph)
    return formula(*(Proxy(node, tracer) for node in operands)).node, operands


def _matches(pattern: Any, value: Any, bound: dict[Node, Any]) -> bool:
    if isinstance(pattern, Node):
        if pattern in bound or pattern.op == "placeholder":
            return bool(bound.setdefault(pattern, value) == value)
        if not isinstance(value, Node) or (value.op, value.target) != (pattern.op, pattern.target):
            return False
        bound[pattern] = value
        return _matches((pattern.args, pattern.kwargs), (value.args, value.kwargs), bound)
    if isinstance(pattern, dict) and isinstance(value, dict):
        return pattern.keys() == value.keys() and all(
            _matches(pattern[key], value[key], bound) for key in pattern
        )
    if isinstance(pattern, tuple | list) and isinstance(value, tuple | list):
        return len(pattern) == len(value) and all(
            _matches(*pair, bound) for pair in zip(pattern, value, strict=True)
        )
    return type(pattern) is type(value) and bool(pattern == value)


def fuse_formulas(graph: Graph) -> None:
    for node in list(graph.nodes):
        for formula, function, keywords in _FORMULAS:
            result, operands = _pattern(formula)
            bound: dict[Node, Any] = {}
            if node._erased or not _matches(result, node, bound):
                continue
            steps = {value for key, value in bound.items() if key not in operands}
            arguments = tuple(bound[operand] for operand in operands)
            if any(step in arguments for step in steps) or not stands_alone(steps, node):
                continue
            with graph.inserting_after(node):
                fused = graph.call_function(function, arguments, keywords)
            copy_facts(node, fused)
            node.replace_all_uses_with(fused)
            for step in sorted(steps, reverse=True):
                graph.erase_node(step)
