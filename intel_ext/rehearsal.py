"""Calls a model and leaves no trace of the call."""

import copy
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map


def _copy(argument: object) -> object:
    if isinstance(argument, torch.Tensor):
        return argument.detach().clone()
    try:
        return copy.deepcopy(argument)  # a cache of keys and values, say
    except (TypeError, RuntimeError):
        return argument


@contextmanager
def _kept_as_it_is(module: nn.Module) -> Iterator[None]:
    attributes = dict(vars(module))
    contents = [(v, v.copy()) for v in attributes.values() if type(v) in (list, dict)]
    buffers = [(b, b.clone()) for b in module.buffers(recurse=False) if b.layout == torch.strided]
    try:
        yield
    finally:
        runner = {k: v for k, v in vars(module).items() if k == "_call_impl"}
        vars(module).clear()
        vars(module).update(attributes | runner)
        for container, before in contents:
            if isinstance(container, list):
                container[:] = before
            else:
                container.clear()
                container.update(before)
        for buffer, before in buffers:
            if buffer.is_meta or not torch.equal(buffer, before):
                buffer.data = before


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
) -> Any:
    """Arguments, attributes, buffers and the random state are as before, in any mode."""
    args, kwargs = tree_map(_copy, (args, kwargs))
    with torch.no_grad(), torch.random.fork_rng(devices=[]), ExitStack() as stack:
        for module in model.modules():
            # A lazy module's first call is meant to change it.
            if not isinstance(module, nn.modules.lazy.LazyModuleMixin):
                stack.enter_context(_kept_as_it_is(module))
        start = time.perf_counter()
        result = model(*args, **kwargs)
        note_seconds(time.perf_counter() - start)
        return result
