"""Optimizers for large batches, which scale each parameter's step by its own norm."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from .. import _C


class _Layerwise(Optimizer):
    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        for name, value in defaults.items():
            is_fraction = name in ("betas", "momentum")
            if not all(v >= 0 and (v < 1 or not is_fraction) for v in _numbers(value)):
                bounds = "from 0 up to 1" if is_fraction else "at least 0"
                raise ValueError(f"{type(self).__name__}: {name} must be {bounds}, not {value!r}")
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        work = [(p, g) for g in self.param_groups for p in g["params"] if p.grad is not None]
        if any(p.grad.layout is not torch.strided or p.is_complex() for p, _ in work):
            raise ValueError(f"{type(self).__name__}: expected dense, real gradients")
        if isinstance(self, Lamb) and any(p.dtype == torch.float16 for p, _ in work):
            raise ValueError("Lamb: float16 cannot hold its second moment; keep parameters wider")
        with torch.no_grad():
            for parameter, group in work:
                self._update(parameter, parameter.grad, self.state[parameter], group)
        return loss

    def _update(self, weight: Tensor, gradient: Tensor, state: Any, group: Any) -> None:
        raise NotImplementedError

    def _fuse(self, weight: Tensor, buffers: list[str], *settings: Any) -> bool:
        return not torch.compiler.is_compiling() and _C.layerwise_update(
            weight, self.state, buffers, [float(setting) for setting in settings]
        )


def _numbers(value: Any) -> Any:
    return value if isinstance(value, tuple | list) else (value,)


def _norm(tensor: Tensor) -> Any:
    return torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))


class Lamb(_Layerwise):
    """Adam's step, with weight decay, scaled to `lr` times the weight's norm (You et al., 2019).

    `fused` is accepted as in IPEX. Float32 parameters on the CPU always take our kernel.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        fused: bool = False,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def _update(self, weight: Tensor, gradient: Tensor, state: Any, group: Any) -> None:
        names = ["exp_avg", "exp_avg_sq"]
        if not state:
            state.update({name: torch.zeros_like(weight) for name in names}, step=0)
        state["step"] += 1
        rate, decay, eps, betas = (group[key] for key in ("lr", "weight_decay", "eps", "betas"))
        factors = [1 / (1 - beta ** state["step"]) for beta in betas]
        if self._fuse(weight, names, rate, decay, eps, *betas, *factors, 0):
            return
        first = state["exp_avg"].lerp_(gradient, 1 - betas[0]) * factors[0]
        second = state["exp_avg_sq"].lerp_(gradient.square(), 1 - betas[1]) * factors[1]
        direction = first / (second.sqrt() + eps) + decay * weight
        size, length = _norm(weight), _norm(direction)
        weight -= rate * torch.where((size == 0) | (length == 0), 1, size / length) * direction


class Lars(_Layerwise):
    """SGD whose gradient is scaled to `eeta` times the weight's norm (You et al., 2017)."""

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0,
        weight_decay: float = 0,
        eeta: float = 1e-3,
        epsilon: float = 0,
    ) -> None:
        super().__init__(
            params, lr=lr, momentum=momentum, weight_decay=weight_decay, eeta=eeta, epsilon=epsilon
        )

    def _update(self, weight: Tensor, gradient: Tensor, state: Any, group: Any) -> None:
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        keys = "lr", "weight_decay", "epsilon", "momentum", "eeta"
        rate, decay, eps, momentum, trust = (group[key] for key in keys)
        if self._fuse(weight, ["momentum_buffer"], rate, decay, eps, momentum, 0, 0, 0, trust):
            return
        size, length = _norm(weight), _norm(gradient)
        ratio = trust * size / (length + decay * size + eps)
        step = (
            rate * torch.where((size == 0) | (length == 0), 1, ratio) * (gradient + decay * weight)
        )
        weight -= state["momentum_buffer"].mul_(momentum).add_(step)
