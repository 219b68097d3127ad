"""IPEX's process-wide switches. All but TF32 apply to the models that are optimized afterwards."""

import enum

from .. import _C
from ..optimize import defaults


class FP32MathMode(enum.IntEnum):
    """How fp32 layers are computed."""

    FP32 = 0
    TF32 = 1
    BF32 = 2


def _check_device(caller: str, device: object) -> None:
    if str(device) != "cpu":
        raise ValueError(f"{caller}: device must be 'cpu', but got {device!r}")


def set_fp32_math_mode(mode: FP32MathMode = FP32MathMode.FP32, device: str = "cpu") -> None:
    """Lets fp32 layers compute with bf16's digits or TF32's, on CPUs where that is faster."""
    _check_device("set_fp32_math_mode", device)
    if not isinstance(mode, FP32MathMode):
        raise ValueError(f"set_fp32_math_mode: mode must be an FP32MathMode, but got {mode!r}")
    defaults.fp32_mode = mode.name
    _C.allow_tf32(mode is FP32MathMode.TF32)


def get_fp32_math_mode(device: str = "cpu") -> FP32MathMode:
    """The mode that was last set."""
    _check_device("get_fp32_math_mode", device)
    return FP32MathMode[defaults.fp32_mode]


def enable_auto_channels_last() -> None:
    """Undoes `disable_auto_channels_last`."""
    defaults.channels_last = True


def disable_auto_channels_last() -> None:
    """Makes `channels_last=False` the default of `optimize`."""
    defaults.channels_last = False
