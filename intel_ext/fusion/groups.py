"""Finds each layer with the longest tail that its epilogue covers, and makes them one node.

layer -> [eval norm] -> [+ before] -> [activation] -> [+ or * after]
norm in training mode -> [+ before] -> [activation] -> [+ or * after]
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ..ops.fused_call import FusedCall, Geometry, Order, Policy, convolution_geometry
from ..ops.quantized_call import Form, Tensors
from .facts import facts
from .group import OPERANDS, Group, Operand
from .options import Options
from .vocabulary import Call, Kind, describe, epilogue_activation, is_number, stored_tensor


def _reads_rank(node: Node) -> bool:
    call = describe(node)
    return call is not None and call.kind is Kind.RANK


def _is_pooled(node: Node) -> bool:
    """Whether the value comes from a global pool, through nothing but fused groups."""
    if facts(node).group:
        return facts(node).is_pooled
    call = describe(node)
    return call is not None and call.name in ("adaptive_avg_pool2d", "mean")


def _memory_of(value: object) -> int | None:
    """An id for the storage of the model's tensor that the node reads, if that is known."""
    tensor = stored_tensor(value)
    is_dense = tensor is not None and tensor.layout == torch.strided
    return tensor.untyped_storage()._cdata if tensor is not None and is_dense else None


def _may_overlap(written: Iterable[object], read: Iterable[object]) -> bool:
    """Whether a write to one of the first values may change one of the model's that is read."""
    targets = {_memory_of(value) for value in written if value is not None}
    return None in targets or not targets.isdisjoint(map(_memory_of, read))


def _norms_with_watched_statistics(graph: Graph) -> set[Node]:
    """Those that write to running statistics which something else in the graph reads."""
    norms = {node: found for node in graph.nodes if (found := _written_statistics(node))}
    readers: Counter[int | None] = Counter()
    for node in graph.nodes if norms else ():
        readers[_memory_of(node)] += len(node.users)
    watched = set()
    for norm, statistics in norms.items():
        own = Counter(_memory_of(node) for node in statistics if node is not None)
        if None in own or any(readers[memory] > count for memory, count in own.items()):
            watched.add(norm)
    return watched


def _written_statistics(node: Node) -> Sequence[Any] | None:
    """The running mean and variance, if the node is a norm in training mode, fused or not."""
    if group := facts(node).group:
        operands = dict(zip(OPERANDS, node.args, strict=True))
        return (operands["mean"], operands["var"]) if group.is_norm else None
    call = describe(node)
    if call is None or call.kind is not Kind.BATCH_NORM:
        return None
    return call.args["running_mean"], call.args["running_var"]


def _counts_batches(node: Node) -> bool:
    """Whether it only advances or reads an integer of the model's, as a norm does in training."""
    if node.target == "add_" or node.target is float:
        tensor = stored_tensor(node.args[0])
        return tensor is not None and not tensor.is_floating_point()
    return False


class _Chain:
    """A layer, and the steps after it that have been taken so far."""

    def __init__(self, head: Node, name: str, operands: dict[str, Any], group: Group) -> None:
        self.nodes = [head]
        self.group = group
        self.operands = operands
        self.must_stay = False  # whether the head may pass no other node on its way to a step
        self._note(head, name)

    def _note(self, node: Node, name: str) -> None:
        self.group.names.append(name)
        self.group.modules.append(facts(node).module)

    def next_step(self, *kinds: Kind) -> tuple[Node, Call] | None:
        """The last step's only reader, if it is of such a kind and the layer may move to it."""
        last = self.nodes[-1]
        # A residual may have more dimensions than the layer's result.
        same_rank = "before" not in self.operands
        readers = [user for user in last.users if not (same_rank and _reads_rank(user))]
        for node in readers:
            call = describe(node)
            if call is None or call.kind not in kinds:
                continue
            if len(readers) > 1:
                facts(node).left = "its input has another reader"
            elif not self._can_move_to(node):
                facts(node).left = "something between the layer and it may write to their tensors"
            elif sum(value is last for value in call.args.values()) == 1:
                return node, call
        return None

    def _can_move_to(self, end: Node) -> bool:
        passed = []
        node = self.nodes[0].next
        while node is not end:
            if node.op != "get_attr" and node not in self.nodes:
                passed.append(node)
            node = node.next
        if passed and self.must_stay:
            return False

        made_since: set[Node] = set()
        for node in passed:
            call = describe(node)
            if statistics := _written_statistics(node):
                if _may_overlap(statistics, self.operands.values()):
                    return False
            elif _counts_batches(node):
                continue
            elif not facts(node).group:
                if call is None or (call.in_place and call.input not in made_since):
                    return False
                if call.kind in (Kind.VIEW, Kind.PERMUTE, Kind.DROPOUT):
                    continue
            made_since.add(node)
        return True

    def take(self, node: Node, name: str, tensors: dict[str, Any], **settings: Any) -> None:
        self.operands.update(tensors)
        places = {value: OPERANDS.index(key) - 2 for key, value in tensors.items() if value}
        places[self.nodes[-1]] = 0
        arguments: Any = (node.args, node.kwargs)
        operands: Any = {value: Operand(index) for value, index in places.items()}
        args, kwargs = map_arg(arguments, operands.__getitem__)
        self.group.stock_steps.append((node.target, args, kwargs))
        if (call := describe(node)) and call.resets_strides:
            settings["resets_strides"] = True
        self.group.tail = replace(self.group.tail, **settings)
        self.nodes.append(node)
        self._note(node, name)

    def take_norm(self, enabled: bool) -> None:
        if not (step := self.next_step(Kind.NORM)):
            return
        node, call = step
        a = call.args
        tensors = {"mean": a["running_mean"], "var": a["running_var"]}
        plain = None not in tensors.values() and is_number(a["eps"]) and a["eps"] > 0
        if written_out := "rank" in a:
            geometry = self.group.geometry
            plain = plain and geometry is not None and a["rank"] == geometry.axes + 2
        if not enabled:
            facts(node).left = "folding of norms is switched off"
        elif plain and call.input is self.nodes[-1] and not isinstance(a.get("momentum"), Node):
            tensors.update(norm_weight=a["weight"], norm_bias=a["bias"])
            self.take(
                node, "batch_norm", tensors, norm_eps=float(a["eps"]), norm_promotes=written_out
            )

    def take_residual(self, place: str, *kinds: Kind) -> None:
        if not (step := self.next_step(*kinds)):
            return
        node, call = step
        ours_first = call.input is self.nodes[-1]
        residual = call.args["other"] if ours_first else call.input
        # `residual += y` writes to a tensor that others may read.
        if not isinstance(residual, Node) or (call.in_place and not ours_first):
            return
        # In squeeze-and-excite the residual is larger than the layer's result.
        if _is_pooled(self.operands["input"]) and not _is_pooled(residual):
            return
        order: Order = "in_place" if call.in_place else "second" if ours_first else "first"
        settings: dict[str, Any] = {f"{place}_order": order}
        if place == "after":
            settings["after_op"] = call.name
        self.take(node, call.name, {place: residual}, **settings)

    def take_activation(self) -> None:
        if not (step := self.next_step(Kind.ACTIVATION)):
            return
        node, call = step
        if call.input is self.nodes[-1] and (found := epilogue_activation(call)):
            name, args = found
            tensors = {"slope": call.args["weight"]} if name == "prelu" else {}
            self.take(node, name, tensors, activation=name, activation_args=args)

    def take_tail(self) -> None:
        self.take_residual("before", Kind.ADD)
        self.take_activation()
        self.take_residual("after", Kind.ADD, Kind.MUL)

    def collapse(self, graph: Graph) -> None:
        last = self.nodes[-1]
        with graph.inserting_after(last):
            fused = graph.call_function(FusedCall.run, tuple(map(self.operands.get, OPERANDS)))
        known = facts(fused)
        known.group, known.frames = self.group, facts(self.nodes[0]).frames
        known.is_pooled = _is_pooled(self.operands["input"])
        last.replace_all_uses_with(fused)
        for node in reversed(self.nodes):
            # Only readers of the rank are left, and the layer's input has the same rank.
            node.replace_all_uses_with(self.operands["input"])
            graph.erase_node(node)


def _layer_chain(node: Node, call: Call, options: Options) -> _Chain | None:
    a = call.args
    if not isinstance(call.input, Node) or not isinstance(a["weight"], Node):
        return None
    geometry = None
    if call.kind is Kind.CONVOLUTION:
        geometry = convolution_geometry(
            int(call.name[-2]),
            a["stride"],
            a["padding"],
            a["dilation"],
            a["groups"],
            "transpose" in call.name,
            a.get("output_padding", 0),
        )
        if geometry is None:
            facts(node).left = "its stride, padding, dilation or groups is not a plain constant"
            return None
    # A weight that is computed or passed in would only be packed again.
    policy = facts(node).policy or options.policy()
    stored = a["weight"].op == "get_attr" or facts(a["weight"]).is_weight
    group = Group(geometry, replace(policy, prepack=policy.prepack and stored))
    chain = _Chain(node, call.name, {name: a[name] for name in OPERANDS[:3]}, group)
    chain.take_norm(options.conv_bn_folding if geometry else options.linear_bn_folding)
    return chain


def _quantized_chain(node: Node, call: Call, options: Options) -> _Chain:
    a = call.args
    form = Form(*a["form"])
    axes = len(form.shape) - 2
    group = Group(Geometry(axes, *a["window"]) if axes else None, options.policy(), form=form)
    operands = {"input": call.input, "weight": tuple(Tensors(*a["weight"])), "bias": a["bias"]}
    chain = _Chain(node, f"quantized_conv{axes}d" if axes else "quantized_linear", operands, group)
    chain.take_norm(options.conv_bn_folding if axes else options.linear_bn_folding)
    return chain


def _norm_chain(node: Node, call: Call) -> _Chain | None:
    a = call.args
    if not (isinstance(call.input, Node) and is_number(a["eps"]) and a["eps"] > 0):
        return None
    names = "input", "momentum", "eps", "running_mean", "running_var", "weight", "bias"
    operands = dict(zip(OPERANDS, (a[name] for name in names), strict=False))
    return _Chain(node, call.name, operands, Group(None, Policy(), is_norm=True))


def fuse_groups(graph: Graph, options: Options) -> list[Group]:
    if options.replace_dropout_with_identity:
        for node in list(graph.nodes):
            if (call := describe(node)) and call.kind is Kind.DROPOUT:
                node.replace_all_uses_with(call.input)
                graph.erase_node(node)

    groups, watched = [], _norms_with_watched_statistics(graph)
    for node in list(graph.nodes):
        if node._erased or (call := describe(node)) is None:
            continue
        chain = None
        if call.kind in (Kind.CONVOLUTION, Kind.LINEAR):
            chain = _layer_chain(node, call, options)
        elif call.kind is Kind.QUANTIZED and isinstance(call.input, Node):
            chain = _quantized_chain(node, call, options)
        elif call.kind is Kind.BATCH_NORM and options.epilogues:
            chain = _norm_chain(node, call)
        if chain is None:
            continue
        chain.must_stay = node in watched
        if options.epilogues:
            chain.take_tail()
        chain.collapse(graph)
        groups.append(chain.group)
    return groups
