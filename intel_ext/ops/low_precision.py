"""What `dtype=` means for a module's whole call. csrc/ops/as_written.h has each layer's share."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from .. import _C


def _in_an_autocast_region(device: torch.device) -> bool:
    return torch.is_autocast_enabled(device.type) or _C.autocast_is_turned_off(device)


# As `torch.compiler.assume_constant_result` would, which imports Dynamo.
vars(_in_an_autocast_region)["_dynamo_marked_constant"] = True


def _has_narrow_tensor(values: Iterable[object]) -> bool:
    for value in values:
        if isinstance(value, torch.Tensor):
            if value.dtype in (torch.bfloat16, torch.float16):
                return True
        elif isinstance(value, tuple | list | dict) and _has_narrow_tensor(
            value.values() if isinstance(value, dict) else value
        ):
            return True
    return False


class LowPrecision:
    """Belongs to one module."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        self._dtype = dtype
        self._was_in_a_region = False

    def for_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> AbstractContextManager[Any]:
        """Autocast, if float32 weights are given inputs that stock takes only under autocast."""
        if self._dtype is not None and _has_narrow_tensor((*args, *kwargs.values())):
            for weight in module.parameters():
                if nn.parameter.is_lazy(weight) or weight.dim() < 2:
                    continue
                device = weight.device
                if weight.dtype != torch.float32 or device.type == "meta":
                    break
                if not _in_an_autocast_region(device):
                    return torch.autocast(device.type, self._dtype)
                break
        return nullcontext()

    def call(
        self, run: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any, *more: Any
    ) -> Any:
        """`run(module, args, kwargs, *more)`."""
        floor = earlier = _C.region_floor()
        if torch._C._current_autograd_node() is None:
            self._was_in_a_region = _C.autocast_depth() > 0
        elif earlier is None:
            # Checkpointing repeats the call, in regions of its own, and must get the same dtypes.
            floor = 0 if self._was_in_a_region else _C.autocast_depth()
        try:
            _C.set_region_floor(floor)
            with self.for_inputs(module, args, kwargs):
                return run(module, args, kwargs, *more)
        finally:
            _C.set_region_floor(earlier)
