"""Copies a model so that the copy is independent and behaves as the original does, or refuses."""

import copy
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ... import _C
from ...inspection.reach import hook_tables, own_dict, parts, weak_target, within_reach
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


def _by_name(root: object) -> dict[str, Any]:
    if not isinstance(root, nn.Module):
        return {}
    kinds = root.named_modules, root.named_parameters
    return {name: part for named in kinds for name, part in named(remove_duplicate=False)}


def check_not_shared(model: nn.Module) -> None:
    for name, p in model.named_parameters():
        if _C.is_plain_tensor(p) and p.is_cpu and p.requires_grad and p.is_shared():
            raise CopyRefused(f"{name!r} is in shared memory, where other processes may train it")


def copy_model(model: Model, memo: Memo, replaced: Mapping[nn.Module, nn.Module] = {}) -> Model:
    """The copy has each value of `replaced` in place of its key, with that one's hooks."""
    memo.update((id(old), new) for old, new in replaced.items())
    duplicate = faithful_copy(model, memo, replaced)
    own = set(map(id, _by_name(model).values()))
    new = _by_name(duplicate)
    for name, part in new.items():
        if id(part) in own:
            raise CopyRefused(f"a `__deepcopy__` shares {name or 'the model'!r} with the original")
    for name, old in model.named_modules():
        if old in replaced and new.get(name) is not replaced[old]:
            raise CopyRefused(f"a `__deepcopy__` builds {name!r} anew")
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
            for graph in (g for g in owners if _is(g, GraphModule) and id(g) in memo):
                _undo_rebuilding(graph, memo)
            # A `__deepcopy__` may make a module's parts without telling `memo`.
            new = _by_name(duplicate)
            for name, old in _by_name(root).items():
                memo.setdefault(id(old), new.get(name, old))
            for owner in owners:
                if memo.get(id(owner), owner) is not owner:
                    _complete(owner, memo[id(owner)], memo)
        except CopyRefused:
            raise
        except (TypeError, RuntimeError) as error:
            raise CopyRefused(str(error)) from error

    rebinder = Rebinder(memo)
    new_tables = [memo[id(table)] for table in tables]
    for container in (*parts(duplicate, but=set(map(id, own))), *new_tables):
        rebinder.rebind_entries(container)
    keys = [key for key, new in memo.items() if _is(new, _OWNERS)]
    _check_independent(parts(duplicate), keys, memo)
    # A hook is shared, so it would also go on filling a list that the copy has its own of.
    shared = [hook for table in new_tables for hook in table.values()]
    _check_independent(shared, [*keys, *map(id, filter(_has_state, own))], memo)
    hooks.extend_handles(tables, memo)
    return duplicate


def _undo_rebuilding(original: GraphModule, memo: Memo) -> None:
    """Its copy has only what the graph names, in new containers, and may run another graph."""
    duplicate: GraphModule = memo[id(original)]
    vars(duplicate).update(copy.deepcopy(vars(original), memo))
    duplicate.graph = duplicate._graph  # which generates its code


def _complete(original: Any, duplicate: Any, memo: Memo) -> None:
    """Adds what the classes of torch leave out of their own copies."""
    if isinstance(original, Tensor):
        tensors.complete(original, duplicate, memo)
    for name, table in hook_tables(original).items():
        if isinstance(original, Tensor):
            setattr(duplicate, name, memo[id(table)])
        else:
            vars(duplicate)[name] = memo[id(table)]
    if isinstance(original, Optimizer):
        for name in vars(original).keys() - vars(duplicate).keys():
            vars(duplicate)[name] = copy.deepcopy(vars(original)[name], memo)
    if isinstance(original, nn.Module) and "training" in vars(original):
        duplicate.training = original.training
    if isinstance(original, DistributedDataParallel):
        listed, duplicate._comm_hooks = duplicate._comm_hooks, []
        for hook, state in listed:
            duplicate.register_comm_hook(state, hook)


def _has_state(value: object) -> bool:
    is_container = _is(value, list | dict | set | deque)
    return is_container or bool(own_dict(value) and not callable(value))


def _check_independent(held: Iterable[Any], keys: Iterable[int], memo: Memo) -> None:
    """Nothing in `held`, which the copy has, may lead to an original with one of those ids."""
    copies = {key: id(memo[key]) for key in keys if key in memo and key != id(memo[key])}
    ends = {*copies, *copies.values()}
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
