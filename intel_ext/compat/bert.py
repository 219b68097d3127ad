"""IPEX's `fast_bert`."""

from typing import Any

import torch

from ..optimize import optimize


def fast_bert(
    model: torch.nn.Module,
    dtype: torch.dtype = torch.float32,
    optimizer: torch.optim.Optimizer | None = None,
    unpad: bool = False,
) -> Any:
    """`optimize`, which needs no special case for BERT. `unpad` is its `skip_padding`."""
    if not isinstance(unpad, bool):
        raise TypeError(f"fast_bert: unpad must be True or False, but got {unpad!r}")
    if optimizer is None:
        return optimize(model, dtype, skip_padding=unpad)
    return optimize(model, optimizer, dtype, skip_padding=unpad)
