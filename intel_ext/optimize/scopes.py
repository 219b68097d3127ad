"""Turns our kernels on in place of stock ones, outside any optimized model."""

from contextlib import AbstractContextManager

from .. import _C
from ..capture import context
from ..fusion import Options


def overrides() -> AbstractContextManager[None]:
    """Within this, the calling thread's stock ops run on our kernels where those are faster."""
    _C.cover_torchvision()
    return context.overrides(Options().override_families())


def enable_overrides(enabled: bool) -> None:
    """Turns `overrides()` on or off for the whole process."""
    if not isinstance(enabled, bool):
        raise TypeError(f"enable_overrides: expected True or False, but got {enabled!r}")
    _C.cover_torchvision()
    _C.set_process_overrides(Options().override_families() if enabled else 0)
