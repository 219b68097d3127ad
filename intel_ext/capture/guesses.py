"""Guesses at what traced code asks about shapes: the way that a branch goes, or a shape's length.

Tracing sees no tensors. So the graph checks each guess as it runs, a wrong one is remembered for
that place in the code, and the call starts again. That is sound only while nothing in the graph has
had an effect.
"""

import operator
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from ..fusion.vocabulary import Kind, describe, spell_check, unpack

Site = tuple[str, int, str, int]

_MOST_SITES = 4096
_last_seen: dict[Site, int] = {}

_OPERATORS = "getitem add sub mul floordiv truediv mod neg eq ne lt le gt ge"
_ARITHMETIC = {unpack, *(getattr(operator, name) for name in _OPERATORS.split())}
# Besides the vocabulary's ops that are not in place.
_WITHOUT_EFFECTS = {
    unpack,
    *("contiguous", "unbind", "chunk", "split", "softmax", "matmul", "to", "float", "type_as"),
    *(getattr, operator.matmul, operator.neg, torch.matmul, torch.bmm, torch.addmm, F.softmax),
    *("pow", torch.pow, torch.rsqrt),
}


class WrongGuess(Exception):
    pass


def site_of(frame: FrameType) -> Site:
    code = frame.f_code
    return code.co_filename, code.co_firstlineno, code.co_name, frame.f_lasti


def guess(site: Site, usual: int) -> int:
    return _last_seen.get(site, usual)


def _confirm(actual: int, site: Site, expected: int) -> None:
    if actual != expected:
        if len(_last_seen) >= _MOST_SITES:
            _last_seen.clear()
        _last_seen[site] = actual
        raise WrongGuess


@spell_check
def confirm_truth(condition: object, site: Site, expected: int) -> None:
    _confirm(bool(condition), site, expected)


@spell_check
def confirm_length(sizes: Any, site: Site, expected: int) -> None:
    _confirm(len(sizes), site, expected)


def is_about_shapes(node: Node) -> bool:
    """Whether it is computed from nothing but sizes, and numbers that the block was given."""
    if "about_shapes" not in node.meta:
        call = describe(node)
        node.meta["about_shapes"] = (call is not None and call.kind in (Kind.SHAPE, Kind.RANK)) or (
            node.target in _ARITHMETIC and all(map(is_about_shapes, node.all_input_nodes))
        )
    return bool(node.meta["about_shapes"])


def known_length(node: Node) -> int | None:
    """Of a shape, or a slice of one, if no guess is needed."""
    whole, *rest = node.args or (None,)
    if not isinstance(whole, Node):
        return None
    if node.target is getattr and rest == ["shape"]:
        return whole.meta.get("rank")
    if (
        node.target is operator.getitem
        and type(rest[0]) is slice
        and node.all_input_nodes == [whole]
    ):
        length = known_length(whole)
        return None if length is None else len(range(length)[rest[0]])
    return None


def has_no_effect(node: Node) -> bool:
    if node.op in ("placeholder", "get_attr") or "is_pure" in node.meta or is_about_shapes(node):
        return True
    if node.target is F.scaled_dot_product_attention:
        return len(node.args) < 5 and not node.kwargs.get("dropout_p")
    if call := describe(node):
        return not call.in_place and call.kind is not Kind.BATCH_NORM
    return node.target in _WITHOUT_EFFECTS and "out" not in node.kwargs
