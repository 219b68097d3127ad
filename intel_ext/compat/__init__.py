"""IPEX's names, each thin over intel_ext's own interface. docs/migrating.md lists them."""

from .alias import install

__all__ = ["install"]
