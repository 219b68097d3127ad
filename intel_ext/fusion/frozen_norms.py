"""Finds eval BatchNorm where it is written out in tensor ops, as detection models write it.

An expression counts if it takes one computed value and four stored vectors, spread along axis 1,
and at a few points gives BatchNorm's values for some order of those vectors.
"""

import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from .vocabulary import frozen_norm, is_number, stands_alone, stored_tensor

_ARITHMETIC: dict[str, Callable[..., float]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv")},
    "div": operator.truediv,
    "sqrt": math.sqrt,
    "rsqrt": lambda value: 1 / math.sqrt(value),
}
_MOST_NODES = 24
# (input, mean, variance, weight, bias). One variance is as small as an eps.
_POINTS = [
    (0.83, 0.29, 1.71, 1.37, 0.61),
    (-2.3, 1.13, 3.1e-5, 0.47, 1.9),
    (5.9, 0.07, 0.53, 2.2, 0.3),
]


class _NoNorm(Exception):
    pass


@dataclass
class _Term:
    value: Callable[[dict[Node, float]], float]
    rank: int | None  # of a stored vector as it is spread; 0 if it is computed; None for a number


def _name(node: Node) -> str:
    name = str(getattr(node.target, "__name__", node.target))
    return name.partition(".")[0] if node.op in ("call_function", "call_method") else ""


def _spread_rank(node: Node) -> int | None:
    """The rank of the result, if the node lays a vector along axis 1."""
    if _name(node) not in ("reshape", "view", "getitem") or node.kwargs or len(node.args) < 2:
        return None
    spec = tuple(node.args[1]) if isinstance(node.args[1], tuple | list) else node.args[1:]
    one, whole = (None, slice(None)) if _name(node) == "getitem" else (1, -1)
    return len(spec) if spec == (one, whole, *[one] * max(1, len(spec) - 2)) else None


class _Expression:
    def __init__(self, end: Node) -> None:
        self.inner: list[Node] = []
        self.stored: list[Node] = []
        self.computed: list[Node] = []
        self.numbers: list[float] = []
        self.ranks: set[int] = set()
        self.value = self._term(end).value

    def _term(self, node: Any) -> _Term:
        if is_number(node):
            self.numbers.append(node)
            return _Term(lambda leaves: float(node), None)
        if not isinstance(node, Node) or len(self.inner) > _MOST_NODES:
            raise _NoNorm
        if node.op == "get_attr" or (node.op == "placeholder" and _is_vector(node)):
            self.stored += [node] * (node not in self.stored)
            return _Term(operator.itemgetter(node), 1)
        rank, function = _spread_rank(node), _ARITHMETIC.get(_name(node))
        if rank is None and (function is None or node.kwargs):
            self.computed += [node] * (node not in self.computed)
            return _Term(operator.itemgetter(node), 0)

        self.inner.append(node)
        terms = [self._term(arg) for arg in node.args[: 1 if rank else None]]
        ranks = {term.rank for term in terms} - {None}
        if rank is not None and ranks == {1}:
            self.ranks.add(rank)
            return _Term(terms[0].value, rank)
        if function is None or not ranks or (len(ranks) > 1 and 1 in ranks):
            raise _NoNorm
        return _Term(
            lambda leaves: function(*(t.value(leaves) for t in terms)), min(r or 0 for r in ranks)
        )

    def computes_norm(self, operands: tuple[Node, ...], eps: float) -> bool:
        for point in _POINTS:
            x, mean, variance, weight, bias = point
            expected = (x - mean) / math.sqrt(variance + eps) * weight + bias
            try:
                found = self.value(dict(zip(operands, point, strict=True)))
            except (ArithmeticError, ValueError, TypeError):
                return False
            if not math.isclose(found, expected, rel_tol=1e-10):
                return False
        return True


def _is_vector(node: Node) -> bool:
    tensor = stored_tensor(node)
    return tensor is not None and tensor.dim() == 1


def find_frozen_norms(graph: Graph) -> None:
    for end in list(graph.nodes):
        if end._erased or _name(end) != "add":
            continue
        try:
            e = _Expression(end)
        except _NoNorm:
            continue
        if (len(e.computed), len(e.stored), len(set(e.numbers)), len(e.ranks)) != (1, 4, 1, 1):
            continue
        eps = float(e.numbers[0])
        if eps < 0 or not all(map(_is_vector, e.stored)) or not stands_alone(set(e.inner), end):
            continue
        orders = ((e.computed[0], *order) for order in itertools.permutations(e.stored))
        if operands := next((order for order in orders if e.computes_norm(order, eps)), None):
            end.op, end.target, end.args = "call_function", frozen_norm, (*operands, eps, *e.ranks)
            while unused := [n for n in set(e.inner[1:]) if not n.users and not n._erased]:
                graph.erase_node(unused[0])
