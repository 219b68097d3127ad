"""Reads torch.ao's `QConfig` and `QConfigMapping` as one of our configs, or refuses them."""

import dataclasses
from typing import Any

import torch
from torch import nn

from .configs import Config, Dynamic, Static, WeightOnly

_BYTES = (torch.qint8, torch.quint8, torch.int8, torch.uint8)
# Observers are known by name, since torch.ao is deprecated and may not be there to import.
_BY_TENSOR = {
    "HistogramObserver": "histogram",
    "MinMaxObserver": "minmax",
    "MovingAverageMinMaxObserver": "minmax",
}
_BY_CHANNEL = ("PerChannelMinMaxObserver", "MovingAveragePerChannelMinMaxObserver")
_PLACEHOLDER = "PlaceholderObserver"
_RULES = ("object_type", "module_name_regex", "module_name_object_type_order")


def _refusal(start: str, reason: str) -> ValueError:
    return ValueError(
        f"{start} {reason}. Use Static(), SmoothQuant(), Dynamic() or WeightOnly() of "
        "intel_ext.quantization, with skip=[...] for what is to stay in floats"
    )


def _made(observer: Any) -> Any:
    return observer() if callable(observer) and not isinstance(observer, nn.Module) else observer


def check_int8(start: str, observer: Any) -> None:
    """Raises unless the observer, or what it makes, asks for 8 bits and a range from the data."""
    observer = _made(observer)
    kind, dtype = type(observer).__name__, getattr(observer, "dtype", None)
    if dtype is not None and dtype not in _BYTES:
        raise _refusal(start, f"asks for {dtype}, not int8")
    if kind not in (*_BY_TENSOR, *_BY_CHANNEL, _PLACEHOLDER):
        raise _refusal(start, f"is a {kind}, and only min-max and histogram observers are read")
    if observer.qscheme == torch.per_channel_affine_float_qparams:
        raise _refusal(start, "is one for embeddings")
    low, high = observer.quant_min, observer.quant_max
    if None not in (low, high) and high - low < 126:  # `reduce_range` leaves seven bits
        raise _refusal(start, f"asks for the levels {low} to {high}, not int8")


def _of_qconfig(qconfig: Any) -> Any:
    if not (hasattr(qconfig, "activation") and hasattr(qconfig, "weight")):
        return qconfig
    start, activation = "prepare: the QConfig's activation", _made(qconfig.activation)
    kind, dynamic = type(activation).__name__, getattr(activation, "is_dynamic", False)
    # IPEX spells dynamic int8 as float32 with `is_dynamic`.
    in_floats = kind == _PLACEHOLDER and activation.dtype == torch.float32
    if not in_floats:
        check_int8(start, activation)
    check_int8("prepare: the QConfig's weight", qconfig.weight)
    if dynamic:
        return Dynamic()
    if in_floats:
        return WeightOnly(8, None, round_inputs=False)
    if kind not in _BY_TENSOR:
        raise _refusal(start, f"is a {kind}, but a static layer's input has one observed range")
    return Static(_BY_TENSOR[kind])  # type: ignore[arg-type]


def as_config(configure: Any, model: nn.Module) -> Any:
    """What is neither torch.ao's nor ours is returned as it is."""
    by_name = {
        name: module.qconfig
        for name, module in model.named_modules()
        if name and "qconfig" in vars(module)
    }
    if hasattr(configure, "global_qconfig"):
        for rule in _RULES:
            if getattr(configure, f"{rule}_qconfigs", None):
                raise _refusal("prepare: the QConfigMapping", f"has rules by {rule}")
        if configure.global_qconfig is None:
            raise _refusal("prepare: the QConfigMapping", "has no global QConfig")
        by_name |= getattr(configure, "module_name_qconfigs", {})
        configure = configure.global_qconfig
    config = _of_qconfig(configure)
    if not isinstance(config, Config):
        return config
    skip = [name for name, own in by_name.items() if own is None]
    for name, own in by_name.items():
        is_below_a_skipped = any(name.startswith(f"{parent}.") for parent in skip)
        if own is not None and (is_below_a_skipped or _of_qconfig(own) != config):
            raise _refusal(f"prepare: module {name!r}", "has a qconfig of its own")
    return dataclasses.replace(config, skip=(*config.skip, *skip))
