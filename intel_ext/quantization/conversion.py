"""`quantize`: arguments, the order of steps, and putting the new layers into the model."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn

from ..capture import runner
from ..capture.tracer.recording import is_constant
from ..fusion import Options
from ..inspection.reach import hook_tables
from ..nn.quantized import QuantizedEmbedding, QuantizedLayer, QuantizedModule, protect
from ..optimize import apply_options, check_model, check_skip_padding
from ..optimize.copying import copy_model
from .calibration import InputRounding, calibrate, needs_calibration
from .candidates import Candidate, find_candidates, window_of
from .configs import Config, WeightOnly
from .weights import BLOCK_INPUTS, RoundedWeight, round_weight

Model = TypeVar("Model", bound=nn.Module)


def quantize(
    model: Model,
    config: Config,
    calibration: Iterable[Any] | None = None,
    *,
    inplace: bool = False,
    skip_padding: bool = False,
) -> Model:
    """Returns `model` with integer layers, optimized and in eval mode. Its answers change a little.

    Args:
        model: any `nn.Module`. If it is optimized, its settings are kept.
        config: a `Dynamic`, `Static`, `SmoothQuant` or `WeightOnly` of `intel_ext.quantization`.
        calibration: for `Static` and `SmoothQuant`, batches of real inputs. Each is a tensor, a
            tuple of arguments or a dict of keywords.
        inplace: change `model` itself rather than a copy. After an error it is as it was.
        skip_padding: as for `intel_ext.optimize`.
    """
    check_arguments("quantize", model, config, inplace)
    check_skip_padding("quantize", model, skip_padding)
    candidates = find_candidates("quantize", model, config)
    inputs = None
    if needs_calibration(config):
        inputs = calibrate(model, candidates, config, calibration)
    elif calibration is not None:
        raise ValueError(f"quantize: {type(config).__name__} takes no calibration")
    return convert_layers(model, candidates, config, inputs, inplace, skip_padding)


def check_arguments(caller: str, model: object, config: object, inplace: object) -> None:
    check_model(caller, model)
    if not isinstance(config, Config):
        raise TypeError(
            f"{caller}: config must be Dynamic(), Static(), SmoothQuant() or WeightOnly() of "
            f"intel_ext.quantization, but got {config!r}"
        )
    if not isinstance(inplace, bool):
        raise TypeError(f"{caller}: inplace must be True or False, but got {inplace!r}")


def convert_layers(
    model: Model,
    candidates: list[Candidate],
    config: Config,
    inputs: dict[str, InputRounding] | None,
    inplace: bool,
    skip_padding: bool = False,
) -> Model:
    """With `inputs`, only the layers that it names."""
    tables = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    shared: dict[Any, RoundedWeight] = {}  # so that tied weights stay tied
    layers = {}
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        for c in candidates:
            if inputs is None or c.name in inputs:
                is_table = id(c.module.weight) in tables
                layers[c.module] = _layer(c, config, inputs and inputs[c.name], is_table, shared)
    if isinstance(config, WeightOnly) and not config.skip:
        _warn_of_floats(model, layers)
    return assemble(model, layers, None if inplace else {}, skip_padding)


def _warn_of_floats(model: nn.Module, layers: dict[nn.Module, QuantizedModule]) -> None:
    taken = {id(old.weight) for old in layers}
    left = {name: p.numel() for name, p in model.named_parameters() if id(p) not in taken}
    if (share := sum(left.values()) / sum(p.numel() for p in model.parameters())) > 0.5:
        warnings.warn(
            f"quantize: {share:.0%} of the parameters stay in floats, since they are in no linear "
            f"layer. The largest is {max(left, key=left.__getitem__)!r}",
            stacklevel=4,
        )


def _layer(
    candidate: Candidate,
    config: Config,
    input: Any,
    is_table: bool,
    shared: dict[Any, RoundedWeight],
) -> QuantizedModule:
    module, weight = candidate.module, candidate.weight
    if not torch.stack(weight.aminmax()).isfinite().all():
        raise ValueError(f"quantize: the weight of layer {candidate.name!r} is not finite")
    bits, group_size, rounding = 8, 0, "static" if input else "dynamic"
    if isinstance(config, WeightOnly):
        # An embedding's errors reach every layer, and an output head tied to it follows it.
        bits = 8 if is_table else config.bits
        group_size = config.group_size or weight.shape[1] + -weight.shape[1] % BLOCK_INPUTS
        rounding = "blocks" if config.round_inputs else "none"

    window = window_of(module)
    groups = window[3] if window else 1
    smoothing = None if not input or input.smoothing is None else input.smoothing.to(weight.device)
    key = id(module.weight), candidate.transposed, groups, id(None if smoothing is None else module)
    if key not in shared:
        scaled = weight if smoothing is None else weight / smoothing
        shared[key] = round_weight(scaled, bits, group_size, groups)
    rounded, bias = shared[key], getattr(module, "bias", None)
    tensors = {
        "weight_levels": rounded.levels,
        "weight_scale": rounded.scale,
        "weight_zero": rounded.zero,
        "input_grid": input.grid.to(weight.device, copy=True) if input else None,
        "smoothing": smoothing,
        "bias": None if bias is None else bias.detach().clone(),
    }
    cls = QuantizedEmbedding if candidate.is_embedding else QuantizedLayer
    settings = tuple(weight.shape), group_size, rounding, weight.dtype, rounded.error
    layer = cls(tensors, *settings, window, candidate.transposed)
    layer.factor = candidate.factor
    if input:
        # Rounding shifts each output's mean, which the bias takes back.
        missed = (weight - layer._dequantized()).reshape(
            groups, len(weight) // groups, weight.shape[1], -1
        )
        shift = (missed.sum(3) @ input.means.to(missed).view(groups, -1, 1)).flatten()
        layer.bias = (shift if bias is None else shift + bias).to(weight.dtype)
    return layer


def assemble(
    model: Model,
    layers: dict[nn.Module, QuantizedModule],
    memo: dict[int, Any] | None,
    skip_padding: bool = False,
) -> Model:
    """Puts each layer in place of its key. With a `memo` for `deepcopy`, it does so in a copy."""
    found = runner.runner_of(model)
    if memo is not None:
        model = copy_model(model, memo, layers)
    elif model in layers:
        model = layers[model]  # type: ignore[assignment]
    else:
        for parent in list(model.modules()):
            for name, child in parent._modules.items():
                if child in layers:
                    parent._modules[name] = layers[child]
    for old, new in layers.items():
        if memo is None:
            vars(new).update(hook_tables(old))
        for name, value in vars(old).items():
            if not name.startswith("_") and is_constant(value) and not hasattr(new, name):
                setattr(new, name, value)  # `in_features`, say
    options = found.options if found else Options()
    apply_options(model.eval(), replace(options, skip_padding=options.skip_padding or skip_padding))
    protect(model)
    return model
