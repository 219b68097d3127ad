"""Speeds up `generate` for the language models of Hugging Face's transformers."""

from . import functional, modules
from .optimization import optimize

__all__ = ["functional", "modules", "optimize"]
