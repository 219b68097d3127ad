"""Make a PyTorch model fast with two lines.

    import intel_ext
    model = intel_ext.optimize(model)

The names in `__all__` and in `intel_ext.nn` are public. Every other module is private.
"""

from pathlib import Path as _Path

from . import (
    _native,  # noqa: F401  (first: it checks torch's version before loading C++)
    nn,
)
from ._version import __version__
from .explain import explain
from .optimize import optimize, restore
from .report import Report
from .torchscript import enable_onednn_fusion

# For CMAKE_PREFIX_PATH, so that `find_package(intel_ext_pt_cpu)` finds the library in this package.
cmake_prefix_path = str(_Path(__file__).parent / "share" / "cmake")

__all__ = [
    "Report",
    "__version__",
    "cmake_prefix_path",
    "enable_onednn_fusion",
    "explain",
    "nn",
    "optimize",
    "restore",
]
