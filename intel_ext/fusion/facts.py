"""What is known of a node besides its target and arguments."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import CodeType
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.fx import Node

from ..ops.fused_call import Policy

if TYPE_CHECKING:
    from .group import Group

Frames = Sequence[tuple[CodeType, int]]  # with their lines, outermost first

_KEY = "intel_ext"  # in `Node.meta`, whose other entries are torch's


@dataclass(slots=True)
class Facts:
    # Where it comes from.
    module: "weakref.ref[nn.Module] | None" = None  # the innermost
    frames: Frames = ()  # of the traced code
    label: int = 0  # by which a program names it to the profiler
    left: str | None = None  # why it is in no group, if there is a particular reason

    # Of a `get_attr` node.
    read: Callable[[], Any] | None = None  # gives its tensor as it now is
    # A faster way to that: a dict (None for the root's `__dict__`) and a key.
    entry: tuple[Mapping[Any, Any] | None, Any] | None = None
    guard: Any = None  # the tracer's, on what it reads

    is_weight: bool = False  # a placeholder that stays the same from one call to the next
    callee: nn.Module | None = None  # of a `call_module` node
    may_be_none: bool = False  # its value, of which the tracer has no example
    policy: Policy | None = None  # that a captured call of our op came with

    # Of a fused node, which takes the values in `OPERANDS`.
    group: "Group | None" = None
    is_pooled: bool = False  # its input comes from a global pool, through nothing but groups


def facts(node: Node) -> Facts:
    found: Facts | None = node.meta.get(_KEY)
    if found is None:
        found = node.meta[_KEY] = Facts()
    return found


def copy_facts(old: Node, new: Node) -> None:
    """Gives `new` all that is known of `old`, torch's examples too."""
    new.meta.update(old.meta, **{_KEY: replace(facts(old))})


def copy_source(old: Node, new: Node) -> None:
    facts(new).module, facts(new).frames = facts(old).module, facts(old).frames


def drop_facts(node: Node) -> None:
    node.meta.pop(_KEY, None)
