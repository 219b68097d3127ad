"""Speeds up `generate` for the language models of Hugging Face's transformers."""

from .optimization import optimize

__all__ = ["optimize"]
