"""On a GPU, joins a residual add with the LayerNorm or RMSNorm that reads it."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph

from .. import _C
from .facts import facts
from .vocabulary import Kind, describe, follows_directly, is_number


def _add_norm(first: Any, second: Any, weight: Any, bias: Any, eps: float, rms: bool) -> Any:
    if _C.is_plain_tensor(first) and _C.is_plain_tensor(second) and first.dim() > 0:
        return torch.ops.intel_ext.add_norm(first, second, weight, bias, eps, rms)
    total = first + second
    if rms:
        return F.rms_norm(total, weight.shape, weight, eps), total
    return F.layer_norm(total, weight.shape, weight, bias, eps), total


def fuse_add_norms(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target not in (F.layer_norm, F.rms_norm):
            continue
        rms = node.target is F.rms_norm
        names = ("input", "normalized_shape", "weight", *["bias"] * (not rms), "eps")
        a: dict[str, Any] = dict(zip(names, node.args, strict=False)) | node.kwargs
        add, weight = a["input"], a.get("weight")
        call = describe(add)
        if (
            call is None
            or call.kind is not Kind.ADD
            or call.in_place
            or not is_number(a.get("eps"))
        ):
            continue
        stored = read() if weight and (read := facts(weight).read) else None
        if stored is None or stored.dim() != 1 or a["normalized_shape"] != stored.shape:
            continue
        if not _C.has_device_kernels(stored) or not follows_directly(add, node):
            continue
        operands = call.input, call.args["other"], weight, a.get("bias"), a["eps"], rms
        with graph.inserting_before(node):
            both = graph.call_function(_add_norm, operands)
            for index, old in enumerate((node, add)):
                old.replace_all_uses_with(graph.call_function(operator.getitem, (both, index)))
        graph.erase_node(node)
        graph.erase_node(add)
