"""IPEX's process-wide switches. They apply to the models that are optimized afterwards."""

import enum

from ..optimize import defaults


class FP32MathMode(enum.IntEnum):
    """How fp32 layers are computed. TF32 is for GPUs, and is refused."""

    FP32 = 0
    TF32 = 1
    BF32 = 2


def _check_device(caller: str, device: object) -> None:
    if str(device) != "cpu":
        raise ValueError(f"{caller}: device must be 'cpu', but got {device!r}")


def set_fp32_math_mode(mode: FP32MathMode = FP32MathMode.FP32, device: str = "cpu") -> None:
    """With BF32, `optimize` computes fp32 layers in bf16 on CPUs where that is faster."""
    _check_device("set_fp32_math_mode", device)
    if mode is not FP32MathMode.FP32 and mode is not FP32MathMode.BF32:
        raise ValueError(
            "set_fp32_math_mode: mode must be FP32MathMode.FP32 or FP32MathMode.BF32, "
            f"but got {mode!r}"
        )
    defaults.fp32_in_bf16 = mode is FP32MathMode.BF32


def get_fp32_math_mode(device: str = "cpu") -> FP32MathMode:
    """The mode that was last set."""
    _check_device("get_fp32_math_mode", device)
    return FP32MathMode.BF32 if defaults.fp32_in_bf16 else FP32MathMode.FP32


def enable_auto_channels_last() -> None:
    """Undoes `disable_auto_channels_last`."""
    defaults.channels_last = True


def disable_auto_channels_last() -> None:
    """Makes `channels_last=False` the default of `optimize`."""
    defaults.channels_last = False
