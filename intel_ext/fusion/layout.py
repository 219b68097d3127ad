"""Keeps convolutions' results channels-last for as long as nothing can tell.

A value is *private* while its layout may differ from stock's. If anything that might read strides
can reach it, it is given stock's layout right where it is made, so that all its readers and writers
still share one tensor.

Stock's convolution is channels-last if its input or weight is, and the backend that it picks has
that layout. So each private value carries its *sources*, the answers for the convolutions upstream
of it, which are asked when the block runs. So is the value itself: stock often forgets the layout
where there is one channel or one pixel.
"""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from .. import _C
from ..ops.fused_call import Policy, Tail
from ..ops.norm_call import sample_norm
from .facts import facts
from .group import OPERANDS
from .vocabulary import Kind, check, describe, unpack

_FOLLOW_LAYOUT = {Kind.NORM, Kind.ACTIVATION, Kind.ADD, Kind.MUL, Kind.DROPOUT, Kind.FOLLOWER}
_IGNORE_LAYOUT = {Kind.ERASER, Kind.RANK, Kind.SHAPE}
# Stock takes channels-last in these for one number of spatial axes, and raises for another.
_AXES = {"max_pool3d": 3, "pixel_shuffle": 2}


def _is_split(node: Node) -> bool:
    """Whether it cuts its input along the channels, or takes pieces from what did."""
    if node.target in (operator.getitem, unpack):
        whole = node.args[0]
        is_list = isinstance(whole, Node) and whole.target is not operator.getitem
        return is_list and type(node.args[1]) is int and _is_split(whole)  # type: ignore[arg-type]
    axis = node.args[2] if len(node.args) > 2 else node.kwargs.get("dim")
    is_cut = node.target in ("chunk", "split", torch.chunk, torch.split) and bool(node.args)
    return is_cut and type(axis) is int and axis == 1


class _Analysis:
    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = list(graph.nodes)
        self.calls = {node: describe(node) for node in self.nodes}
        self.origin: dict[Node, Node] = {}  # the node that made the tensor that this one returns
        self.varying: set[Node] = set()  # unlike parameters and what is computed from them alone
        self.last_write: dict[Node, Node] = {}  # by origin
        self.axes: dict[Node, int] = {}  # of the convolution upstream
        for node in self.nodes:
            call = self.calls[node]
            self.origin[node] = self.origin.get(call.input, node) if call and call.aliases else node
            if _is_split(node):
                self.origin[node] = self.origin[node.all_input_nodes[0]]
            if call and call.in_place:
                self.last_write[self.origin[node]] = node
            inputs = node.all_input_nodes
            if (group := facts(node).group) and group.geometry:
                self.axes[node] = group.geometry.axes
            elif known := [self.axes[n] for n in inputs if n in self.axes]:
                self.axes[node] = known[0]
            stored = node.op == "get_attr" or facts(node).is_weight
            if not stored and (not inputs or any(n in self.varying for n in inputs)):
                self.varying.add(node)

        self.restored: set[Node] = set()
        # Restoring one operand of an op can force the others, so this runs until nothing changes.
        while self._restore_exposed():
            pass

    def _restore_exposed(self) -> bool:
        """Returns whether there were any."""
        self.made_private: set[Node] = set()
        count = len(self.restored)
        for node in self.nodes:
            private = [n for n in node.all_input_nodes if self.is_private(n)]
            blind = self._is_blind(node)
            if not blind:
                self.restored.update(self.origin[n] for n in private)
            call, group = self.calls[node], facts(node).group
            if group and group.geometry:
                self.made_private.add(node)
                leader = _leading_residual(node, group.tail)
                if leader and not self.is_private(leader):
                    self.restored.add(node)
            elif node.target is sample_norm:
                self.made_private.add(node)
            elif group and group.is_norm:
                if blind and self.is_private(node.all_input_nodes[0]):
                    self.made_private.add(node)
            elif blind and private and call and call.kind in _FOLLOW_LAYOUT and not call.aliases:
                self.made_private.add(node)
        return len(self.restored) > count

    def is_private(self, node: Node) -> bool:
        origin = self.origin[node]
        return origin in self.made_private and origin not in self.restored

    def _is_blind(self, node: Node) -> bool:
        """Whether private operands leave no trace that the analysis does not follow."""
        if group := facts(node).group:
            operands = dict(zip(OPERANDS, node.args, strict=True))
            readable = (
                ("input", "before", "after") if group.geometry or group.is_norm else ("input",)
            )
            # A norm's result is laid out as its input is, and stock's as the leading residual.
            leader = _leading_residual(node, group.tail) if group.is_norm else None
            if leader and self.is_private(leader) != self.is_private(node.all_input_nodes[0]):
                return False
            return not any(
                isinstance(value, Node) and self.is_private(value)
                for name, value in operands.items()
                if name not in readable
            )
        counts = node.target is len or (node.target is check and node.args[1] is len)
        if _is_split(node) or (counts and _is_split(node.all_input_nodes[0])):
            return True
        if node.target is sample_norm:
            return not any(map(self.is_private, node.all_input_nodes[1:]))
        call = self.calls[node]
        if call is None or (call.name in _AXES and self.axes.get(node) != _AXES[call.name]):
            return False
        if call.kind is Kind.PERMUTE:
            # Autograd saves a view of channels-last where it would save a copy of stock's layout.
            if self.last_write.get(self.origin.get(call.input, node), node) > node:
                return False
            return all(self._erases(user, node) for user in node.users)
        if call.kind in _FOLLOW_LAYOUT:
            varying = [n for n in node.all_input_nodes if n in self.varying]
            return call.in_place or all(map(self.is_private, varying))
        return call.kind in _IGNORE_LAYOUT

    def _erases(self, user: Node, value: Node) -> bool:
        if group := facts(user).group:
            return not (group.geometry or group.is_norm) and value not in user.args[1:]
        call = self.calls[user]
        return call is not None and call.kind in _IGNORE_LAYOUT


def _leading_residual(node: Node, tail: Tail) -> Node | None:
    """The residual that stock takes the result's layout from, being on the left of its op."""
    for name, order in (("after", tail.after_order), ("before", tail.before_order)):
        residual = node.args[OPERANDS.index(name)]
        if order == "first" and isinstance(residual, Node):
            return residual
    return None


def joins_channels_last(is_cat: bool, *operands: tuple[Any, tuple[Any, ...]]) -> Any:
    """Whether stock's result would be channels-last. Each operand comes with its sources."""
    answers = [_C.stays_channels_last(value, False, *found) for value, found in operands]
    if torch._C._is_tracing():  # which must hold for any layout, so the answers are the sources
        return answers[0]
    if is_cat or all(answers) or not any(answers):
        return all(answers)
    return _C.mix_is_channels_last(operands[0][0], operands[1][0], answers[0])


LAYOUT_QUESTIONS = (
    _C.looks_channels_last,
    _C.convolves_channels_last,
    _C.stays_channels_last,
    joins_channels_last,
)


def _inherited(
    node: Node, analysis: _Analysis, sources: dict[Node, list[Node]]
) -> tuple[Node | None, list[Node]]:
    """What stock lays `node` out by: a leading residual that is not private, and the sources."""
    group = facts(node).group
    leader = _leading_residual(node, group.tail) if group else None
    if node.target is sample_norm:
        source = node.all_input_nodes[0]
        if not node.args[1]:  # stock's InstanceNorm is always channels-first
            return None, []
        if analysis.is_private(source):
            return None, sources[analysis.origin[source]]
        with node.graph.inserting_before(node):
            return None, [node.graph.call_function(_C.looks_channels_last, (source,))]
    if not (group and group.geometry):
        joined = list(filter(analysis.is_private, node.all_input_nodes))
        call = analysis.calls[node]
        if call is None or len(joined) == 1:
            return None, sources[analysis.origin[leader or joined[0]]]
        operands = [(value, tuple(sources[analysis.origin[value]])) for value in joined]
        with node.graph.inserting_before(node):
            is_cat = call.name in ("cat", "concat")
            return None, [node.graph.call_function(joins_channels_last, (is_cat, *operands))]
    if leader and analysis.is_private(leader):
        return None, sources[analysis.origin[leader]]
    input, weight = node.args[:2]
    assert isinstance(input, Node)
    private = analysis.is_private(input)
    earlier = sources[analysis.origin[input]] if private else [True]
    # Stock's norms and pools make a sequence channels-first again.
    if group.geometry.axes == 1 and (
        group.form or node not in analysis.restored or node.args[OPERANDS.index("mean")] is not None
    ):
        return leader, []
    # Asked at once, so that the input need not outlive its last reader.
    with node.graph.inserting_before(node):
        if isinstance(weight, Node):
            layer = _C.FusedCall(group.geometry, Tail(), Policy(), None)
            arguments: tuple[Any, ...] = (layer, input, weight, *earlier)
            return leader, [node.graph.call_function(_C.convolves_channels_last, arguments)]
        if private:  # a quantized weight has no layout
            return leader, sources[analysis.origin[input]]
        return leader, [node.graph.call_function(_C.looks_channels_last, (input,))]


def use_channels_last(graph: Graph) -> None:
    analysis = _Analysis(graph)
    sources: dict[Node, list[Node]] = {}
    restores: dict[Node, tuple[Any, ...]] = {}

    for node in analysis.nodes:
        if node not in analysis.made_private:
            continue
        if group := facts(node).group:
            group.policy = replace(group.policy, channels_last=True)
        leader, found = _inherited(node, analysis, sources)
        # A stock op shows in its strides whether it forgot the layout. A group must be told.
        resets = group is not None and (group.is_norm or group.tail.resets_strides)
        if found and (resets or group is None):
            with graph.inserting_after(node):
                found = [graph.call_function(_C.stays_channels_last, (node, resets, *found))]
        sources[node] = found
        if node in analysis.restored:
            restores[node] = (leader, *found)

    # Latest first, so that a leader which is restored too is replaced in these calls as well.
    for node, arguments in reversed(restores.items()):
        readers = [user for user in node.users if user.target is not _C.stays_channels_last]
        with graph.inserting_after(node.next if node.next in arguments[1:] else node):
            restored = graph.call_function(_C.restore_layout, (node, *arguments))
        for reader in readers:
            reader.replace_input_with(node, restored)
    for node in reversed(graph.nodes):
        if node.target in LAYOUT_QUESTIONS and not node.users:
            graph.erase_node(node)
