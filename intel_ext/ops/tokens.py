"""Adding tokens to a cache of keys or values, in place where csrc/python/tokens.cpp can."""

import torch
from torch import Tensor

from .. import _C

# What may be done with the tokens that are held. Each is one more than the last.
READ = 0  # someone has just taken them, and may do so again: a room would only add a copy
UNREAD = 1  # they move into a room
IN_ROOM = 2  # the space behind them is the cache's own


def append_tokens(held: Tensor, added: Tensor, use: int) -> Tensor:
    """`torch.cat((held, added), -2)`."""
    may_grow = not torch.compiler.is_compiling() and _C.overrides_are_live()
    longer = _C.append_tokens(held, added, use) if may_grow else None
    return torch.cat((held, added), -2) if longer is None else longer


def own_copy(held: Tensor) -> Tensor:
    """Without the room around it. Tokens that need a gradient have none."""
    if held.requires_grad:
        return held
    with torch.inference_mode(held.is_inference()):
        return held.clone(memory_format=torch.contiguous_format)
