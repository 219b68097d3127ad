"""Cuts a call's arguments into shares of its batch, and joins the results of those shares."""

import copy
import dataclasses
import enum
import itertools
import numbers
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

UNSAID = ...  # the hint of whatever the user's hint leaves out
# These hold nothing of a sample's.
_SETTINGS = (
    *(type(None), bool, str, bytes, enum.Enum, type, torch.dtype, torch.device),
    *(types.FunctionType, types.BuiltinFunctionType),
)

Place = tuple[Any, ...]  # the keys that lead to a part of a result


class InDoubt(Exception):
    """An argument may or may not have an entry for each sample."""


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return isinstance(value, (Tensor, numpy.ndarray) if numpy else Tensor) and value.ndim > 0


def _opened(value: Any) -> tuple[dict[Any, Any], Callable[[Sequence[Any]], Any]] | None:
    """A container's items by their keys, and what builds its like from other items."""
    items, kind = tree_flatten(value, is_leaf=lambda item: item is not value)
    if not kind.is_leaf():
        keys = value if isinstance(value, Mapping) else range(len(items))
        return dict(zip(keys, items, strict=True)), lambda new: tree_unflatten(new, kind)
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return None
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    fields |= getattr(value, "__dict__", {})

    def build(new: Sequence[Any]) -> Any:
        result = copy.copy(value)
        for name, item in zip(fields, new, strict=True):
            object.__setattr__(result, name, item)  # it may be frozen
        return result

    return fields, build


def _is_nested(hint: Any) -> bool:
    return not (hint is None or hint is UNSAID or isinstance(hint, int))


def _hint_of(key: Any, hint: Any) -> Any:
    """An axis given for a container applies to all that it holds."""
    if not _is_nested(hint):
        return hint
    return (hint if isinstance(hint, Mapping) else dict(enumerate(hint))).get(key, UNSAID)


def _check_fit(value: Any, hint: Any) -> None:
    is_keyed = isinstance(value, Mapping) or dataclasses.is_dataclass(value)
    is_ordered = isinstance(value, tuple | list) and isinstance(hint, tuple | list)
    if _is_nested(hint) and not is_ordered and not (is_keyed and isinstance(hint, Mapping)):
        raise ValueError(
            f"MultiStreamModule: the hint {hint!r} does not fit a {type(value).__name__}"
        )


def batch_sizes(value: Any, hint: Any) -> Iterator[int]:
    """The length of each tensor along the axis that it is to be split on."""
    _check_fit(value, hint)
    if opened := _opened(value):
        for key, item in opened[0].items():
            yield from batch_sizes(item, _hint_of(key, hint))
    elif isinstance(hint, int) and isinstance(value, Tensor) and value.ndim:
        yield value.size(hint)


def split(items: Mapping[Any, Any], hint: Any, shares: Sequence[int]) -> list[list[Any]]:
    """The values of `items`, for each share."""
    columns = [
        _split(item, _hint_of(key, hint), _is_nested(hint), shares) for key, item in items.items()
    ]
    return [[column[index] for column in columns] for index in range(len(shares))]


def _split(value: Any, hint: Any, hint_is_its_own: bool, shares: Sequence[int]) -> Sequence[Any]:
    batch = sum(shares)
    spans = list(itertools.pairwise(itertools.accumulate(shares, initial=0)))
    has_axis = isinstance(hint, int)
    if hint is None or isinstance(value, (*_SETTINGS, numbers.Number)):
        return [value] * len(shares)
    if has_axis and isinstance(value, Tensor) and value.ndim:
        return [value.narrow(hint, start, end - start) for start, end in spans]
    if _is_array(value) or isinstance(value, Tensor):
        if has_axis and hint_is_its_own and value.ndim and value.shape[hint] == batch:
            return [value.take(range(start, end), hint) for start, end in spans]
        if batch in value.shape:
            raise InDoubt
        return [value] * len(shares)
    if not (opened := _opened(value)):
        raise InDoubt
    items, build = opened
    if len(items) == batch and not _is_nested(hint):
        is_listed = hint == 0 and hint_is_its_own and type(value) in (list, tuple)
        if not is_listed or list(batch_sizes(value, 0)):
            raise InDoubt
        return [value[start:end] for start, end in spans]
    return [build(own) for own in split(items, hint, shares)]


@dataclasses.dataclass
class Joining:
    """Joins the results of one call.

    Only shares of unequal sizes show whether a list has an entry for each sample or a fixed length.
    They leave the places of the first kind in `per_sample`, for later calls with equal shares.
    """

    shares: Sequence[int]
    per_sample: set[Place]

    def join(self, parts: Sequence[Any], hint: Any, place: Place = ()) -> Any:
        first = parts[0]
        _check_fit(first, hint)
        are_one = all(part is first for part in parts)
        if hint is None or (hint is UNSAID and _is_array(first) and are_one):
            return first
        if any(type(part) is not type(first) for part in parts):
            raise _refusal(place, "is not of one type in all streams")
        if _is_array(first):
            return self._concatenated(parts, hint, place)
        if type(first) in (list, tuple) and not _is_nested(hint):
            fits = list(map(len, parts)) == list(self.shares)
            if fits and (len(set(self.shares)) > 1 or place in self.per_sample):
                self.per_sample.add(place)
                return type(first)(itertools.chain(*parts))
        if opened := [each for each in map(_opened, parts) if each]:
            items, build = opened[0]
            if any(others.keys() != items.keys() for others, _ in opened):
                raise _refusal(place, "has neither one entry a sample, nor the same in all streams")
            columns = {key: [others[key] for others, _ in opened] for key in items}
            return build([self.join(c, _hint_of(k, hint), (*place, k)) for k, c in columns.items()])
        # Equal numbers prove nothing: they may be counts, which would have to be added.
        if isinstance(first, _SETTINGS) and all(part == first for part in parts):
            return first
        raise _refusal(place, f"(of type {type(first).__name__}) has no axis to join along")

    def _concatenated(self, parts: Sequence[Any], hint: Any, place: Place) -> Any:
        shapes = [tuple(part.shape) for part in parts]
        if hint is UNSAID and [shape[:1] for shape in shapes] != [(n,) for n in self.shares]:
            raise _refusal(place, f"has shapes {shapes} for {list(self.shares)} samples")
        library = torch if isinstance(parts[0], Tensor) else sys.modules["numpy"]
        try:
            return library.concatenate(parts, 0 if hint is UNSAID else hint)
        except (RuntimeError, ValueError, IndexError) as error:
            raise _refusal(place, f"has shapes {shapes}, which cannot be joined") from error


def _refusal(place: Place, fault: str) -> ValueError:
    name = "result" + "".join(f"[{key!r}]" for key in place)
    return ValueError(
        f"MultiStreamModule: {name} {fault}. Give output_concat_hint its batch axis, or None if "
        "it does not depend on the batch; concat_output=False gives each stream's own results"
    )
