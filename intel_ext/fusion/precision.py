"""Lets a result stay in bf16 or fp16 where nothing but our own ops can notice.

Without autocast, every other result has the dtype that stock gives it.
"""

from dataclasses import replace

from torch.fx import Graph, Node

from .groups import OPERANDS
from .vocabulary import Kind, describe

_KEEP_DTYPE = {
    Kind.ACTIVATION,
    Kind.ADD,
    Kind.MUL,
    Kind.DROPOUT,
    Kind.FOLLOWER,
    Kind.VIEW,
    Kind.PERMUTE,
    Kind.NORM,
}


def _tolerates(user: Node, value: Node, narrow: set[Node]) -> bool:
    if "group" in user.meta:
        places = {name for name, arg in zip(OPERANDS, user.args, strict=True) if arg is value}
        return places <= {"input", "before", "after"}
    call = describe(user)
    if call is None:
        return False
    if call.kind in (Kind.RANK, Kind.SHAPE):
        return True
    # PReLU wants its input in its weight's dtype, and `view(dtype)` reinterprets bits.
    refuses = call.name == "prelu" or (call.name == "view" and len(user.args) < 3)
    if call.kind is Kind.NORM and call.input is not value:
        return False
    return (call.kind in _KEEP_DTYPE or call.name == "mean") and not refuses and user in narrow


def keep_narrow(graph: Graph) -> None:
    narrow: set[Node] = set()
    for node in reversed(graph.nodes):
        if all(_tolerates(user, node, narrow) for user in node.users):
            narrow.add(node)
            if group := node.meta.get("group"):
                group.policy = replace(group.policy, narrow=True)
