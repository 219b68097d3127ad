"""Keeps a result in bytes where only static int8 layers read it, directly or through max pooling.

Its maker rounds it to the input grid of the first of them, and all read it by that grid.
"""

from typing import Any

from torch.fx import Graph, Node

from ..ops.quantized_call import Tensors
from .group import OPERANDS
from .vocabulary import Kind, describe

_GRID_OF = {"input": "input_grid", "before": "before_grid"}


def _static_tensors(node: Node) -> Tensors | None:
    group = node.meta.get("group")
    weight: Any = node.args[1] if group and group.form and group.form.rounding == "static" else None
    return weight and Tensors(*weight)


def _readers(value: Node) -> list[tuple[Node, str]] | None:
    """Each layer that reads the value, with the operand; or None if something needs floats."""
    found: list[tuple[Node, str]] = []
    for user in value.users:
        call = describe(user)
        if tensors := _static_tensors(user):
            places = [name for name, arg in zip(OPERANDS, user.args, strict=True) if arg is value]
            if not set(places) <= set(_GRID_OF) or ("input" in places and tensors.smoothing):
                return None
            found += [(user, place) for place in places]
        elif call and call.name == "max_pool2d":
            if (further := _readers(user)) is None:
                return None
            found += further
        elif not call or call.kind not in (Kind.RANK, Kind.SHAPE):
            return None
    return found


def _set(node: Node, name: str, grid: Node) -> None:
    tensors = _static_tensors(node)
    assert tensors is not None
    node.update_arg(1, tuple(tensors._replace(**{name: grid})))


def hand_over_bytes(graph: Graph) -> None:
    for node in list(graph.nodes):
        readers = (_readers(node) if _static_tensors(node) else None) or []
        takers = [_static_tensors(user) for user, place in readers if place == "input"]
        if not takers or takers[0] is None or takers[0].input_grid.op != "get_attr":
            continue
        with graph.inserting_before(node):
            grid = graph.node_copy(takers[0].input_grid)
        _set(node, "out_grid", grid)
        for user, place in readers:
            _set(user, _GRID_OF[place], grid)
