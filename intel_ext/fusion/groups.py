"""Finds each layer with the longest tail that its epilogue covers, and makes them one node.

    layer -> [norm] -> [+ before] -> [activation] -> [+ or * after]

The node takes the tensors in `OPERANDS`, and has its `Group` in `meta["group"]`.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from ..nn.fused import FusedConv, FusedLayer, FusedLinear
from ..ops.fused_call import FusedCall, Geometry, Order, Policy, Tail, convolution_geometry
from .options import Options
from .vocabulary import Call, Kind, describe, epilogue_activation, is_number

OPERANDS = (
    "input", "weight", "bias", "mean", "var", "norm_weight", "norm_bias", "before", "slope", "after"
)  # fmt: skip


@dataclass(frozen=True)
class _Operand:
    """In a step's arguments: the value so far at 0, then the tail's tensors in operand order."""

    index: int


@dataclass
class Group:
    geometry: Geometry | None
    policy: Policy
    tail: Tail = field(default_factory=Tail)
    names: list[str] = field(default_factory=list)  # of the steps
    modules: list["weakref.ref[nn.Module] | None"] = field(default_factory=list)  # one per step
    stock_steps: list[tuple[Any, Any, Any]] = field(default_factory=list)  # target, args, kwargs
    fused: FusedLayer | None = None
    call: FusedCall | None = None
    weight: Callable[[], Any] | None = None  # None if the model computes it on each call

    def build(self, node: Node) -> Callable[..., Any]:
        """Makes the module, once the other passes have settled the policy."""
        readers = [
            operand.meta.get("read") if isinstance(operand, Node) else (lambda: None)
            for name, operand in zip(OPERANDS, node.args, strict=True)
            if name not in ("input", "before", "after")
        ]

        def tensors() -> list[Any]:
            if None in readers:
                raise RuntimeError("this group's block computes its weights, so call the block")
            return [read() for read in readers if read]

        self.weight = readers[0]
        self.call = FusedCall(self.geometry, self.tail, self.policy, _replay(self.stock_steps))
        self.fused = (FusedConv if self.geometry else FusedLinear)._captured(self.call, tensors)
        return self.call.run


def _replay(steps: list[tuple[Any, Any, Any]]) -> Callable[..., Any]:
    def stock_tail(*values: Any) -> Any:
        known = list(values)
        for target, *arguments in steps:
            args, kwargs = map_aggregate(
                tuple(arguments), lambda a: known[a.index] if isinstance(a, _Operand) else a
            )
            if isinstance(target, str):
                known[0] = getattr(args[0], target)(*args[1:], **kwargs)
            else:
                known[0] = target(*args, **kwargs)
        return known[0]

    return stock_tail


def _reads_rank(node: Node) -> bool:
    call = describe(node)
    return call is not None and call.kind is Kind.RANK


def _is_pooled(node: Node) -> bool:
    """Whether the value comes from a global pool, through nothing but fused groups."""
    while "group" in node.meta:
        node = node.all_input_nodes[0]
    call = describe(node)
    return call is not None and call.name in ("adaptive_avg_pool2d", "mean")


class _Chain:
    """A layer, and the steps after it that have been taken so far."""

    def __init__(self, head: Node, call: Call, group: Group) -> None:
        self.nodes = [head]
        self.group = group
        self.operands: dict[str, Any] = {name: call.args[name] for name in OPERANDS[:3]}
        self._note(head, call.name)

    def _note(self, node: Node, name: str) -> None:
        self.group.names.append(name)
        self.group.modules.append(node.meta.get("module"))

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
                node.meta["left"] = "its input has another reader"
            elif not self._can_move_to(node):
                node.meta["left"] = "something between the layer and it may write to their tensors"
            elif sum(value is last for value in call.args.values()) == 1:
                return node, call
        return None

    def _can_move_to(self, end: Node) -> bool:
        made_since: set[Node] = set()
        node = self.nodes[0].next
        while node is not end:
            call = describe(node)
            if "group" in node.meta:
                made_since.add(node)
            elif node.op != "get_attr" and node not in self.nodes:
                if call is None or (call.in_place and call.input not in made_since):
                    return False
                if call.kind not in (Kind.VIEW, Kind.PERMUTE, Kind.DROPOUT):
                    made_since.add(node)
            node = node.next
        return True

    def take(self, node: Node, name: str, tensors: dict[str, Any], **settings: Any) -> None:
        self.operands.update(tensors)
        places = {value: OPERANDS.index(key) - 2 for key, value in tensors.items() if value}
        places[self.nodes[-1]] = 0
        arguments: Any = (node.args, node.kwargs)
        operands: Any = {value: _Operand(index) for value, index in places.items()}
        args, kwargs = map_arg(arguments, operands.__getitem__)
        self.group.stock_steps.append((node.target, args, kwargs))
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
        if not enabled:
            node.meta["left"] = "folding of norms is switched off"
        elif plain and call.input is self.nodes[-1] and not isinstance(a["momentum"], Node):
            tensors.update(norm_weight=a["weight"], norm_bias=a["bias"])
            self.take(node, "batch_norm", tensors, norm_eps=float(a["eps"]))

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

    def collapse(self, graph: Graph) -> None:
        last = self.nodes[-1]
        with graph.inserting_after(last):
            fused = graph.call_function(FusedCall.run, tuple(map(self.operands.get, OPERANDS)))
        fused.meta["group"] = self.group
        last.replace_all_uses_with(fused)
        for node in reversed(self.nodes):
            # Only readers of the rank are left, and the layer's input has the same rank.
            node.replace_all_uses_with(self.operands["input"])
            graph.erase_node(node)


def _start_group(node: Node, call: Call, options: Options) -> Group | None:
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
            node.meta["left"] = "its stride, padding, dilation or groups is not a plain constant"
            return None
    # A weight that is computed or passed in would only be packed again.
    policy = node.meta.get("policy") or options.policy()
    stored = a["weight"].op == "get_attr" or a["weight"].meta.get("parameter", False)
    return Group(geometry, replace(policy, prepack=policy.prepack and stored))


def fuse_groups(graph: Graph, options: Options) -> list[Group]:
    if options.replace_dropout_with_identity:
        for node in list(graph.nodes):
            if (call := describe(node)) and call.kind is Kind.DROPOUT:
                node.replace_all_uses_with(call.input)
                graph.erase_node(node)

    groups = []
    for node in list(graph.nodes):
        call = None if node._erased else describe(node)
        if call is None or call.kind not in (Kind.CONVOLUTION, Kind.LINEAR):
            continue
        if (group := _start_group(node, call, options)) is None:
            continue
        chain = _Chain(node, call, group)
        chain.take_norm(options.conv_bn_folding if group.geometry else options.linear_bn_folding)
        if options.epilogues:
            chain.take_residual("before", Kind.ADD)
            chain.take_activation()
            chain.take_residual("after", Kind.ADD, Kind.MUL)
        chain.collapse(graph)
        groups.append(group)
    return groups
