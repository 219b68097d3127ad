"""`quantize`: arguments, the order of steps, and the form that each layer gets."""

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from ..nn.quantized import QuantizedEmbedding, QuantizedLayer, QuantizedModule, QuantizedStack
from ..ops.rounding import BLOCK_INPUTS, RoundedWeight, round_weight
from ..optimize import check_model, check_skip_padding
from .assembly import Layers, assemble
from .calibration import InputRounding, calibrate, needs_calibration
from .candidates import FEWEST_TOKENS, Candidate, find_candidates, window_of
from .configs import Config, WeightOnly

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
    """With `inputs`, only the layers that it names, and stacks of experts."""
    layers = make_layers(model, candidates, config, inputs)
    if isinstance(config, WeightOnly) and not config.skip:
        _warn_of_floats(model, candidates)
    return assemble(model, layers, None if inplace else {}, skip_padding)


def make_layers(
    model: nn.Module,
    candidates: list[Candidate],
    config: Config,
    inputs: dict[str, InputRounding] | None = None,
) -> Layers:
    tables = {
        id(m._parameters.get("weight")) for m in model.modules() if isinstance(m, nn.Embedding)
    }
    shared: dict[Any, RoundedWeight] = {}  # so that tied weights stay tied
    layers: Layers = {}
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        for c in candidates:
            input = inputs.get(c.name) if inputs else None
            is_uncalled = inputs is not None and not (input or c.is_stack)
            if not (is_uncalled or (input and input.loses_much and window_of(c.module))):
                layers[c.replaced] = _layer(c, config, input, id(c.stored) in tables, shared)
    return layers


def _warn_of_floats(model: nn.Module, candidates: list[Candidate]) -> None:
    taken = {id(c.stored) for c in candidates}
    left = {name: p.numel() for name, p in model.named_parameters() if id(p) not in taken}
    if (share := sum(left.values()) / sum(p.numel() for p in model.parameters())) > 0.5:
        warnings.warn(
            f"quantize: {share:.0%} of the parameters stay in floats, since they are in no linear "
            f"layer. The largest is {max(left, key=left.__getitem__)!r}",
            stacklevel=4,
        )


def _form(c: Candidate, config: Config, is_static: bool, is_table: bool) -> tuple[int, int, str]:
    """Its bits, group size and rounding."""
    outputs, inputs = c.weight.shape[-2:]
    if is_static:
        return 8, 0, "static"
    if not isinstance(config, WeightOnly):
        # The last states of a language model have channels so large that they magnify the error of
        # a scale for each output: GPT-2's perplexity rises by 7%.
        is_head = is_table or outputs >= max(FEWEST_TOKENS, 8 * inputs)
        if not (is_head or c.is_stack):
            return 8, 0, "dynamic"
        config = WeightOnly()
    # An embedding's errors reach every layer, and an output head tied to it follows it.
    return (
        8 if is_table else config.bits,
        config.group_size or inputs + -inputs % BLOCK_INPUTS,
        "blocks" if config.round_inputs else "none",
    )


def _layer(
    candidate: Candidate,
    config: Config,
    input: InputRounding | None,
    is_table: bool,
    shared: dict[Any, RoundedWeight],
) -> QuantizedModule:
    module, weight, groups = candidate.module, candidate.weight, candidate.groups
    if not torch.stack(weight.aminmax()).isfinite().all():
        raise ValueError(f"quantize: the weight of layer {candidate.name!r} is not finite")
    static = None if input is None or input.loses_much else input
    bits, group_size, rounding = _form(candidate, config, static is not None, is_table)
    smoothing = (
        None if not static or static.smoothing is None else static.smoothing.to(weight.device)
    )
    owner = None if smoothing is None else module
    key = id(candidate.stored), candidate.transposed, groups, group_size, id(owner)
    if key not in shared:
        scaled = weight if smoothing is None else weight / smoothing
        matrix = scaled.flatten(0, 1) if candidate.is_stack else scaled
        shared[key] = round_weight(matrix, bits, group_size, groups)
    rounded = shared[key]
    bias = None if candidate.is_stack else getattr(module, "bias", None)
    tensors = {
        "weight_levels": rounded.levels,
        "weight_scale": rounded.scale,
        "weight_zero": rounded.zero,
        "input_grid": static.grid.to(weight.device, copy=True) if static else None,
        "smoothing": smoothing,
        "bias": None if bias is None else bias.detach().clone(),
    }
    cls: type[QuantizedModule] = QuantizedEmbedding if candidate.is_embedding else QuantizedLayer
    cls = QuantizedStack if candidate.is_stack else cls
    settings = tuple(weight.shape), group_size, rounding, weight.dtype, rounded.error
    layer = cls(tensors, *settings, window_of(module), candidate.transposed)
    layer.factor = candidate.factor
    if input:
        # Rounding shifts each output's mean, which the bias takes back.
        missed = (weight - layer._dequantized()).reshape(
            groups, len(weight) // groups, weight.shape[1], -1
        )
        shift = (missed.sum(3) @ input.means.to(missed).view(groups, -1, 1)).flatten()
        layer.bias = (shift if bias is None else shift + bias).to(weight.dtype)
    return layer
