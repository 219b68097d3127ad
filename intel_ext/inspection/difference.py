"""How far one model's outputs are from another's."""

import dataclasses
import math
from collections.abc import Iterator, Mapping

import torch


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])


def relative_difference(actual: object, expected: object) -> float | None:
    """The largest error of any floating-point output, relative to that output's largest value.

    It is infinite if shapes differ or only one side is finite, and None if there is no such output.
    """
    pairs = list(zip(tensors_in(actual), tensors_in(expected), strict=False))
    errors = []
    for ours, theirs in pairs:
        if not theirs.is_floating_point() or theirs.is_nested or theirs.is_meta:
            continue
        finite = theirs.isfinite()
        if ours.shape != theirs.shape or not torch.equal(ours.isfinite(), finite):
            return math.inf
        reference = theirs[finite].double()
        error = (ours[finite].double() - reference).abs().max().item() if finite.any() else 0.0
        errors.append(error and error / max(reference.abs().max().item(), math.ulp(0)))
    return max(errors, default=None)


def relative_rms(actual: object, expected: object) -> float | None:
    """The largest of the floating-point outputs' RMS errors, each relative to its own RMS.

    It is infinite and None where `relative_difference` is.
    """
    errors = []
    for ours, theirs in zip(tensors_in(actual), tensors_in(expected), strict=False):
        if theirs.is_floating_point() and not theirs.is_nested:
            finite = theirs.isfinite()
            if ours.shape != theirs.shape or not torch.equal(ours.isfinite(), finite):
                return math.inf
            if not finite.all():
                ours, theirs = ours[finite], theirs[finite]
            error = torch.dist(ours.double(), theirs.double()).item()
            errors.append(error and error / max(theirs.double().norm().item(), math.ulp(0)))
    return max(errors, default=None)
