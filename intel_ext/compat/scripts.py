"""The small things that IPEX's scripts call on their way to a model."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .. import _C
from .._version import __version__

_log = logging.getLogger("intel_ext")


def version() -> None:
    print(f"intel_ext {__version__}, torch {torch.__version__}, kernels for {_C.active_target()}")


def set_logging_level(level: int | str) -> None:
    """Of the logger "intel_ext", which has the notices about switches that mean nothing here."""
    _log.setLevel(level)


@contextmanager
def OnDevice(dtype: torch.dtype, device: Any = "meta", enabled: bool = True) -> Iterator[None]:
    """New tensors get this device, and new floats this dtype, which is the whole process's."""
    before = torch.get_default_dtype()
    if not enabled:
        yield
        return
    try:
        torch.set_default_dtype(dtype)
        with torch.device(device):
            yield
    finally:
        torch.set_default_dtype(before)


def set_optimized_model_for_generation(
    model: nn.Module, optimized_model: nn.Module, first_token_optimized_model: object = None
) -> nn.Module:
    """Has `model.generate` run the optimized model, which makes the first token too."""
    if not hasattr(optimized_model, "generate"):
        raise TypeError(
            "_set_optimized_model_for_generation: expected the model that llm.optimize returned, "
            f"but got a {type(optimized_model).__name__}. No trace is needed"
        )
    if optimized_model is not model:
        vars(model)["generate"] = optimized_model.generate
    return model


def _idle_switch(name: str) -> Any:
    return lambda: _log.warning("intel_ext: %s() means nothing here, and is ignored", name)


for _what in ("jit_linear_repack", "jit_concat_linear"):
    for _name in (f"enable_{_what}", f"disable_{_what}"):
        setattr(_C, _name, _idle_switch(_name))
