"""Modules that run on intel_ext's kernels."""

from .fused import FusedConv, FusedLinear

__all__ = ["FusedConv", "FusedLinear"]
