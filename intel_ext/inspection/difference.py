"""How far one model's outputs are from another's."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from inspect import ismodule

import numpy as np
import torch
from torch import Tensor


def tensors_in(value: object, holders: tuple[int, ...] = ()) -> Iterator[Tensor]:
    """A model's outputs. Numbers and arrays come as tensors, and a cache of keys is left out."""
    items: Iterable[object] = ()
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, np.ndarray) and value.dtype.kind == "f":
        yield torch.from_numpy(value.astype(float))
    elif _are_floats(value):
        yield torch.tensor(value, dtype=torch.float64)
    elif isinstance(value, Mapping):
        items = value.values()
    elif isinstance(value, tuple | list):
        items = value
    elif dataclasses.is_dataclass(value):
        items = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif not (callable(value) or ismodule(value) or hasattr(value, "get_seq_length")):
        # Such as a distribution. Its own numbers are settings or timings.
        items = [v for v in getattr(value, "__dict__", {}).values() if not _are_floats(v)]
    for item in items if id(value) not in holders else ():
        yield from tensors_in(item, (*holders, id(value)))


def _are_floats(value: object) -> bool:
    items = value if isinstance(value, tuple | list) and value else [value]
    return all(isinstance(item, float | np.floating) for item in items)


def _largest(
    measure: Callable[[Tensor, Tensor], float], actual: object, expected: object
) -> float | None:
    """Over the finite elements of each floating-point output."""
    errors, found, wanted = [], [*tensors_in(actual)], [*tensors_in(expected)]
    if len(found) != len(wanted):
        return math.inf
    for ours, theirs in zip(found, wanted, strict=True):
        if not theirs.is_floating_point() or theirs.is_nested or theirs.is_meta:
            continue
        finite = theirs.isfinite()
        if ours.shape != theirs.shape or not torch.equal(ours.isfinite(), finite):
            return math.inf
        if not finite.all():
            ours, theirs = ours[finite], theirs[finite]
        ours, theirs = ours.detach().double(), theirs.detach().double()
        errors.append(0.0 if torch.equal(ours, theirs) else measure(ours, theirs))
    return max(errors, default=None)


def _ratio(error: Tensor, size: Tensor) -> float:
    return error.item() / max(size.item(), math.ulp(0))


def relative_difference(actual: object, expected: object) -> float | None:
    """The largest error of any floating-point output, relative to that output's largest value.

    It is infinite if shapes differ or only one side is finite, and None if there is no such output.
    """
    return _largest(lambda a, b: _ratio((a - b).abs().max(), b.abs().max()), actual, expected)


def _rms(ours: Tensor, theirs: Tensor) -> float:
    # A vast constant, such as a suppressed logit, would hide any error.
    sizes = theirs.abs()
    counts = sizes <= 10 * torch.maximum(sizes, ours.abs()).where(ours != theirs, 0).max()
    return _ratio(torch.dist(ours, theirs), theirs.where(counts, 0).norm())


def relative_rms(actual: object, expected: object) -> float | None:
    """Likewise, the largest of the RMS errors, each relative to its output's RMS."""
    return _largest(_rms, actual, expected)
