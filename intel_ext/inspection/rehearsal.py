"""Calls a model and leaves no trace of the call."""

import copy
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils._pytree import tree_map, tree_map_only

from .snapshot import Snapshot


def _copy(argument: object) -> object:
    if isinstance(argument, torch.Tensor):
        return argument.detach().clone()
    try:
        return copy.deepcopy(argument)  # a cache of keys and values, say
    except (TypeError, RuntimeError):
        return argument  # and the snapshot holds it


def copied_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return tree_map(_copy, (args, kwargs))


def as_arguments(sample: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Of a call on a dict of keywords, a tuple or list of arguments, or one argument."""
    if isinstance(sample, Mapping):
        return (), dict(sample)
    return tuple(sample) if isinstance(sample, tuple | list) else (sample,), {}


def rehearse(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    note_seconds: Callable[[float], object] = lambda seconds: None,
    observers: Iterable[object] = (),
    within: AbstractContextManager[Any] | None = None,
) -> Any:
    """The arguments, the model, what its hooks fill and the random state stay as they were.

    `observers` are hooks that keep what they learn. `within` is entered around the call alone.
    """
    given = args, kwargs
    args, kwargs = copied_arguments(args, kwargs)
    # A lazy module's first call is meant to change it. It is kept as that leaves it.
    lazy = [
        m
        for m in model.modules()
        if isinstance(m, LazyModuleMixin) and hasattr(m, "_initialize_hook")
    ]
    snapshot = Snapshot(but=(*observers, *lazy))
    snapshot.add([model, given])
    with torch.no_grad(), ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        for device in snapshot.devices - {torch.device("cpu")}:
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        for module in lazy:
            stack.enter_context(module.register_forward_pre_hook(snapshot.add_initialized))
        with snapshot.restored():
            with within or nullcontext():
                start = time.perf_counter()
                result = model(*args, **kwargs)
                note_seconds(time.perf_counter() - start)
            return tree_map_only(torch.Tensor, torch.clone, result)  # it may be part of the state
