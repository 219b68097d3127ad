"""Make a PyTorch model fast with two lines.

    import intel_ext
    model = intel_ext.optimize(model)

The names in `__all__`, here and in `nn`, `ops`, `quantization`, `llm`, `compat` and `cpu`, are
public. No others are.
"""

from pathlib import Path as _Path

from . import (
    _native,  # noqa: F401  (first: it checks torch's version before loading C++)
    compat,
    cpu,
    llm,
    nn,
    ops,
    optim,
    quantization,
)
from ._version import __version__
from .amp import autocast
from .compat.bert import fast_bert
from .compat.scripts import OnDevice, set_logging_level, version
from .compat.scripts import (
    set_optimized_model_for_generation as _set_optimized_model_for_generation,
)
from .compat.settings import (
    FP32MathMode,
    disable_auto_channels_last,
    enable_auto_channels_last,
    get_fp32_math_mode,
    set_fp32_math_mode,
)
from .compat.verbosity import VERBOSE_OFF, VERBOSE_ON, VERBOSE_ON_CREATION, verbose
from .explain import explain
from .inspection.report import Report
from .lower import lower
from .optimize import optimize, restore
from .optimize.scopes import enable_overrides, overrides
from .optimize.torchscript import enable_onednn_fusion
from .quantization.conversion import quantize
from .tuning import tune

optimize_transformers = llm.optimize

# For CMAKE_PREFIX_PATH, so that `find_package(intel_ext_pt_cpu)` finds the library in this package.
cmake_prefix_path = str(_Path(__file__).parent / "share" / "cmake")

__all__ = [
    "Report",
    "__version__",
    "autocast",
    "cmake_prefix_path",
    "compat",
    "cpu",
    "enable_onednn_fusion",
    "enable_overrides",
    "explain",
    "llm",
    "lower",
    "nn",
    "ops",
    "optim",
    "optimize",
    "overrides",
    "quantization",
    "quantize",
    "restore",
    "tune",
]
# IPEX's spellings: see docs/migrating.md.
__all__ += [
    "VERBOSE_OFF",
    "VERBOSE_ON",
    "VERBOSE_ON_CREATION",
    "FP32MathMode",
    "OnDevice",
    "_set_optimized_model_for_generation",
    "disable_auto_channels_last",
    "enable_auto_channels_last",
    "fast_bert",
    "get_fp32_math_mode",
    "optimize_transformers",
    "set_fp32_math_mode",
    "set_logging_level",
    "verbose",
    "version",
]
