"""How far one model's outputs are from another's."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from inspect import ismodule

import numpy as np
import torch
from torch import Tensor

_MOST_AXES = 32  # a list may hold itself


def _shape_of_floats(value: object, depth: int = 0) -> tuple[int, ...] | None:
    """None unless it is a float, or lists of them such as `tolist` gives."""
    if isinstance(value, float | np.floating):
        return ()
    if not isinstance(value, tuple | list) or not value or depth == _MOST_AXES:
        return None
    shape = _shape_of_floats(value[0], depth + 1)
    if shape is None or any(_shape_of_floats(item, depth + 1) != shape for item in value[1:]):
        return None
    return len(value), *shape


def _attributes(value: object) -> list[object]:
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if callable(value) or ismodule(value) or hasattr(type(value), "get_seq_length"):
        return []
    return [*getattr(value, "__dict__", {}).values()]  # of a distribution, say


def tensors_in(outputs: object, with_numbers: bool = False) -> Iterator[Tensor]:
    """A model's outputs, without a cache of keys. Arrays and lists of floats come as tensors.

    A single float among them may be a setting or a timing, and counts only `with_numbers`.
    """
    objects: set[int] = set()  # each is walked once

    def walk(value: object, holders: tuple[int, ...]) -> Iterator[Tensor]:
        items: Iterable[object] = ()
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, np.ndarray) and value.dtype.kind == "f":
            yield torch.from_numpy(value.astype(float))
        elif (shape := _shape_of_floats(value)) is not None:
            if shape or with_numbers or not holders:
                yield torch.tensor(value, dtype=torch.float64)
        elif isinstance(value, Mapping):
            items = value.values()
        elif isinstance(value, tuple | list):
            items = value
        elif id(value) not in objects:
            objects.add(id(value))
            items = _attributes(value)
        for item in items if id(value) not in holders else ():
            yield from walk(item, (*holders, id(value)))

    return walk(outputs, ())


def _largest(
    measure: Callable[[Tensor, Tensor], float],
    actual: object,
    expected: object,
    with_numbers: bool = False,
) -> float | None:
    """Over the finite elements of each floating-point output."""
    errors = []
    found, wanted = ([*tensors_in(side, with_numbers)] for side in (actual, expected))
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


def relative_rms(actual: object, expected: object, with_numbers: bool = False) -> float | None:
    """Likewise, the largest of the RMS errors, each relative to its output's RMS."""
    return _largest(_rms, actual, expected, with_numbers)
