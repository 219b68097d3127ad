"""What one fused node stands for: a layer or a norm in training mode, and its tail."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.fx import Node
from torch.fx.node import map_aggregate

from ..nn.fused import FusedConv, FusedLayer, FusedLinear
from ..ops.fused_call import FusedCall, Geometry, Policy, Tail
from ..ops.norm_call import NormCall
from ..ops.quantized_call import Form, QuantizedCall
from .facts import facts

# A fused node's arguments. A norm has its momentum and eps in place of `weight` and `bias`, and a
# quantized layer has a tuple for `weight`.
OPERANDS = (
    "input", "weight", "bias", "mean", "var", "norm_weight", "norm_bias", "before", "slope", "after"
)  # fmt: skip


@dataclass(frozen=True)
class Operand:
    """In a step's arguments: the value so far at 0, then the tail's tensors in operand order."""

    index: int


@dataclass
class Group:
    geometry: Geometry | None
    policy: Policy
    is_norm: bool = False
    form: Form | None = None  # of a quantized layer
    tail: Tail = field(default_factory=Tail)
    names: list[str] = field(default_factory=list)  # of the steps
    modules: list["weakref.ref[nn.Module] | None"] = field(default_factory=list)  # one per step
    stock_steps: list[tuple[Any, Any, Any]] = field(default_factory=list)  # target, args, kwargs
    fused: FusedLayer | None = None
    call: FusedCall | NormCall | None = None
    weight: Callable[[], Any] | None = None  # None if the model computes it on each call

    def build(self, node: Node) -> Callable[..., Any]:
        """Makes the module, once the other passes have settled the policy."""
        if self.is_norm:
            self.call = NormCall(self.tail, self.policy, _replay(self.stock_steps))
            return self.call.run
        if self.form:
            tail = _replay(self.stock_steps)
            self.call = QuantizedCall(self.geometry, self.tail, self.policy, tail, self.form)
            self.weight = facts(node.args[1][0]).read  # type: ignore[index,arg-type]
            return self.call.run
        readers = [
            facts(operand).read if isinstance(operand, Node) else (lambda: None)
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
                tuple(arguments), lambda a: known[a.index] if isinstance(a, Operand) else a
            )
            if isinstance(target, str):
                known[0] = getattr(args[0], target)(*args[1:], **kwargs)
            else:
                known[0] = target(*args, **kwargs)
        return known[0]

    return stock_tail
