"""Notices an optimizer that steps a model's original while the gradients go to its copy.

Tensors are known here by weak references to their storages: `torch.utils.swap_tensors` refuses a
tensor that has one itself.
"""

import functools
import weakref
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ...inspection.reach import plain_data


def _storage(tensor: Tensor | None) -> StorageWeakRef | None:
    data = plain_data(tensor)
    return None if data is None else StorageWeakRef(data.untyped_storage())


def _lies_in(tensor: Tensor, storage: StorageWeakRef | None) -> bool:
    own = _storage(tensor)
    return own is not None and storage is not None and own == storage


class _Gradient:
    """A parameter's, as it was when the copy was made."""

    def __init__(self, parameter: Tensor) -> None:
        self.storage = _storage(parameter.grad)
        self._version = self.storage and parameter.grad._version  # type: ignore[union-attr]

    def is_outdated_by(self, gradient: Tensor | None) -> bool:
        if gradient is None:
            return False
        return not _lies_in(gradient, self.storage) or gradient._version != self._version


@dataclass
class _Pair:
    name: str
    original: StorageWeakRef  # tells the parameter from a later one with its id
    originals_gradient: _Gradient
    copys_gradient: _Gradient
    was_stepped: bool = False


# By the id of each copy: the copy, and its pairs by the id of the original parameter.
_copies: dict[int, tuple["weakref.ref[nn.Module]", dict[int, _Pair]]] = {}


def _has_gradient(parameter: Tensor, pair: _Pair) -> bool:
    """One from before the copy is good for one step, or until `zero_grad` has cleared it."""
    gradient, before = parameter.grad, pair.originals_gradient
    if gradient is None or not _lies_in(gradient, before.storage):
        return gradient is not None
    return (not pair.was_stepped or before.is_outdated_by(gradient)) and bool(gradient.any())


def _check(stepped: list[tuple[Tensor, _Pair]], duplicate: nn.Module) -> None:
    if any(_has_gradient(parameter, pair) for parameter, pair in stepped):
        return
    copied = dict(duplicate.named_parameters(remove_duplicate=False))
    for parameter, pair in stepped:
        gradient = getattr(copied.get(pair.name), "grad", None)
        if pair.copys_gradient.is_outdated_by(gradient) and _lies_in(parameter, pair.original):
            raise RuntimeError(
                f"this optimizer trains nothing: it holds the original {pair.name!r}, and the "
                "gradients go to the copy that intel_ext made. Pass the optimizer, as in "
                "`model, optimizer = intel_ext.optimize(model, optimizer)`, and use what that "
                "returns; or build the optimizer from the returned model"
            )


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """After, since a closure computes the gradients during the step."""
    if torch.compiler.is_compiling():
        return
    for reference, pairs in list(_copies.values()):
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        stepped = [(p, pairs[id(p)]) for p in parameters if id(p) in pairs]
        if stepped and (duplicate := reference()) is not None:
            _check(stepped, duplicate)
            for _, pair in stepped:
                pair.was_stepped = True


@functools.cache
def _hook_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


def watch_optimizers(original: nn.Module, duplicate: nn.Module) -> None:
    copied = dict(duplicate.named_parameters(remove_duplicate=False))
    pairs = {
        id(parameter): _Pair(name, storage, _Gradient(parameter), _Gradient(copied[name]))
        for name, parameter in original.named_parameters()
        if name in copied and parameter.is_leaf and (storage := _storage(parameter))
    }
    # The original may itself be a copy, whose own original an optimizer holds.
    _, earlier = _copies.get(id(original), (None, {}))
    for first, pair in earlier.items():
        if pair.name in copied:
            pairs[first] = replace(pair, copys_gradient=_Gradient(copied[pair.name]))
    key = id(duplicate)
    _copies[key] = weakref.ref(duplicate, lambda _: _copies.pop(key, None)), pairs
    _hook_optimizers()
