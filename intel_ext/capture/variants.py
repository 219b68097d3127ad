"""The plans of one block, and the choice among them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .. import _C
from .plan import Plan
from .tracer import Call
from .tracer.decline import STORES_STATE

# Of kinds of call, and of plans for each.
_MOST_KINDS = _MOST_VARIANTS = 8
_MOST_SHAPES = 64
# Tracing costs about as much as a few calls. A block whose attributes keep changing may be traced
# this often at once, earns another trace every 64 calls, and runs as stock in between.
_MOST_TRACES = 16
_TRACES_PER_CALL = 1 / 64
# After this many failed checks that wasted work, and that its inputs' shapes did not foretell, a
# block is taken to branch one way or another with each input.
_MOST_SURPRISES = 6

# A signature, the mode, and whether `jit.trace` runs, or None for a plan that is only assumed.
Key = tuple[tuple[Any, ...], bool, bool | None]


class Variants:
    """Its tables are replaced rather than changed, since other threads may be reading them."""

    def __init__(self) -> None:
        self._plans: dict[Key, tuple[Plan, ...]] = {}  # the likeliest first, and a refusal last
        self._by_shapes: dict[int, Plan] = {}  # where a check has failed
        self._traces: float = _MOST_TRACES
        self._surprises = 0
        self._first_refusal: str | None = None  # while a second trace is awaited, and then empty

    def __iter__(self) -> Iterator[Plan]:
        return (plan for plans in self._plans.values() for plan in plans)

    def last_signature(self) -> tuple[Any, ...] | None:
        return next((key[0] for key in reversed(self._plans) if key[2] is False), None)

    def find(
        self,
        module: nn.Module,
        key: Key,
        values: tuple[Any, ...] | None,
        failed: Sequence[Plan] = (),
    ) -> Plan | None:
        """Without `values`, whatever their kinds were."""
        if self._traces < _MOST_TRACES:
            self._traces += _TRACES_PER_CALL
        plans = self._plans.get(key, ())
        if (
            self._by_shapes
            and values
            and (known := self._by_shapes.get(_C.shapes_of(values))) in plans
        ):
            plans = (known, *plans)
        for plan in plans:
            fits = plan.kinds is None or values is None or plan.kinds == _C.kinds_of(values)
            if plan.grad_mode is not None and values is not None:
                fits = fits and plan.grad_mode == torch.is_grad_enabled()
            if fits and plan not in failed and _C.guards_hold(module, plan.guards, plan.seen):
                return plan
        return None

    def trace(
        self,
        module: nn.Module,
        key: Key,
        values: tuple[Any, ...],
        make: Callable[[nn.Module, Call], Plan],
    ) -> Plan | None:
        """The plan is not kept yet. None if the block has been traced too often."""
        # Those that are out of date would keep a child alive that has been replaced.
        current = {
            other: tuple(
                p
                for p in plans
                if _C.guards_hold(module, p.guards if other == key else p.tree, _C.Seen())
            )
            for other, plans in self._plans.items()
        }
        self._replace(current)
        if self._traces < 1:
            return None
        self._traces -= 1
        return make(module, Call(key[0], values, bool(key[2]), self._surprises < _MOST_SURPRISES))

    def keep(
        self,
        key: Key,
        plan: Plan,
        failed_on: tuple[Any, ...] | None = None,
        wasted_work: bool = False,
    ) -> None:
        """`failed_on` are the inputs that it took, if another plan's check failed on them."""
        if STORES_STATE in (plan.refusal or "") and self._first_refusal is None:
            self._first_refusal = plan.refusal  # a block may fill a cache on its first call alone
            return
        if self._first_refusal and plan.refusal not in (None, self._first_refusal):
            plan.refusal = f"{self._first_refusal}, and then {plan.refusal}"
        if self._first_refusal:
            self._first_refusal = ""
        plans = [plan, *(other for other in self._plans.get(key, ()) if other is not plan)]
        plans.sort(key=lambda each: each.refusal is not None)
        if failed_on is not None:
            shapes = _C.shapes_of(failed_on)
            is_dear = wasted_work and shapes in self._by_shapes
            self._surprises += is_dear or len(plans) > _MOST_VARIANTS
            self._by_shapes = dict([*self._by_shapes.items()][1 - _MOST_SHAPES :]) | {shapes: plan}
            if self._surprises >= _MOST_SURPRISES:
                plans = [each for each in plans if not each.has_checks]
        plan.is_kept = True
        others = [item for item in self._plans.items() if item[0] != key][1 - _MOST_KINDS :]
        self._replace(dict([*others, (key, tuple(plans[:_MOST_VARIANTS]))]))

    def _replace(self, plans: dict[Key, tuple[Plan, ...]]) -> None:
        self._plans = plans
        kept = set(self)
        self._by_shapes = {shapes: plan for shapes, plan in self._by_shapes.items() if plan in kept}
