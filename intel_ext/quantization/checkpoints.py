"""Reads the layers of GPTQ and AWQ checkpoints into our form, with every level and scale intact.

Both pack levels into int32, lowest bits first, and give each group of inputs a scale and a zero for
each output. GPTQ packs along the inputs, and AWQ along the outputs.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn.quantized import QuantizedLayer
from ..ops.rounding import BLOCK_INPUTS, PANEL_OUTPUTS, in_panels, stored_levels
from .assembly import Layers, assemble
from .calibration import listed

Model = TypeVar("Model", bound=nn.Module)

PARTS = ("qweight", "qzeros", "scales", "g_idx")
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight neighbouring outputs in their word
_OUTPUTS_AT_ONCE = 256  # so that unpacked levels take little memory


@dataclass(frozen=True)
class Format:
    """What a checkpoint's shapes do not say. None leaves it to them."""

    method: str | None = None
    group_size: int | None = None
    zero_offset: int = 1  # the first version of GPTQ stores each zero less one
    is_reordered: bool = False

    @staticmethod
    def of(settings: Mapping[str, Any]) -> "Format":
        def text(*keys: str) -> str:
            value = next((settings[key] for key in keys if settings.get(key)), "")
            return str(getattr(value, "value", value)).lower()

        method, layout = text("quant_method"), text("checkpoint_format", "version", "format")
        known = {"": ("",), "gptq": ("", "gptq", "gptq_v2"), "awq": ("", "gemm")}
        if method not in known:
            raise ValueError(f"the method {method!r} cannot be read: only 'gptq' and 'awq' can")
        if settings.get("is_marlin_format"):
            layout = "marlin"
        if layout not in known[method or "gptq"]:
            raise ValueError(f"{method.upper()}'s {layout!r} layout cannot be read")
        if settings.get("bits", 4) not in ((4,) if method == "awq" else (4, 8)):
            raise ValueError(f"{method.upper()} with {settings['bits']} bits cannot be read")
        is_reordered = (
            method != "awq" and settings.get("desc_act") and not settings.get("static_groups")
        )
        return Format(
            method or None, settings.get("group_size"), int(layout != "gptq_v2"), bool(is_reordered)
        )


def _unpack(words: Tensor, bits: int, is_awq: bool = False) -> Tensor:
    """Along the last axis, as uint8."""
    levels = words.contiguous().view(torch.uint8)
    if bits == 4:
        levels = torch.stack([levels & 15, levels >> 4], -1).flatten(-2)
    return levels.unflatten(-1, (-1, 8))[..., _AWQ_PLACES].flatten(-2) if is_awq else levels


def _grouping(parts: Mapping[str, Tensor], inputs: int, given: int | None) -> tuple[int, Any]:
    """The group size, and the order of inputs that brings each group together, if they need one."""
    groups, g_idx = len(parts["scales"]), parts.get("g_idx")
    size = inputs // groups if inputs % groups == 0 else given or 0
    if g_idx is not None:
        size = int((g_idx == 0).sum())
    elif given and -(-inputs // given) == groups:
        size = given
    if groups == 1:
        size = inputs + -inputs % BLOCK_INPUTS
    if size <= 0 or size % BLOCK_INPUTS or -(-inputs // size) != groups:
        raise ValueError(f"its {groups} groups of {inputs} inputs are not of a multiple of 32 each")
    if g_idx is None:
        return size, None
    in_order, order = g_idx.long().sort(stable=True)
    if not torch.equal(in_order, torch.arange(inputs) // size):
        raise ValueError("its g_idx does not make groups of one size")
    return size, None if torch.equal(in_order, g_idx.long()) else order


def read_layer(
    module: nn.Module, parts: Mapping[str, Tensor], form: Format, dtype: torch.dtype
) -> QuantizedLayer:
    """Without its bias."""
    weight = module._parameters.get("weight")
    if weight is None or weight.dim() != 2 or isinstance(module, nn.Embedding):
        raise ValueError("it is no linear layer in this model")
    if missing := [name for name in PARTS[: 3 + form.is_reordered] if name not in parts]:
        raise ValueError(f"it lacks {listed(missing)}")
    transposed = not isinstance(module, nn.Linear)  # transformers' Conv1D
    outputs, inputs = weight.shape[::-1] if transposed else weight.shape
    words, zeros, scales = (parts[name] for name in PARTS[:3])
    shapes = {
        ("gptq", 4): (inputs / 8, outputs),
        ("gptq", 8): (inputs / 4, outputs),
        ("awq", 4): (inputs, outputs / 8),
    }
    method, bits = next((key for key in shapes if shapes[key] == words.shape), ("", 4))
    if (
        method != (form.method or method or "gptq")
        or not words.dtype == zeros.dtype == torch.int32
        or scales.shape[1:] != (outputs,)
        or zeros.shape != (len(scales) or 1, outputs * bits / 32)
    ):
        found = ", ".join(f"{name} {list(part.shape)}" for name, part in parts.items())
        raise ValueError(f"{found} are not {inputs} inputs by {outputs} outputs in 4 or 8 bits")
    group_size, order = _grouping(parts, inputs, form.group_size)

    kept = scales if scales.dtype == torch.bfloat16 else scales.half()
    if not (kept.isfinite().all() and torch.equal(kept.to(scales.dtype), scales)):
        raise ValueError("its scales are not finite 16-bit floats")
    is_awq = method == "awq"
    zeros = (_unpack(zeros, bits, is_awq) + (0 if is_awq else form.zero_offset)) & (2**bits - 1)
    if bits == 8 and (zeros != 128).any():
        raise ValueError("asymmetric GPTQ with 8 bits cannot be read")

    spare = -outputs % PANEL_OUTPUTS
    panels = []
    for first in range(0, outputs, _OUTPUTS_AT_ONCE):
        end = first + _OUTPUTS_AT_ONCE
        if is_awq:
            levels = _unpack(words[:, first // 8 : end // 8], bits, True).T
        else:
            levels = _unpack(words[:, first:end].T, bits)
        levels = levels if order is None else levels[:, order]
        levels = (levels ^ 128 if bits == 8 else levels).view(torch.int8)
        sides = 0, -inputs % BLOCK_INPUTS, 0, -len(levels) % PANEL_OUTPUTS
        panels.append(stored_levels(F.pad(levels, sides), bits))
    scale, zero = (in_panels(F.pad(t, (0, spare)).T).contiguous() for t in (kept, zeros))
    tensors = {
        "weight_levels": torch.cat(panels).contiguous(),
        "weight_scale": scale,
        "weight_zero": zero if bits == 4 else None,
        "input_order": order,
    }
    return QuantizedLayer(
        tensors, (outputs, inputs), group_size, "blocks", dtype, 0.0, (), transposed
    )


def check_scales(keys: set[str], own: Mapping[str, Any]) -> None:
    """AWQ may add a module that divides an activation, which the model does not have."""
    for key in sorted(keys - own.keys()):
        layer = key.removesuffix("scales")
        if key.endswith(".scales") and keys.isdisjoint((layer + "qweight", layer + "qzeros")):
            raise ValueError(f"AWQ's scaled activation {key!r} cannot be read")


def _state_and_format(checkpoint: Any) -> tuple[Mapping[str, Tensor], Format]:
    is_pair = isinstance(checkpoint, tuple | list) and len(checkpoint) == 2
    state, settings = checkpoint if is_pair else (checkpoint, {})
    settings = {"quant_method": settings} if isinstance(settings, str) else settings
    if not isinstance(state, Mapping) or not isinstance(settings, Mapping):
        raise ValueError("expected a state_dict, or a pair of one and its quantization_config")
    return state, Format.of(settings)


def with_checkpoint(model: Model, checkpoint: Any, inplace: bool, round_inputs: bool) -> Model:
    """For IPEX's `low_precision_checkpoint`. After an error the model is as it was."""
    state, form = _state_and_format(checkpoint)
    own: dict[str, Any] = model.state_dict(keep_vars=True)
    check_scales(set(state), own)
    modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
    names = [key.removesuffix(".qweight") for key in state if key.endswith(".qweight")]
    if not names:
        raise ValueError("it has no 'qweight', and so is neither GPTQ's nor AWQ's")
    layers: Layers = {}
    for name in names:
        if name not in modules:
            raise ValueError(f"it is for another model: this one has no layer {name!r}")
        module, bias = modules[name], state.get(f"{name}.bias")
        parts = {part: state[key].cpu() for part in PARTS if (key := f"{name}.{part}") in state}
        try:
            dtype = getattr(getattr(module, "weight", None), "dtype", torch.float32)
            layer = layers[module] = read_layer(module, parts, form, dtype)
            if bias is None or (module.bias is None and not bias.any()):  # GPTQ's tools add zeros
                bias = module.bias
            if bias is not None and (bias.is_meta or bias.shape != layer.weight_shape[:1]):
                raise ValueError("its bias is missing, or of another size")
        except ValueError as error:
            raise ValueError(f"layer {name!r}: {error}") from None
        layer.bias = None if bias is None else bias.detach().to("cpu", dtype, copy=True)
        layer.rounding = "blocks" if round_inputs else "none"

    # AWQ has moved factors into the norms, so the other tensors are the checkpoint's too.
    floats = {key: t for key, t in own.items() if key.rpartition(".")[0] not in names}
    memo: dict[int, Any] = {}
    for key in floats.keys() & state.keys():
        old = floats[key]
        if state[key].shape != old.shape:
            raise ValueError(f"it is for another model: this one's {key!r} is {list(old.shape)}")
        new = state[key].detach().to("cpu", old.dtype, copy=True)
        memo[id(old)] = nn.Parameter(new, old.requires_grad) if type(old) is nn.Parameter else new
    for key, tensor in (*model.named_parameters(), *model.named_buffers()):
        # IPEX's own checkpoints have nothing but the quantized layers.
        is_needed = tensor.is_meta or (memo and isinstance(tensor, nn.Parameter))
        if is_needed and id(tensor) not in memo and key.rpartition(".")[0] not in names:
            raise ValueError(f"it lacks {key!r}")
    if not inplace:
        return assemble(model, layers, memo)
    for module in model.modules():
        tables: tuple[dict[str, Any], ...] = module._parameters, module._buffers
        for table in tables:
            table.update({name: memo[id(t)] for name, t in table.items() if id(t) in memo})
    return assemble(model, layers, None)
