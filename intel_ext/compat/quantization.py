"""IPEX's spellings of quantization, in which the caller runs the calibration."""

import enum
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from ..copying import copy_model
from ..quantization.calibration import InputRounding, Observer, chosen_roundings, needs_calibration
from ..quantization.candidates import Candidate, find_candidates
from ..quantization.configs import Config, Dynamic, SmoothQuant, Static, WeightOnly
from ..quantization.conversion import check_arguments, convert_layers

Model = TypeVar("Model", bound=nn.Module)

_STATE = "_intel_ext_prepared"
_SUMMARY_VERSION = 1

default_static_qconfig = default_static_qconfig_mapping = Static()
default_dynamic_qconfig = default_dynamic_qconfig_mapping = Dynamic()


class WoqWeightDtype(enum.IntEnum):
    INT8 = 1
    INT4 = 2
    NF4 = 3


class WoqLowpMode(enum.IntEnum):
    NONE = 0
    FP16 = 1
    BF16 = 2
    INT8 = 3


def get_smooth_quant_qconfig_mapping(
    alpha: float = 0.5,
    act_observer: object = None,
    act_ic_observer: object = None,
    wei_observer: object = None,
    wei_ic_observer: object = None,
    share_weight_observers: bool = True,
) -> SmoothQuant:
    """The observers are always min-max."""
    return SmoothQuant(alpha)


def get_weight_only_quant_qconfig_mapping(
    *,
    weight_dtype: WoqWeightDtype | torch.dtype = WoqWeightDtype.INT8,
    lowp_mode: WoqLowpMode = WoqLowpMode.NONE,
    act_quant_mode: object = None,
    group_size: int = -1,
    weight_qscheme: object = None,
) -> WeightOnly:
    widths: dict[object, Any] = {WoqWeightDtype.INT8: 8, torch.qint8: 8}
    widths |= {WoqWeightDtype.INT4: 4, torch.quint4x2: 4}
    if weight_dtype not in widths:
        raise ValueError(f"weight_dtype must be INT8 or INT4, but got {weight_dtype!r}")
    rounds = WoqLowpMode(lowp_mode) is not WoqLowpMode.NONE
    return WeightOnly(widths[weight_dtype], None if group_size == -1 else group_size, rounds)


def _as_config(configure: Any) -> Any:
    """Ours for a `QConfig` or `QConfigMapping` of torch.ao, by its observer of activations."""
    if hasattr(configure, "global_qconfig"):
        by_name = getattr(configure, "module_name_qconfigs", {})
        others = [
            getattr(configure, f"{k}_qconfigs", ()) for k in ("object_type", "module_name_regex")
        ]
        if any(by_name.values()) or any(others):
            raise ValueError("a QConfigMapping may have only a global QConfig, and None for names")
        skip, configure = tuple(by_name), configure.global_qconfig
    else:
        skip = ()
    if not callable(getattr(configure, "activation", None)):
        return configure
    observer = configure.activation()
    if getattr(observer, "is_dynamic", False) or "Placeholder" in type(observer).__name__:
        return Dynamic(skip=skip)
    return Static("histogram" if hasattr(observer, "histogram") else "minmax", skip=skip)


class _Prepared:
    """What `convert` needs. It is an attribute of the model, and is copied with it."""

    def __init__(self, config: Config, candidates: list[Candidate]) -> None:
        self.config = config
        self.candidates = candidates
        self.observers = [Observer(c, config) for c in candidates if needs_calibration(config)]
        self.loaded: dict[str, InputRounding] | None = None
        self.hooks = [
            c.module.register_forward_pre_hook(observer, with_kwargs=True)
            for c, observer in zip(candidates, self.observers, strict=False)
        ]

    def inputs(self, caller: str) -> dict[str, InputRounding] | None:
        if not self.observers or self.loaded:
            return self.loaded
        chosen = chosen_roundings(self.candidates, self.observers, self.config)
        if not chosen:
            raise ValueError(f"{caller}: no calibration: call the prepared model on real inputs")
        return chosen

    def save_qconf_summary(self, qconf_summary: str | os.PathLike[str]) -> None:
        layers = {
            name: {key: None if t is None else t.tolist() for key, t in vars(rounding).items()}
            for name, rounding in (self.inputs("save_qconf_summary") or {}).items()
        }
        summary = {"intel_ext.calibration": _SUMMARY_VERSION, "layers": layers}
        Path(qconf_summary).write_text(json.dumps(summary, indent=1))

    def load_qconf_summary(self, qconf_summary: str | os.PathLike[str]) -> None:
        start = f"load_qconf_summary: {qconf_summary}"
        try:
            summary = json.loads(Path(qconf_summary).read_bytes())
            version = summary["intel_ext.calibration"]
            layers = {} if version != _SUMMARY_VERSION else summary["layers"]
            loaded = {name: _input_rounding(**layer) for name, layer in layers.items()}
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{start} is damaged, or was not written by intel_ext") from error
        if version != _SUMMARY_VERSION:
            raise ValueError(f"{start} has format version {version}: upgrade intel_ext")
        channels = {c.name: c.channels for c in self.candidates if self.observers}
        for name, rounding in loaded.items():
            if channels.get(name) != len(rounding.means):
                raise ValueError(f"{start} is for another model: {name!r} is no such layer here")
        self.loaded = loaded or None


def _input_rounding(grid: Any, means: Any, smoothing: Any) -> InputRounding:
    scale, zero = grid
    values = [
        torch.tensor(v, dtype=torch.float32) for v in (grid, means, smoothing or [1] * len(means))
    ]
    in_range = scale > 0 and zero in range(256) and values[2].min() > 0
    if not (in_range and torch.cat(values).isfinite().all() and len(values[2]) == len(means)):
        raise ValueError("a value is out of range")
    return InputRounding(values[0], values[1], values[2] if smoothing else None)


def prepare(
    model: Model,
    configure: Any,
    example_inputs: Any = None,
    inplace: bool = False,
    bn_folding: bool = True,
    example_kwarg_inputs: Mapping[str, Any] | None = None,
) -> Model:
    """Returns a model that notes its layers' inputs when it is called. It needs no examples."""
    config = _as_config(configure)
    check_arguments("prepare", model, config, inplace)
    if _STATE in vars(model):
        raise ValueError("prepare: the model is prepared already")
    if not inplace:
        model = copy_model(model, {})
    state = _Prepared(config, find_candidates("prepare", model, config))
    vars(model.eval()).update(
        {_STATE: state},
        save_qconf_summary=state.save_qconf_summary,
        load_qconf_summary=state.load_qconf_summary,
    )
    return model


def convert(model: Model, inplace: bool = False) -> Model:
    """Quantizes a model that `prepare` returned."""
    if _STATE not in getattr(model, "__dict__", ()):
        raise TypeError("convert: expected the model that prepare() returned")
    inputs = vars(model)[_STATE].inputs("convert")
    if not inplace:
        model = copy_model(model, {})
    state = vars(model)[_STATE]
    converted = convert_layers(model, state.candidates, state.config, inputs, inplace=True)
    observers = {hook.id for hook in state.hooks}
    for module in converted.modules():
        for hooks in (module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs):
            for key in observers & hooks.keys():
                del hooks[key]
    for name in (_STATE, "save_qconf_summary", "load_qconf_summary"):
        del vars(model)[name]
    return converted
