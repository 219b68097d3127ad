"""Optimizers that go with an optimized model."""

from .layerwise import Lamb, Lars

__all__ = ["Lamb", "Lars"]
