"""Keeps a result in bytes where only static int8 layers read it, directly or through max pooling.

Its maker rounds it to the input grid of one of them, and all read it by that grid.
"""

from typing import Any, NamedTuple

from torch.fx import Graph, Node

from ..ops.quantized_call import Tensors
from .facts import copy_facts, facts
from .group import OPERANDS
from .vocabulary import Kind, describe

_GRID_OF = {"input": "input_grid", "before": "before_grid"}


def _static_tensors(node: Node) -> Tensors | None:
    group = facts(node).group
    weight: Any = node.args[1] if group and group.form and group.form.rounding == "static" else None
    return weight and Tensors(*weight)


class _Reader(NamedTuple):
    layer: Node
    operand: str
    pools: tuple[Node, ...]  # on the way to it


def _readers(value: Node, pools: tuple[Node, ...] = ()) -> list[_Reader] | None:
    """None if something needs floats."""
    found: list[_Reader] = []
    for user in value.users:
        call = describe(user)
        if tensors := _static_tensors(user):
            places = [name for name, arg in zip(OPERANDS, user.args, strict=True) if arg is value]
            if not set(places) <= set(_GRID_OF) or ("input" in places and tensors.smoothing):
                return None
            found += [_Reader(user, place, pools) for place in places]
        elif call and call.name == "max_pool2d":
            if (further := _readers(user, (*pools, user))) is None:
                return None
            found += further
        elif not call or call.kind not in (Kind.RANK, Kind.SHAPE):
            return None
    return found


def _is_stored(grid: Node) -> bool:
    return grid.op in ("get_attr", "placeholder")


def _common_grid(readers: list[_Reader]) -> Node | None:
    """A layer behind a pool saw only maxima, so its grid serves only those behind that pool."""
    for layer, operand, pools in readers:
        tensors = _static_tensors(layer)
        covers = all(other.pools[: len(pools)] == pools for other in readers)
        if tensors and covers and operand == "input" and _is_stored(tensors.input_grid):
            grid: Node = tensors.input_grid
            return grid
    return None


def _set(node: Node, name: str, grid: Node) -> None:
    tensors = _static_tensors(node)
    assert tensors is not None
    node.update_arg(1, tuple(tensors._replace(**{name: grid})))


def hand_over_bytes(graph: Graph) -> None:
    for node in list(graph.nodes):
        readers = (_readers(node) if _static_tensors(node) else None) or []
        if (common := _common_grid(readers)) is None:
            continue
        grid = common
        if common.op == "get_attr":
            with graph.inserting_before(node):
                copy_facts(common, grid := graph.node_copy(common))
        _set(node, "out_grid", grid)
        for layer, operand, _ in readers:
            _set(layer, _GRID_OF[operand], grid)
