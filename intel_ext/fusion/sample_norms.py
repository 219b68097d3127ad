"""Joins GroupNorm and InstanceNorm with their activations, in an op that keeps channels-last."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from ..ops.norm_call import sample_norm
from .facts import copy_source
from .vocabulary import Kind, bind, describe, epilogue_activation, follows_directly, is_number

_AFFINE = {"weight": None, "bias": None}
_GROUP = {"num_groups": None, **_AFFINE, "eps": 1e-5}
_INSTANCE: dict[str, Any] = {
    "running_mean": None,
    "running_var": None,
    **_AFFINE,
    "use_input_stats": True,
    "momentum": 0.1,
    "eps": 1e-5,
}


def _is_written_to_after(norm: Node) -> bool:
    input = norm.all_input_nodes[0]
    later = (describe(user) for user in input.users if user > norm)
    return any(call and call.input is input and (call.in_place or call.aliases) for call in later)


def _norm_of(node: Node) -> tuple[Any, ...] | None:
    """The op's first five arguments."""
    if node.target is F.group_norm and (a := bind(node, _GROUP)):
        groups = a["num_groups"]
        fits = type(groups) is int and groups > 0
    elif node.target is F.instance_norm and (a := bind(node, _INSTANCE)):
        groups = 0
        fits = a["use_input_stats"] is True and a["running_mean"] is a["running_var"] is None
        fits = fits and not _is_written_to_after(node)  # stock saves a copy of its input
    else:
        return None
    fits = fits and isinstance(a["input"], Node) and is_number(a["eps"]) and a["eps"] > 0
    return (a["input"], groups, a["weight"], a["bias"], float(a["eps"])) if fits else None


def fuse_sample_norms(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node._erased or (norm := _norm_of(node)) is None:
            continue
        last = node
        tail: tuple[Any, ...] = "none", (), None
        reader = next(iter(node.users)) if len(node.users) == 1 else None
        call = describe(reader) if reader else None
        if reader and call and call.kind is Kind.ACTIVATION and call.input is node:
            found = epilogue_activation(call) if follows_directly(node, reader) else None
            # Autocast would round PReLU's operands.
            if found and not (found[0] == "prelu" and torch._C._is_any_autocast_enabled()):
                last, tail = reader, (*found, call.args["weight"] if found[0] == "prelu" else None)
        with graph.inserting_before(last):
            fused = graph.call_function(sample_norm, (*norm, *tail))
        copy_source(node, fused)
        last.replace_all_uses_with(fused)
        for old in dict.fromkeys((last, node)):
            graph.erase_node(old)
