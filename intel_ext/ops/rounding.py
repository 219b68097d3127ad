"""Rounds a float weight to levels and scales, in the form that the kernels read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

# As in csrc/cpu/quantized.h.
PANEL_OUTPUTS = 16
BLOCK_INPUTS = 32

# Of a weight at a time: with their temporaries they stay in the cache, and memory stays flat.
_ELEMENTS_AT_ONCE = 1 << 17
LEAST_SCALE = 1e-30
# How many steps of a 4-bit grid a group's range is tried at. Above 15, its extremes are clipped.
_SPANS = (15.0, 14.5, 15.3, 15.6, 16.0, 16.5)


@dataclass(frozen=True)
class RoundedWeight:
    levels: Tensor
    scale: Tensor
    zero: Tensor | None
    error: float  # RMS, relative to the weight's


def _keep_sums(levels: Tensor, exact: Tensor) -> None:
    """Rounds the closest calls the other way, until each filter's errors, along axis 1, cancel.

    Neighbouring pixels are alike, so it is mostly their sum that counts.
    """
    missed = exact - levels
    owed = missed.sum(1, keepdim=True).round()
    ranks = (missed * owed.sign()).argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    levels += owed.sign() * (ranks < owed.abs())


# These three give the levels, the scales, the zeros, and the weight that those stand for.


def _by_output(weight: Tensor, taps: int, channels: int) -> tuple[Tensor, Tensor, None, Tensor]:
    """Leaves the headroom that csrc/cpu/quantized.h describes, which costs up to 2 bits."""
    fours = weight.unflatten(1, (-1, 2, 2, 2))  # of each eight: quad, pair, element
    sums = [side.clamp(min=0).sum((2, 4)).amax((1, 2)) for side in (fours, -fours)]
    # Rounding adds under 1 to each of the four.
    scale = (torch.maximum(*sums) / 124).clamp(min=LEAST_SCALE)
    exact = weight / scale[:, None]
    levels = exact.round()
    if taps > 1:
        _keep_sums(*(t[:, : taps * channels].unflatten(1, (taps, -1)) for t in (levels, exact)))
    return levels, scale, None, levels * scale[:, None]


def _eight_bits(groups: Tensor) -> tuple[Tensor, Tensor, None, Tensor]:
    # The factor keeps rounding to bf16 from lowering the scale.
    peak = groups.abs().amax(2, keepdim=True)
    scale = (peak * ((1 + 2**-8) / 127)).clamp(min=LEAST_SCALE).bfloat16()
    levels = (groups / scale).round()
    return levels, scale, None, levels * scale


def _four_bits(groups: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    middle, width = low / 2 + high / 2, high / 2 - low / 2

    def levels_on(scale: Tensor, zero: Tensor) -> Tensor:
        return torch.addcdiv(zero, groups, scale).round_().clamp_(0, 15)

    errors, scales, zeros = [], [], []
    for span in _SPANS:
        scale = (width * (2 / span)).clamp(min=LEAST_SCALE).bfloat16().float()
        zero = (7.5 - middle / scale).round().clamp(0, 15)
        missed = levels_on(scale, zero).sub_(zero).mul_(scale).sub_(groups)
        errors.append(torch.linalg.vector_norm(missed, dim=2, keepdim=True))
        scales.append(scale)
        zeros.append(zero)
    best = torch.cat(errors, 2).argmin(2, keepdim=True)
    scale, zero = (torch.cat(tried, 2).gather(2, best) for tried in (scales, zeros))
    levels = levels_on(scale, zero)
    return levels, scale.bfloat16(), zero.to(torch.uint8), (levels - zero) * scale


def in_panels(by_output: Tensor) -> Tensor:
    """[output][x]... as [panel][x][output]..."""
    return torch.unflatten(by_output, 0, (-1, PANEL_OUTPUTS)).transpose(1, 2)


def stored_levels(levels: Tensor, bits: int) -> Tensor:
    """Of int8 [output][input], in whole panels and blocks."""
    quads = torch.unflatten(levels, 1, (-1, 4))
    if bits == 4:
        quads = quads.view(torch.uint8)
        quads = quads[:, 0::2] | quads[:, 1::2] << 4
    return in_panels(quads)


def round_weight(weight: Tensor, bits: int, group_size: int, groups: int = 1) -> RoundedWeight:
    """`group_size` is 0 for a scale for each output, and `groups` a convolution's, or a stack's
    matrices."""
    matrix = weight.detach().movedim(1, -1).flatten(1)
    inputs = matrix.shape[1]
    padded = inputs + -inputs % BLOCK_INPUTS
    rows = max(1, _ELEMENTS_AT_ONCE // (padded * PANEL_OUTPUTS)) * PANEL_OUTPUTS
    size = min(group_size, padded)
    rounder: Callable[[Tensor], tuple[Tensor, Tensor, Tensor | None, Tensor]]
    rounder = _four_bits if bits == 4 else _eight_bits
    if not group_size:
        rounder = partial(_by_output, taps=inputs // weight.shape[1], channels=weight.shape[1])
    # Filled in place: results kept among each piece's temporaries would scatter the heap.
    stored: list[Tensor] = []
    panels, done = groups * -(-len(matrix) // (groups * PANEL_OUTPUTS)), [0, 0, 0]
    missed = total = 0.0
    for piece in (piece for group in matrix.chunk(groups) for piece in group.split(rows)):
        sides = 0, -inputs % size if size else padded - inputs, 0, -len(piece) % PANEL_OUTPUTS
        exact = F.pad(piece.float(), sides).contiguous()
        if group_size:
            exact = exact.unflatten(1, (-1, size))
        level, scale, zero, rounded = rounder(exact)
        missed += float(torch.dist(rounded, exact)) ** 2
        total += float(exact.norm()) ** 2

        parts = [stored_levels(level.flatten(1)[:, :padded].to(torch.int8), bits)]
        parts.append(in_panels(scale.squeeze(2)) if group_size else scale[: len(piece)])
        parts += [] if zero is None else [in_panels(zero.squeeze(2))]
        stored = stored or [
            part.new_empty(panels if part.dim() > 1 else len(matrix), *part.shape[1:])
            for part in parts
        ]
        for index, part in enumerate(parts):
            stored[index].narrow(0, done[index], len(part)).copy_(part)
            done[index] += len(part)
    error = (missed / total) ** 0.5 if total else 0.0
    return RoundedWeight(stored[0], stored[1], stored[2] if bits == 4 else None, error)
