"""Cuts a graph into straight runs of nodes, each with its program, and the nodes between them."""

import itertools
import operator
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from .. import _C
from ..fusion.facts import facts
from ..fusion.vocabulary import unpack
from .layers import layer
from .spellings import spelling_of
from .values import Builder, NeedsPython, Type, Value, require

# A program of one op costs more than that op's own call.
_LEAST_WORK = 2
_labels = itertools.count()

_EXAMPLE_TYPES: dict[type, Type] = {
    **dict.fromkeys((int, torch.SymInt), Type.INT),
    **dict.fromkeys((float, torch.SymFloat), Type.FLOAT),
    **dict.fromkeys((bool, torch.SymBool), Type.BOOL),
}

_CONVERTERS: dict[Type, Callable[[Any], Any]] = {
    Type.SHAPE: torch.Size,
    Type.DTYPE: _C.numbered_dtype,
}


@dataclass(frozen=True)
class Output:
    index: int
    convert: Callable[[Any], Any] | None  # to what Python has


@dataclass
class Run:
    nodes: list[Node]
    # Takes the inputs. Returns a tuple of outputs, or None if the nodes must run in Python.
    program: Callable[..., Any]
    inputs: list[Node]
    results: dict[Node, Any]  # for later nodes: each an `Output`, a constant or a tuple of those


# Of each node's value: a `Type`, a tuple of them, or None for anything that a program cannot take.
Types = dict[Node, Any]


def _type_of(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_type_of, value))
    return value.type if isinstance(value, Value) else None


def _guess_type(node: Node, types: Types) -> Any:
    """Of a node that Python computes. A program declines an input of any other type."""
    example = node.meta.get("example_value", node.meta.get("val"))
    if type(example) in _EXAMPLE_TYPES:
        return _EXAMPLE_TYPES[type(example)]
    if node.target is getattr and node.args[1] not in ("T", "mT"):
        return {"dtype": Type.DTYPE, "shape": Type.SHAPE, "ndim": Type.INT}.get(str(node.args[1]))
    first: Any = node.args[0] if node.target is operator.getitem else None
    if isinstance(first, Node) and type(types[first]) is tuple and type(node.args[1]) is int:
        return dict(enumerate(types[first])).get(node.args[1])
    is_pythons = getattr(node.target, "__module__", None) in ("builtins", "math", "_operator")
    of_numbers = all(
        types[operand] not in (Type.TENSOR, Type.TENSORS) for operand in node.all_input_nodes
    )
    gives_number = node.target in ("item", "stride", "is_contiguous", len, int, float)
    return None if gives_number or (is_pythons and of_numbers) else Type.TENSOR


class _OpenRun:
    def __init__(self, types: Types) -> None:
        self.types = types
        self.builder = Builder()
        self.inputs: dict[Node, Value] = {}
        self.values: dict[Node, Any] = {}

    def can_go_ahead(self, node: Node) -> bool:
        """Whether the node may run before this run does, since it only picks from what is there."""
        picks = node.target in (operator.getitem, unpack, getattr)
        is_there = self.values.keys().isdisjoint(node.all_input_nodes)
        return node.op in ("placeholder", "get_attr") or (picks and is_there)

    def take(self, node: Node) -> bool:
        mark, inputs = self.builder.native.mark(), len(self.inputs)
        facts(node).label = label = next(_labels)
        self.builder.native.set_label(label)
        try:
            self.values[node] = value = self._lower(node)
        except (NeedsPython, TypeError):  # the latter for arguments that a spelling does not take
            self.builder.native.go_back(mark)
            while len(self.inputs) > inputs:
                self.inputs.popitem()
            return False
        self.types[node] = _type_of(value)
        return True

    def _lower(self, node: Node) -> Any:
        require(node.op in ("call_function", "call_method"))
        # It may be a tuple, which Python has handed over.
        is_item = node.target is unpack or (
            node.target is operator.getitem and type(node.args[1]) is int
        )
        if is_item and isinstance(source := node.args[0], Node):
            require(source in self.values or self.types[source] is Type.SHAPE)
        args = self._argument(node.args)
        kwargs = {name: self._argument(value) for name, value in node.kwargs.items()}
        if group := facts(node).group:
            return layer(self.builder, group, *args)
        value = spelling_of(node.target)(self.builder, *args, **kwargs)
        # Torch gives several results as a named tuple.
        picked = all(user.target in (operator.getitem, unpack) for user in node.users)
        require(type(value) is not tuple or node.target is unpack or picked)
        return value

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, tuple | list):
            items = map(self._argument, argument)
            return tuple(items) if isinstance(argument, tuple) else list(items)
        if isinstance(argument, slice):
            return slice(*self._argument((argument.start, argument.stop, argument.step)))
        require(not isinstance(argument, dict))
        if not isinstance(argument, Node):
            return argument
        if argument in self.values:
            return self.values[argument]
        if argument not in self.inputs:
            if not isinstance(kind := self.types[argument], Type) or kind is Type.TENSORS:
                raise NeedsPython
            self.inputs[argument] = Value(self.builder.native.input(), kind)
        return self.inputs[argument]

    def close(self, zeroes_padding: bool) -> list[Node | Run]:
        if self.builder.native.work() < _LEAST_WORK:
            return list(self.values)
        registers: list[int] = []

        def output(value: Any) -> Any:
            if not isinstance(value, Value):
                return tuple(map(output, value)) if type(value) is tuple else value
            registers.append(value.register)
            return Output(len(registers) - 1, _CONVERTERS.get(value.type))

        results = {
            node: output(value)
            for node, value in self.values.items()
            if not node.users.keys() <= self.values.keys()
        }
        letters = "".join(value.type.value for value in self.inputs.values())
        program = self.builder.native.finish(registers, letters, zeroes_padding)
        return [Run(list(self.values), program.call, list(self.inputs), results)]


def _only_returns(node: Node) -> bool:
    """A trace calls such a class only to hold its results."""
    return node.op == "output" or is_dataclass(node.target) or node.target is OrderedDict


def cut_into_runs(graph: Graph, skip_padding: bool) -> list[Node | Run]:
    """In the order in which they are to run."""
    steps: list[Node | Run] = []
    types: Types = {}
    run = _OpenRun(types)
    nodes = list(graph.nodes)
    for place, node in enumerate(nodes):
        if run.take(node):
            continue
        if not run.can_go_ahead(node):
            steps += run.close(skip_padding and all(map(_only_returns, nodes[place:])))
            run = _OpenRun(types)
        steps.append(node)
        types[node] = _guess_type(node, types)
    return steps
