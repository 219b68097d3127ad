"""Moves the factor of a low-rank path, as in LoRA, from its wide end to its narrow middle.

No pass over the wide result is then left: an epilogue takes its sum with the base layer's.
"""

import operator

from torch.fx import Graph, Node

from .facts import copy_source
from .vocabulary import Kind, describe, is_number, stored_tensor

# A factor outside these could take the middle out of fp16's range.
_LEAST_FACTOR, _LARGEST_FACTOR = 1 / 16, 1


def _widens(layer: object) -> bool:
    call = describe(layer) if isinstance(layer, Node) and len(layer.users) == 1 else None
    if call is None or call.kind is not Kind.LINEAR or call.args["bias"] is not None:
        return False
    first = describe(call.input) if isinstance(call.input, Node) else None
    if first is None or first.kind is not Kind.LINEAR:
        return False
    weight = stored_tensor(call.args["weight"])
    if weight is None or weight.dim() != 2 or not weight.is_floating_point():
        return False
    outputs, inputs = weight.shape
    return type(outputs) is type(inputs) is int and 4 * inputs <= outputs


def scale_low_rank_paths(graph: Graph) -> None:
    for node in list(graph.nodes):
        call = describe(node)
        if call is None or call.kind is not Kind.MUL or not _widens(call.input):
            continue
        layer, factor = call.input, call.args["other"]
        if not layer.args or not is_number(factor):
            continue
        if _LEAST_FACTOR <= abs(factor) <= _LARGEST_FACTOR:
            with graph.inserting_before(layer):
                scaled = graph.call_function(operator.mul, (layer.args[0], factor))
            copy_source(node, scaled)
            layer.update_arg(0, scaled)
            node.replace_all_uses_with(layer)
            graph.erase_node(node)
