"""Make a PyTorch model fast with two lines.

    import intel_ext
    model = intel_ext.optimize(model)

The names in `__all__` and in `intel_ext.nn` are public. Every other module is private.
"""

from . import _native  # noqa: F401, I001  (first: it checks torch's version before loading C++)
from . import nn
from ._version import __version__
from .explain import explain
from .optimize import optimize, restore
from .report import Report

__all__ = ["Report", "__version__", "explain", "nn", "optimize", "restore"]
