"""Configs for `intel_ext.quantize`, and the files of quantized models."""

from .autotuning import autotune
from .configs import Dynamic, SmoothQuant, Static, WeightOnly
from .preparation import (
    WoqActQuantMode,
    WoqLowpMode,
    WoqWeightDtype,
    WoqWeightQScheme,
    convert,
    default_dynamic_qconfig,
    default_dynamic_qconfig_mapping,
    default_static_qconfig,
    default_static_qconfig_mapping,
    get_smooth_quant_qconfig_mapping,
    get_weight_only_quant_qconfig_mapping,
    prepare,
)
from .registration import register as _register
from .storage import load, save

_register()

__all__ = ["Dynamic", "SmoothQuant", "Static", "WeightOnly", "load", "save"]
# IPEX's spellings: see docs/migrating.md.
__all__ += [
    "WoqActQuantMode",
    "WoqLowpMode",
    "WoqWeightDtype",
    "WoqWeightQScheme",
    "autotune",
    "convert",
    "default_dynamic_qconfig",
    "default_dynamic_qconfig_mapping",
    "default_static_qconfig",
    "default_static_qconfig_mapping",
    "get_smooth_quant_qconfig_mapping",
    "get_weight_only_quant_qconfig_mapping",
    "prepare",
]
