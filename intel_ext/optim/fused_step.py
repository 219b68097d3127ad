"""Has SGD, Adam, AdamW and Adagrad update each parameter in one pass over memory.

Their `step` asks `_init_group`, which is private to torch, to list each group's tensors. A stand-in
on the instance makes the update there and lists none, so the optimizer's class, groups, hooks and
`state_dict` stay stock's.
"""

import sys
import weakref
from typing import Any

import torch
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from .. import _C

Group = dict[str, Any]


def _has_users_choice(group: Group) -> bool:
    is_chosen = group["fused"] is not None or group["foreach"] is not None
    return bool(is_chosen or group["differentiable"] or group.get("capturable"))


class _Updater:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)

    def __call__(self, group: Group, *lists: list[Any]) -> Any:
        caller = sys._getframe(1)
        in_step = caller.f_code.co_name == "step"  # Dynamo calls it too, while it compiles
        # A shallow copy of the optimizer's `__dict__` has this too.
        optimizer: Any = (in_step and caller.f_locals.get("self")) or self._optimizer()
        kind = type(optimizer)
        if not in_step or _has_users_choice(group):
            return kind._init_group(optimizer, group, *lists)
        if not _C.fused_update(kind.__name__, group, optimizer.state, False):
            flags = kind._init_group(optimizer, group, *lists)  # which makes any state but SGD's
            if not _first_update(optimizer, group, lists[0]):
                return flags
            for listed in lists:
                listed.clear()
        return (False, False) if kind is Adagrad else False  # nothing is sparse or complex


def _first_update(optimizer: Optimizer, group: Group, parameters: list[torch.Tensor]) -> bool:
    kind, state = type(optimizer), optimizer.state
    if kind is not SGD:
        return _C.fused_update(kind.__name__, group, state, False)
    # Its kernel starts the momentum of all parameters, or of none.
    if not group["momentum"] or any(state.get(p) or not p.is_cpu for p in parameters):
        return False
    fresh = {p: {"momentum_buffer": torch.empty_like(p)} for p in parameters}
    if is_made := _C.fused_update("SGD", group, fresh, True):
        state.update(fresh)
    return is_made


def set_fused_step(optimizer: Optimizer, enabled: bool) -> None:
    # accelerate and Lightning wrap the optimizer that steps.
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        if inner is optimizer:
            break
        optimizer = inner
    if isinstance(vars(optimizer).get("_init_group"), _Updater):
        del vars(optimizer)["_init_group"]
    if enabled and type(optimizer) in (SGD, Adam, AdamW, Adagrad):
        vars(optimizer).setdefault("_init_group", _Updater(optimizer))
