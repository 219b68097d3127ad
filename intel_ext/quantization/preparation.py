"""IPEX's spellings of quantization, in which the caller runs the calibration."""

import enum
import os
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from ..optimize import check_model
from ..optimize.copying import copy_model
from .calibration import InputRounding, Observer, Samples, calibrated, chosen_roundings
from .candidates import find_candidates
from .configs import Config, Dynamic, SmoothQuant, Static, WeightOnly
from .conversion import check_arguments, convert_layers
from .qconfigs import as_config, check_int8
from .summary import read_summary, write_summary

Model = TypeVar("Model", bound=nn.Module)

_STATE = "_intel_ext_prepared"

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


class WoqActQuantMode(enum.IntEnum):
    NONE = -1
    PER_TENSOR = 0
    PER_IC_BLOCK = 1
    PER_BATCH = 2
    PER_BATCH_IC_BLOCK = 3
    PER_TENSOR_SYM = 4
    PER_IC_BLOCK_SYM = 5
    PER_BATCH_SYM = 6
    PER_BATCH_IC_BLOCK_SYM = 7


class WoqWeightQScheme(enum.IntEnum):
    UNDEFINED = 0
    ASYMMETRIC = 1
    SYMMETRIC = 2


def get_smooth_quant_qconfig_mapping(
    alpha: float = 0.5,
    act_observer: object = None,
    act_ic_observer: object = None,
    wei_observer: object = None,
    wei_ic_observer: object = None,
    share_weight_observers: bool = True,
) -> SmoothQuant:
    """The observers must ask for int8. Ranges are always min-max."""
    observers = {
        "act_observer": act_observer,
        "act_ic_observer": act_ic_observer,
        "wei_observer": wei_observer,
        "wei_ic_observer": wei_ic_observer,
    }
    for name, observer in observers.items():
        if observer is not None:
            check_int8(f"get_smooth_quant_qconfig_mapping: {name}", observer)
    return SmoothQuant(alpha)


def get_weight_only_quant_qconfig_mapping(
    *,
    weight_dtype: WoqWeightDtype | torch.dtype = WoqWeightDtype.INT8,
    lowp_mode: WoqLowpMode = WoqLowpMode.NONE,
    act_quant_mode: object = None,
    group_size: int = -1,
    weight_qscheme: object = None,
) -> WeightOnly:
    """The two schemes only say where scales lie, and have no effect."""
    widths: dict[object, Any] = {WoqWeightDtype.INT8: 8, torch.qint8: 8}
    widths |= {WoqWeightDtype.INT4: 4, torch.quint4x2: 4}
    # A plain 2 equals INT4, and would more likely mean two bits.
    if not isinstance(weight_dtype, WoqWeightDtype | torch.dtype) or weight_dtype not in widths:
        raise ValueError(f"weight_dtype must be INT8 or INT4, but got {weight_dtype!r}")
    rounds = WoqLowpMode(lowp_mode) is WoqLowpMode.INT8
    return WeightOnly(widths[weight_dtype], None if group_size == -1 else group_size, rounds)


class _Prepared:
    """What `convert` needs. It is an attribute of the model, and is copied with it."""

    __module__ = "intel_ext.compat.quantization"  # its one name in pickles, old and new
    samples: Samples | None = None  # which an older pickle lacks

    def __init__(self, model: nn.Module, config: Config) -> None:
        self.config = config
        self.candidates = find_candidates("prepare", model, config)
        watched = calibrated(self.candidates, config)
        self.observers = [Observer(c, config) for c in watched]
        self.loaded: dict[str, InputRounding] | None = None
        self.hooks = [
            c.module.register_forward_pre_hook(observer, with_kwargs=True)
            for c, observer in zip(watched, self.observers, strict=True)
        ]
        if self.observers:
            self.samples = Samples()
            self.hooks.append(model.register_forward_pre_hook(self.samples, with_kwargs=True))

    def inputs(self, caller: str) -> dict[str, InputRounding] | None:
        if not self.observers or self.loaded:
            return self.loaded
        samples = self.samples or Samples()
        if not samples.calls and all(observer.ranges is None for observer in self.observers):
            raise ValueError(f"{caller}: no calibration: call the prepared model on real inputs")
        return chosen_roundings(caller, self.candidates, self.observers, samples, self.config)

    def save_qconf_summary(self, qconf_summary: str | os.PathLike[str]) -> None:
        inputs = self.inputs("save_qconf_summary") or {}
        write_summary(qconf_summary, self.candidates, self.config, inputs)

    def load_qconf_summary(self, qconf_summary: str | os.PathLike[str]) -> None:
        self.loaded = read_summary(qconf_summary, self.candidates, self.config) or None


def prepare(
    model: Model,
    configure: Any,
    example_inputs: Any = None,
    inplace: bool = False,
    bn_folding: bool = True,
    example_kwarg_inputs: Mapping[str, Any] | None = None,
) -> Model:
    """Returns a model that notes its layers' inputs when it is called. It needs no examples."""
    check_model("prepare", model)
    config = as_config(configure, model)
    check_arguments("prepare", model, config, inplace)
    if _STATE in vars(model):
        raise ValueError("prepare: the model is prepared already")
    if not inplace:
        model = copy_model(model, {})
    state = _Prepared(model, config)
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
    _unprepare(converted, state)
    _unprepare(model, state)  # which is another module if it is itself a layer
    return converted


def _unprepare(model: nn.Module, state: _Prepared) -> None:
    observers = {hook.id for hook in state.hooks}
    for module in model.modules():
        for hooks in (module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs):
            for key in observers & hooks.keys():
                del hooks[key]
    for name in (_STATE, "save_qconf_summary", "load_qconf_summary"):
        vars(model).pop(name, None)


def as_before_prepare(model: Model) -> Model:
    """The model, or if it is prepared a copy that is not."""
    if _STATE in vars(model):
        model = copy_model(model, {})
        _unprepare(model, vars(model)[_STATE])
    return model
