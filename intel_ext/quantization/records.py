"""A quantized layer as its settings in JSON and its tensors, as files hold it."""

from typing import Any

import torch
from torch import Tensor, nn

from ..nn.quantized import QuantizedEmbedding, QuantizedLayer, QuantizedModule, QuantizedStack
from ..ops.rounding import LEAST_SCALE
from .candidates import window_of


def record_of(layer: QuantizedModule) -> dict[str, Any]:
    return {
        "embedding": isinstance(layer, QuantizedEmbedding),
        "stack": isinstance(layer, QuantizedStack),
        "adds_bias": layer.adds_bias,
        "shape": layer.weight_shape,
        "group_size": layer.group_size,
        "rounding": layer.rounding,
        "dtype": str(layer.dtype).removeprefix("torch."),
        "error": layer.weight_error,
        "window": layer.window,
        "transposed": layer.transposed_weight,
        "factor": layer.factor,
    }


def check_unsummed(layer: QuantizedModule) -> None:
    """Finds zeroed stretches in a file without checksums: a weight that set a scale has a level."""
    if not (layer.weight_scale > 0).all():
        raise ValueError("its weight_scale is not positive")
    used = layer.weight_levels.any(3)
    if layer.group_size:
        quads = layer.group_size // (4 if layer.weight_zero is None else 8)
        used = torch.stack([group.any(1) for group in used.split(quads, 1)], 1)
    else:
        groups = layer._groups
        used = used.any(1).view(groups, -1)[:, : layer.weight_shape[0] // groups].flatten()
    expected = layer.weight_scale > 2 * LEAST_SCALE
    if layer.weight_zero is not None:  # without positive weights, all may be at the lowest level
        expected &= layer.weight_zero < 15
    if (expected & ~used.bool()).any():
        raise ValueError("a stretch of its weight_levels is blank")


def layer_of(record: Any, own: dict[str, Tensor | None]) -> QuantizedModule:
    """Raises unless its parts fit one another."""
    cls: type[QuantizedModule] = QuantizedEmbedding if record["embedding"] else QuantizedLayer
    cls = QuantizedStack if record.get("stack") else cls
    shape, dtype = tuple(record["shape"]), getattr(torch, record["dtype"])
    window = tuple(tuple(part) if isinstance(part, list) else part for part in record["window"])
    settings = shape, record["group_size"], record["rounding"], dtype, float(record["error"])
    layer = cls(own, *settings, window, bool(record["transposed"]))
    layer.factor = float(record["factor"])
    layer.adds_bias = bool(record.get("adds_bias", record["rounding"] == "static"))
    if not layer.weight_scale.isfinite().all():
        raise ValueError("its weight_scale is not finite")
    if (factors := layer.smoothing) is not None and not (factors.isfinite() & (factors > 0)).all():
        raise ValueError("its smoothing is not positive and finite")
    order = layer.input_order
    if order is not None and not torch.equal(order.sort().values, torch.arange(shape[1])):
        raise ValueError("its input_order does not have each input once")
    if layer.input_grid is not None:
        scale, zero = layer.input_grid.tolist()
        if not 0 < scale < torch.inf or zero not in range(256):
            raise ValueError("its input_grid is out of range")

    # On the meta device, the op makes its checks and computes nothing.
    hollow = cls(
        {k: None if t is None else t.to("meta") for k, t in own.items()}, *settings, window
    )
    hollow._dequantized()
    if isinstance(hollow, QuantizedLayer):
        spans = [k * d for k, d in zip(shape[2:], window[2], strict=True)] if window else []
        hollow(torch.empty(1, shape[1] * hollow._groups, *spans, dtype=dtype, device="meta"))
    return layer


def difference(old: Any, new: QuantizedModule) -> str | None:
    """How the module, or the stack's parameter, is not what `new` was made of."""
    weight = old if isinstance(old, Tensor) else getattr(old, "weight", None)
    if not isinstance(weight, Tensor):
        return "is no layer with a weight"
    if weight.shape != new.weight.shape:
        return f"has a weight of shape {list(weight.shape)}, not {list(new.weight.shape)}"
    if isinstance(old, nn.Embedding | QuantizedEmbedding) != isinstance(new, QuantizedEmbedding):
        return "is another kind of layer"
    may_add = new.adds_bias or getattr(old, "adds_bias", False)
    if (getattr(old, "bias", None) is None) != (new.bias is None) and not may_add:
        return "differs in having a bias"
    window = old.window if isinstance(old, QuantizedModule) else window_of(old)
    if window != new.window or getattr(old, "padding_mode", "zeros") != "zeros":
        return "has another stride, padding, dilation or groups"
    return None
