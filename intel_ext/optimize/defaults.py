"""What `optimize` assumes, in this process, for arguments that it is not given."""

import torch

from .. import _C

channels_last = True
fp32_mode = "FP32"  # or "TF32" or "BF32"


def dtype() -> torch.dtype | None:
    """bf16 costs accuracy, so it stands in for fp32 only where it is the faster of the two."""
    is_faster = _C.active_target() == "avx512_bf16" or _C.integer_rate() > 1
    return torch.bfloat16 if fp32_mode == "BF32" and is_faster else None


def channels_last_switch(given: bool | None) -> bool | None:
    return False if given is None and not channels_last else given
