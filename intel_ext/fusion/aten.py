"""Respells the ATen ops of a captured graph in the vocabulary that the passes know.

An op is respelled only if the new spelling means the same with the arguments that it has. Every
other node stays as it is, and runs on ATen.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from ..ops.fused_call import Policy
from ..ops.lowering import CONVOLUTION_LAYER, LINEAR_LAYER, POLICY_FIELDS
from ..ops.quantized_call import quantized_layer
from .facts import facts

aten = torch.ops.aten
VIEWS = aten.view.default, aten._unsafe_view.default

# Takes the node and its arguments by name. Returns the new target and its arguments, or None.
Spelling = tuple[Any, ...] | None
Rule = Callable[[Node, dict[str, Any]], Spelling]

# ATen op -> (what it becomes, how).
RULES: dict[Any, tuple[str, Rule]] = {}

LAYER, STEP, SEEN = "layer", "epilogue", "layout only"


def _rule(role: str, *overloads: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(overloads, (role, rule)))
        return rule

    return register


def _positional(target: Any, *more: Any) -> Rule:
    return lambda node, a: (target, *a.values(), *more)


def _shape(value: object) -> list[str] | None:
    """As text, so that comparing symbolic sizes adds no guard."""
    meta = value.meta if isinstance(value, Node) else {}
    example = meta.get("val", meta.get("example_value"))
    return list(map(str, example.shape)) if isinstance(example, torch.Tensor) else None


def _keep_first_result(node: Node) -> bool:
    """If only the first of its results is read, has its readers take `node` for that result."""
    if any((user.target, user.args[1:]) != (operator.getitem, (0,)) for user in node.users):
        return False
    for user in list(node.users):
        user.replace_all_uses_with(node)
        node.graph.erase_node(user)
    return True


@_rule(LAYER, aten.convolution.default, CONVOLUTION_LAYER)
def _convolution(node: Node, a: dict[str, Any]) -> Spelling:
    if (shape := _shape(a["weight"])) is None or not 3 <= len(shape) <= 5:
        return None
    first = a["input"], a["weight"], a["bias"], a["stride"], a["padding"]
    if a.get("transposed"):
        convolve = getattr(F, f"conv_transpose{len(shape) - 2}d")
        return convolve, *first, a["output_padding"], a["groups"], a["dilation"]
    return getattr(F, f"conv{len(shape) - 2}d"), *first, a["dilation"], a["groups"]


@_rule(LAYER, aten.linear.default, LINEAR_LAYER)
def _linear(node: Node, a: dict[str, Any]) -> Spelling:
    return F.linear, a["input"], a["weight"], a["bias"]


@_rule(LAYER, torch.ops.intel_ext.quantized_layer.default)
def _quantized(node: Node, a: dict[str, Any]) -> Spelling:
    """Only the layer alone, as its module calls it."""
    tail = "before_grid", "out_grid", "norm_mean", "before", "after"
    if any(a[name] is not None for name in tail) or a["activation"] != "none":
        return None
    if a["channels_last"] or a["out_dtype"] is None:
        return None
    weight = a["weight"], a["weight_scale"], a["weight_zero"], a["input_grid"], a["smoothing"]
    form = tuple(a["shape"]), a["group_size"], a["rounding"], a["out_dtype"]
    window = *(tuple(a[name]) for name in ("stride", "padding", "dilation")), a["groups"]
    return quantized_layer, a["input"], weight, a["bias"], form, window if len(form[0]) > 2 else ()


@_rule(LAYER, aten.addmm.default, aten.mm.default)
def _product(node: Node, a: dict[str, Any]) -> Spelling:
    """A linear layer decomposes into a product with its weight's transpose."""
    turned = a["mat2"]
    if a.get("alpha", 1) != 1 or a.get("beta", 1) != 1:
        return None
    if (turned.target, *turned.args[1:]) not in ((aten.t.default,), (torch.permute, [1, 0])):
        return None
    if "mat1" not in a:
        return F.linear, a["self"], turned.args[0], None
    bias, weight = _shape(a["self"]), _shape(turned.args[0])
    if not weight or bias != weight[:1]:
        return None
    return F.linear, a["mat1"], turned.args[0], a["self"]


@_rule(STEP, aten.batch_norm.default, aten._native_batch_norm_legit_no_training.default)
def _norm(node: Node, a: dict[str, Any]) -> Spelling:
    if a.get("training"):
        return None
    if "training" not in a and not _keep_first_result(node):
        return None
    statistics = a["running_mean"], a["running_var"], a["weight"], a["bias"]
    return F.batch_norm, a["input"], *statistics, False, a["momentum"], a["eps"]


@_rule(STEP, aten.elu.default, aten.elu_.default)
def _elu(node: Node, a: dict[str, Any]) -> Spelling:
    plain = a["scale"] == 1 and a["input_scale"] == 1
    return (F.elu, a["self"], a["alpha"], node.target is aten.elu_.default) if plain else None


@_rule(STEP, aten.add.Tensor, aten.add_.Tensor)
def _add(node: Node, a: dict[str, Any]) -> Spelling:
    target = "add_" if node.target is aten.add_.Tensor else torch.add
    return (target, a["self"], a["other"]) if a["alpha"] == 1 and type(a["alpha"]) is int else None


@_rule(STEP, aten.dropout.default, aten.dropout_.default)
def _dropout(node: Node, a: dict[str, Any]) -> Spelling:
    return None if a["train"] else (F.dropout, a["input"], a["p"], False)


@_rule(STEP, aten.clone.default)
def _clone(node: Node, a: dict[str, Any]) -> Spelling:
    """Eval dropout decomposes into a clone, which is needless if the layer has no other reader."""
    source = a["self"]
    needless = a["memory_format"] is None and source.target is F.linear and len(source.users) == 1
    return (F.dropout, source, 0.0, False) if needless else None


@_rule(SEEN, *VIEWS)
def _view(node: Node, a: dict[str, Any]) -> Spelling:
    """A linear layer on more than two dimensions decomposes into view, product and view."""
    layer = a["self"]
    if layer.target is F.linear and len(layer.users) == 1 and layer.next is node:
        rows = layer.args[0]
        if rows.target in VIEWS:
            before, after, flat = _shape(rows.args[0]), _shape(node), _shape(rows)
            if before and after and flat and before == [*after[:-1], flat[-1]]:
                return F.linear, rows.args[0], *layer.args[1:]
    return None


@_rule(SEEN, aten.max_pool2d_with_indices.default)
def _max_pool(node: Node, a: dict[str, Any]) -> Spelling:
    return (torch.max_pool2d, *a.values()) if _keep_first_result(node) else None


@_rule(SEEN, aten.mean.dim)
def _mean(node: Node, a: dict[str, Any]) -> Spelling:
    return None if a["dtype"] else (torch.mean, a["self"], a["dim"], a["keepdim"])


@_rule(STEP, aten.gelu.default)
def _gelu(node: Node, a: dict[str, Any]) -> Spelling:
    node.kwargs = {"approximate": a["approximate"]}
    return F.gelu, a["self"]


for _name in ("conv1d", "conv2d", "conv3d"):
    _rule(LAYER, getattr(aten, _name).default, getattr(aten, _name).padding)(
        _positional(getattr(F, _name))
    )
for _overload in (
    aten.conv_transpose1d.default,
    aten.conv_transpose2d.input,
    aten.conv_transpose3d.input,
):
    _rule(LAYER, _overload)(_positional(getattr(F, _overload.overloadpacket.__name__)))
for _name in (
    "relu",
    "relu6",
    "hardtanh",
    "leaky_relu",
    "selu",
    "silu",
    "hardsigmoid",
    "hardswish",
    "mish",
):
    _rule(STEP, getattr(aten, _name).default)(_positional(getattr(F, _name)))
    _rule(STEP, getattr(aten, _name + "_").default)(_positional(getattr(F, _name), True))
for _role, _overload, _target in (
    (STEP, aten.sigmoid.default, torch.sigmoid),
    (STEP, aten.tanh.default, torch.tanh),
    (STEP, aten.clamp.default, torch.clamp),
    (STEP, aten.prelu.default, F.prelu),
    (STEP, aten.softplus.default, F.softplus),
    (STEP, aten.mul.Tensor, torch.mul),
    (STEP, aten.mul_.Tensor, "mul_"),
    (SEEN, aten.div.Tensor, torch.div),
    (SEEN, aten.cat.default, torch.cat),
    (SEEN, aten.max_pool2d.default, torch.max_pool2d),
    (SEEN, aten.avg_pool2d.default, F.avg_pool2d),
    (SEEN, aten.adaptive_avg_pool2d.default, F.adaptive_avg_pool2d),
    (SEEN, aten._adaptive_avg_pool2d.default, F.adaptive_avg_pool2d),
    (SEEN, aten.permute.default, torch.permute),
    (SEEN, aten.sym_size.int, "size"),
):
    _rule(_role, _overload)(_positional(_target))


def _arguments(node: Node) -> dict[str, Any]:
    schema = node.target._schema  # type: ignore[union-attr]
    named = {a.name: node.kwargs.get(a.name, a.default_value) for a in schema.arguments}
    return named | dict(zip(named, node.args, strict=False))


def respell(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target is torch.ops.intel_ext.quantized_layer:  # as Dynamo has it
            node.target = torch.ops.intel_ext.quantized_layer.default
        if node._erased or node.op != "call_function" or node.target not in RULES:
            continue
        arguments, inputs, keywords = _arguments(node), node.all_input_nodes, node.kwargs
        if "prepack" in arguments:
            settings = {name: arguments[name] for name in POLICY_FIELDS}
            facts(node).policy = Policy(**settings)
        node.kwargs = {}
        if (spelling := RULES[node.target][1](node, arguments)) is None:
            node.kwargs = keywords
            continue
        node.target, node.args = spelling[0], spelling[1:]
        node.op = "call_method" if isinstance(node.target, str) else "call_function"
        # The transposes, views and products that a linear layer stood in for.
        while inputs:
            if not (unused := inputs.pop()).users and not unused._erased and _is_removable(unused):
                inputs += unused.all_input_nodes
                graph.erase_node(unused)


def _is_removable(node: Node) -> bool:
    return node.target in (F.linear, *VIEWS, aten.t.default, torch.permute)
