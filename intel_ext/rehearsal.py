"""Calls a model and leaves no trace of the call."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only


def rehearse(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    note_seconds: Callable[[float], object] = lambda seconds: None,
) -> Any:
    """Inputs, buffers and the random state are as before, whatever mode the model is in."""
    args, kwargs = tree_map_only(torch.Tensor, lambda t: t.detach().clone(), (args, kwargs))
    saved = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and not nn.parameter.is_lazy(buffer)
    ]
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        try:
            start = time.perf_counter()
            result = model(*args, **kwargs)
            note_seconds(time.perf_counter() - start)
            return result
        finally:
            for module, name, buffer, before in saved:
                module._buffers[name] = buffer
                if buffer.layout == torch.strided and not torch.equal(buffer, before):
                    buffer.data = before
