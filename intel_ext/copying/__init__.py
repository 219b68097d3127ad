"""Copies a model so that the copy is independent and behaves as the original does, or refuses."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.optim import Optimizer

from ..reach import hook_tables, parts, weak_target, within_reach
from ..torchscript import copy_script
from . import hooks, tensors
from .rebinding import Rebinder
from .refusal import CopyRefused
from .untrained import watch_optimizers

Root = TypeVar("Root", bound=nn.Module | Optimizer)
Model = TypeVar("Model", bound=nn.Module)
Memo = dict[int, Any]  # as `copy.deepcopy` keeps it: each copy, by the id of its original

_OWNERS = (nn.Module, Tensor, Optimizer)


def _is(value: object, classes: Any) -> bool:
    return issubclass(type(value), classes)  # `isinstance` would see through a weak proxy


def copy_model(model: Model, memo: Memo, replaced: Mapping[nn.Module, nn.Module] = {}) -> Model:
    """The copy has each value of `replaced` in place of its key, with that one's hooks."""
    memo.update((id(old), new) for old, new in replaced.items())
    duplicate = faithful_copy(model, memo, replaced)
    own = {id(t) for t in (*model.modules(), *model.parameters())}
    for name, part in (*duplicate.named_modules(), *duplicate.named_parameters()):
        if id(part) in own:
            raise CopyRefused(f"a `__deepcopy__` shares {name or 'the model'!r} with the original")
    watch_optimizers(model, duplicate)
    return duplicate


def faithful_copy(root: Root, memo: Memo, replaced: Iterable[nn.Module] = ()) -> Root:
    own = parts(root, but=memo)
    owners: list[Any] = [*(part for part in own if _is(part, _OWNERS)), *replaced]
    # A copy that is made for inference may yet be trained.
    with torch.inference_mode(False), torch.enable_grad():
        try:
            tables = hooks.share(owners, memo)
            tensors.copy_those_that_share_memory([t for t in owners if _is(t, Tensor)], memo)
            for script in (owner for owner in owners if _is(owner, torch.jit.ScriptModule)):
                copy_script(script, memo)
            duplicate = copy.deepcopy(root, memo)
            for owner in owners:
                if id(owner) in memo:
                    _complete(owner, memo[id(owner)], memo)
        except CopyRefused:
            raise
        except (TypeError, RuntimeError) as error:
            raise CopyRefused(str(error)) from error

    rebinder = Rebinder(memo)
    new_tables = [memo[id(table)] for table in tables]
    for container in (*parts(duplicate, but=set(map(id, own))), *new_tables):
        rebinder.rebind_entries(container)
    _check_independent(duplicate, new_tables, memo)
    hooks.extend_handles(tables, memo)
    return duplicate


def _complete(original: Any, duplicate: Any, memo: Memo) -> None:
    """Adds what the classes of torch leave out of their own copies."""
    if isinstance(original, Tensor):
        tensors.complete(original, duplicate, memo)
    for name, table in hook_tables(original).items():
        if isinstance(original, Tensor):
            setattr(duplicate, name, memo[id(table)])
        else:
            vars(duplicate)[name] = memo[id(table)]
    if isinstance(original, Optimizer | GraphModule):
        for name in vars(original).keys() - vars(duplicate).keys():
            vars(duplicate)[name] = copy.deepcopy(vars(original)[name], memo)
    if isinstance(original, GraphModule):
        duplicate.training = original.training


def _check_independent(duplicate: object, tables: list[dict[int, Any]], memo: Memo) -> None:
    copies = {key: id(new) for key, new in memo.items() if _is(new, _OWNERS) and key != id(new)}
    ends = {*copies, *copies.values()}
    held = [*parts(duplicate), *(hook for table in tables for hook in table.values())]
    for value in {id(value): value for value in held}.values():
        is_code = callable(value) and not _is(value, nn.Module | type)
        if not (is_code or id(value) in copies or weak_target(value) is not None):
            continue
        for found in within_reach([value], ends):
            if id(found) in copies:
                name = getattr(value, "__qualname__", type(value).__name__)
                raise CopyRefused(
                    f"`{name}` would go on using the original's {type(found).__name__}"
                )
