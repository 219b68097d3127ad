"""Modules that run on intel_ext's kernels."""

from . import functional, modules
from .detection import FrozenBatchNorm2d, RoIAlign
from .embedding import MergedEmbeddingBag
from .fused import FusedConv, FusedLinear

__all__ = [
    "FrozenBatchNorm2d",
    "FusedConv",
    "FusedLinear",
    "MergedEmbeddingBag",
    "RoIAlign",
    "functional",
    "modules",
]
