"""Writes fused groups into an exported graph as calls of our ops, which need no Python to run.

The graph must mutate nothing. Then layouts are free: every convolution gives channels-last, and a
value gets stock's layout back only if it leaves the graph, or an op reads its memory.
"""

import enum
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from ..ops.quantized_call import Tensors
from .aten import LAYER, RULES, VIEWS, respell
from .facts import drop_facts, facts
from .group import OPERANDS, Group
from .groups import fuse_groups
from .options import Options
from .precision import keep_narrow

aten, ours = torch.ops.aten, torch.ops.intel_ext
_READ_MEMORY = (
    "as_strided",
    "sym_stride",
    "sym_storage_offset",
    "view_as_complex",
    "view.dtype",
    "_pdist_forward",
)


class _Written(enum.IntFlag):
    """The bits of `as_written`, as csrc/ops/as_written.h describes them."""

    AS_WRITTEN = 1
    BEFORE_FIRST = 2
    AFTER_FIRST = 8
    SAME_PADDING = 64
    NARROW_RESULT = 256
    NARROW_INPUT = 512
    OWNS_WEIGHT = 4096


def _is_convolution(node: Node) -> bool:
    if node.target is ours.quantized_layer.default:
        return len(node.args[4]) > 2  # type: ignore[arg-type]
    return node.target in RULES and RULES[node.target][0] == LAYER and "conv" in str(node.target)


def _reads_memory(node: Node) -> bool:
    if node.target in (operator.getitem, ours.quantized_layer.default):
        return False
    namespace, _, name = str(node.target).partition(".")
    return namespace != "aten" or name.startswith(_READ_MEMORY)


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return bool(getattr(node.target, "is_view", False))


def in_order(value: torch.Tensor, axes: list[int]) -> torch.Tensor:
    """`value`, dense, with `axes` from the outermost in memory to the innermost."""
    if axes == sorted(axes):
        return value.contiguous()
    return value.permute(axes).contiguous().permute([axes.index(i) for i in range(len(axes))])


def _restore_layouts(graph: Graph) -> None:
    changed: set[Node] = set()
    for node in graph.nodes:
        if _is_convolution(node) or not changed.isdisjoint(node.all_input_nodes):
            changed.add(node)
    exposed: set[Node] = set()
    for node in list(reversed(graph.nodes)):
        if _reads_memory(node) or (node in exposed and _is_view(node)):
            exposed.update(node.all_input_nodes)
        example = node.meta.get("val")
        if node not in exposed or node not in changed or _is_view(node):
            continue
        if isinstance(example, torch.Tensor) and example.layout == torch.strided:
            # Sorting by the examples' strides adds no guard. One that data decides has none.
            strides = [s if isinstance(s, int) else s.node.hint for s in example.stride()]
            axes = list(range(example.dim()))
            if None not in strides:
                axes.sort(key=lambda axis: -strides[axis])
            with graph.inserting_after(node):
                restored = graph.call_function(in_order, (node, axes))
            restored.meta.update(node.meta)
            node.replace_all_uses_with(restored, lambda user: user is not restored)  # noqa: B023


def _write_out_quantized(node: Node, group: Group, settings: dict[str, Any]) -> None:
    form, g, parts = group.form, group.geometry, Tensors(*node.args[1])  # type: ignore[misc]
    assert form is not None
    if g:
        lists = {name: list(getattr(g, name)) for name in ("stride", "padding", "dilation")}
        settings.update(lists, groups=g.groups, channels_last=True)
    weight = *parts[:3], list(form.shape), form.group_size, form.rounding
    node.target = ours.quantized_layer.default
    node.args = node.args[0], *weight, node.args[2], *parts[3:]
    node.kwargs = {**settings, "out_dtype": form.dtype}


def _write_out(node: Node, group: Group) -> None:
    geometry, tail, policy = group.geometry, group.tail, group.policy
    input, weight, bias, *rest = node.args
    names = "norm_mean", "norm_var", *OPERANDS[5:]
    settings: dict[str, Any] = dict(zip(names, rest, strict=True))
    settings.update(
        norm_eps=tail.norm_eps,
        activation=tail.activation,
        activation_args=list(tail.activation_args),
        after_op=tail.after_op,
    )
    if group.form:
        return _write_out_quantized(node, group, settings)
    settings.update(dtype=policy.dtype, prepack=policy.prepack)
    bits = {
        _Written.AS_WRITTEN: True,
        _Written.NARROW_RESULT: policy.narrow,
        _Written.NARROW_INPUT: policy.narrow_input,
        _Written.OWNS_WEIGHT: policy.prepack,
    }
    if geometry:
        bits[_Written.SAME_PADDING] = geometry.padding == "same"
        settings.update(
            stride=list(geometry.stride),
            padding=[0] if geometry.padding == "same" else list(geometry.padding),
            dilation=list(geometry.dilation),
            transposed=geometry.transposed,
            output_padding=list(geometry.output_padding),
            groups=geometry.groups,
            channels_last=True,
        )
    else:  # its layout is stock's, which a residual on the left decides
        bits[_Written.BEFORE_FIRST] = tail.before_order == "first"
        bits[_Written.AFTER_FIRST] = tail.after_order == "first"
    node.target = ours.convolution.default if geometry else ours.linear.default
    node.args = input, weight, bias
    node.kwargs = {**settings, "as_written": sum(int(bit) for bit in bits if bits[bit])}


def fuse_exported(graph: Graph, weights: set[str], options: Options) -> None:
    """Leaves ops outside ATen, and stale examples, so the graph must be traced again.

    `weights` names the placeholders that stay the same from one call to the next.
    """
    _restore_layouts(graph)
    for node in graph.find_nodes(op="placeholder"):
        facts(node).is_weight = node.name in weights
    for node in graph.nodes:
        facts(node).module = node.meta.get("nn_module_stack")  # which its group then notes
    respell(graph)
    if any(group.policy.dtype for group in fuse_groups(graph, options)):
        keep_narrow(graph)
    for node in graph.nodes:
        if group := facts(node).group:
            _write_out(node, group)
            node.meta["nn_module_stack"] = group.modules[0] or {}
        elif node.target in VIEWS:
            node.target = aten.reshape.default
        drop_facts(node)


def use_namesakes(graph: Graph) -> None:
    """Puts our op in the place of each of ATen's or torchvision's that has its name."""
    for node in graph.nodes:
        namespace, _, rest = str(node.target).partition(".")
        name, _, overload = rest.partition(".")
        if namespace not in ("aten", "torchvision") or not hasattr(ours, name):
            continue
        twin = getattr(getattr(ours, name), overload, None)
        if namespace == "aten":
            fits = twin is not None and twin._schema.arguments == node.target._schema.arguments
        else:  # on a GPU ours may have no kernels
            fits = name in ("nms", "roi_align") and node.args[0].meta["val"].is_cpu
        if fits:
            node.target = twin
