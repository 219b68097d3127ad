"""Has activation checkpointing repeat a block with the plans that its forward pass used.

It tells saved tensors apart by their order alone, and each plan saves its own. Which plan fits may
have changed in between, as when a hook was there for the forward pass only.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from .plan import Plan

_CHOICES = "_intel_ext_choices"


def as_in_forward_pass(block: object, choose: Callable[[], Plan | None]) -> Plan | None:
    """`choose()`, unless this is a recomputation. Saved tensors must be hooked."""
    pack, _ = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return choose()
    # Torch has one record for each checkpointed call, which only its hooks know.
    known: Any = inspect.getclosurevars(inspect.unwrap(pack)).nonlocals
    if "frame" in known:
        plan = choose()
        vars(known["frame"]).setdefault(_CHOICES, defaultdict(list))[block].append(plan)
        return plan
    if "target_frame_ref" in known:
        choices = vars(known["target_frame_ref"]()).get(_CHOICES, {}).get(block, ())
        # Each recomputation has a hook of its own.
        found: Plan | None = next(
            vars(pack).setdefault(_CHOICES, {}).setdefault(block, iter(choices)), None
        )
        return found
    return None  # stock ops save the same either way
