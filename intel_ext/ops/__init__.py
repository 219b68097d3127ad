"""Operators of detection models. The package's other modules are private."""

from .detection import batched_nms, nms, roi_align

__all__ = ["batched_nms", "nms", "roi_align"]
