"""How much each quantized layer adds to a model's error."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ..inspection.rehearsal import rehearse
from ..inspection.report import Quantized
from ..nn.quantized import QuantizedLayer, QuantizedModule


def _input_errors(model: nn.Module, args: Any, kwargs: Any) -> dict[nn.Module, float]:
    squares: dict[nn.Module, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))

    def compare(layer: Any, args: Any, kwargs: Any, result: Tensor) -> None:
        exact = layer._unrounded(*args, **kwargs)
        squares[layer] += torch.stack([torch.dist(result.float(), exact), exact.norm()]).cpu() ** 2

    # A subclass's own `forward` may do more than the product.
    layers = [
        module for module in model.modules() if type(module).forward is QuantizedLayer.forward
    ]
    hooks = [m.register_forward_hook(compare, prepend=True, with_kwargs=True) for m in layers]
    try:
        rehearse(model, args, kwargs, observers=[compare])
    finally:
        for hook in hooks:
            hook.remove()
    return {
        layer: float((missed / total).sqrt()) if missed else 0.0
        for layer, (missed, total) in squares.items()
    }


def layer_errors(model: nn.Module, args: Any, kwargs: Any) -> tuple[Quantized, ...]:
    """Given arguments, it calls the model on them."""
    layers = {n: m for n, m in model.named_modules() if isinstance(m, QuantizedModule)}
    measured = _input_errors(model, args, kwargs) if layers and (args or kwargs) else {}
    return tuple(
        Quantized(name, layer.scheme, layer.weight_error, measured.get(layer))
        for name, layer in layers.items()
    )
