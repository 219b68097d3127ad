"""One spelling of autocast for every device, and the one that torch dropped for xpu."""

import sys
from types import ModuleType

import torch

from .nn.fused import check_dtype


def autocast(
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.bfloat16,
    enabled: bool = True,
    cache_enabled: bool | None = None,
) -> torch.autocast:
    """`torch.autocast`, which is off for float32, and raises where torch would only warn."""
    kind = torch.device(device).type
    enabled = enabled and check_dtype("autocast", dtype) is not None
    if not torch.amp.is_autocast_available(kind):
        raise ValueError(f"autocast: torch has no autocast for the device '{kind}'")
    backend = torch.get_device_module(kind)
    if not backend.is_available():
        raise RuntimeError(f"autocast: the device '{kind}' is not available on this machine")
    has_bf16 = getattr(backend, "is_bf16_supported", lambda: True)
    if enabled and dtype == torch.bfloat16 and not has_bf16():
        raise RuntimeError(f"autocast: this '{kind}' device does not support {dtype}")
    return torch.autocast(kind, dtype if enabled else None, enabled, cache_enabled)


class _XpuAutocast(torch.autocast):
    def __init__(
        self, enabled: bool = True, dtype: torch.dtype = torch.bfloat16, cache_enabled: bool = True
    ) -> None:
        super().__init__("xpu", dtype, enabled, cache_enabled)


if not hasattr(torch.xpu, "amp"):
    vars(torch.xpu)["amp"] = sys.modules["torch.xpu.amp"] = _amp = ModuleType("torch.xpu.amp")
    vars(_amp)["autocast"] = _XpuAutocast
