"""Copies an optimizer along with its model."""

import gc
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ...inspection.reach import own_dict
from . import faithful_copy
from .refusal import CopyRefused


def check_belongs(optimizer: Optimizer, model: nn.Module) -> None:
    ours = set(map(id, model.parameters()))
    if not any(id(p) in ours for group in optimizer.param_groups for p in group["params"]):
        raise ValueError(
            "optimize: the optimizer holds none of the model's parameters; "
            "build it from model.parameters()"
        )


def copy_optimizer(optimizer: Optimizer, memo: dict[int, Any]) -> Optimizer:
    """`memo` is the one that copied the model. Torch's schedulers move over to the copy."""
    # An optimizer does not know its schedulers, so they are looked for.
    schedulers = [
        thing
        for thing in gc.get_objects()
        if any("step" in vars(cls) for cls in type(thing).__mro__)
        and own_dict(thing).get("optimizer") is optimizer
        and id(thing) not in memo
    ]
    for scheduler in schedulers:
        if not isinstance(scheduler, LRScheduler):
            raise CopyRefused(f"a {type(scheduler).__name__} would go on driving the old optimizer")
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            # One from outside the model, a loss's say, must stay the tensor that is in use.
            memo.setdefault(id(parameter), parameter)
    duplicate = faithful_copy(optimizer, memo)
    for scheduler in schedulers:
        scheduler.optimizer = duplicate
    return duplicate
