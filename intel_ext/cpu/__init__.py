"""The import paths of IPEX's `cpu` package. The code is in compat/."""

from . import runtime

__all__ = ["runtime"]
