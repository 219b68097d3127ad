"""Copies an optimizer along with its model."""

import copy
import functools
import gc
import weakref
from collections import OrderedDict
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


def check_belongs(optimizer: Optimizer, model: nn.Module) -> None:
    ours = set(map(id, model.parameters()))
    if not any(id(p) in ours for group in optimizer.param_groups for p in group["params"]):
        raise ValueError(
            "optimize: the optimizer holds none of the model's parameters; "
            "build it from model.parameters()"
        )


def copy_optimizer(optimizer: Optimizer, memo: dict[int, Any]) -> Optimizer:
    """`memo` is the one that copied the model. Schedulers move over to the copy."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            # One from outside the model, a loss's say, must stay the tensor that is in use.
            memo.setdefault(id(parameter), parameter)
    duplicate = copy.deepcopy(optimizer, memo)

    # An optimizer's own deepcopy keeps only its defaults, state and groups.
    for name, value in vars(optimizer).items():
        if name.startswith("_optimizer_") and name.endswith("_hooks"):
            vars(duplicate)[name] = OrderedDict(value)
        elif name not in vars(duplicate) and name != "step":
            vars(duplicate)[name] = copy.deepcopy(value, memo)
    _move_schedulers(optimizer, duplicate)
    return duplicate


def _move_schedulers(old: Optimizer, new: Optimizer) -> None:
    # An optimizer does not know its schedulers, so they are looked for.
    schedulers = [
        thing
        for thing in gc.get_objects()
        if issubclass(type(thing), LRScheduler) and vars(thing).get("optimizer") is old
    ]
    for scheduler in schedulers:
        scheduler.optimizer = new
    if not hasattr(old.step, "_wrapped_by_lr_sched"):
        return

    # Schedulers warn unless `step` carries this mark and records that it ran.
    reference = weakref.ref(new)
    class_step = type(new).step

    @functools.wraps(class_step)
    def step(*args: Any, **kwargs: Any) -> Any:
        optimizer: Any = reference()
        optimizer._opt_called = True
        return class_step(optimizer, *args, **kwargs)

    vars(step)["_wrapped_by_lr_sched"] = True
    vars(new)["step"] = step
