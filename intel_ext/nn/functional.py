"""Functions that run on intel_ext's kernels."""

import torch
from torch import Tensor

__all__ = ["interaction"]


def interaction(*features: Tensor) -> Tensor:
    """DLRM's interaction of features that each have shape [batch, width].

    Each row holds the first feature, then the dot products of features (1, 0), (2, 0), (2, 1), ...
    """
    result: Tensor = torch.ops.intel_ext.interaction(features)
    return result
