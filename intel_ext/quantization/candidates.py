"""Which of a model's layers can be quantized, judged by what they compute."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from .configs import Config, Dynamic, WeightOnly

# Groups with fewer inputs, as a depthwise convolution's, are faster in floats.
_FEWEST_GROUP_INPUTS = 16
# Smaller tables, such as those of positions, save little memory.
_FEWEST_EMBEDDINGS = 4096
_PRODUCTS = {"addmm", "mm"}
_BESIDE_A_PRODUCT = {"view", "_unsafe_view", "t", "transpose", "permute", "add", "detach"}
_OF_AN_EMBEDDING = {"embedding", "mul", "_to_copy", "detach"}


@dataclass(frozen=True)
class Candidate:
    name: str
    module: Any
    transposed: bool = False  # its weight is [inputs, outputs]
    factor: float = 1.0  # that an embedding multiplies its rows by

    @property
    def weight(self) -> Tensor:
        weight: Tensor = self.module.weight
        return weight.t() if self.transposed else weight

    @property
    def channels(self) -> int:
        """Of its input."""
        window = window_of(self.module)
        return self.weight.shape[1] * int(window[3] if window else 1)

    @property
    def is_embedding(self) -> bool:
        return isinstance(self.module, nn.Embedding)


def window_of(module: Any) -> tuple[Any, ...]:
    """A convolution's (stride, padding, dilation, groups); for other layers, nothing."""
    if not isinstance(module, nn.Conv1d | nn.Conv2d):
        return ()
    padding: Any = module.padding
    if padding == "same":
        totals = [(k - 1) * d for k, d in zip(module.kernel_size, module.dilation, strict=True)]
        padding = [t // 2 for t in totals] + [t - t // 2 for t in totals]
    elif padding == "valid":
        padding = [0] * len(module.stride)
    return tuple(module.stride), tuple(padding), tuple(module.dilation), module.groups


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


class _OpNames(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


def _is_affine(module: Any, weight: Tensor) -> bool:
    """Whether its own `forward` is one product with `weight`, [outputs, inputs], plus its bias."""
    generator = torch.Generator().manual_seed(0)
    probe = torch.randn(2, 3, weight.shape[1], generator=generator).to(weight)
    try:
        with torch.inference_mode(False), torch.no_grad():
            expected = nn.functional.linear(probe, weight, getattr(module, "bias", None))
            with _OpNames() as ops:
                actual = module.forward(probe)
        products = [name for name in ops.names if name not in _BESIDE_A_PRODUCT]
        allowed = 16 * torch.finfo(weight.dtype).eps * expected.abs().max()
        return (
            len(products) == 1
            and products[0] in _PRODUCTS
            and actual.shape == expected.shape
            and bool((actual - expected).abs().max() <= allowed)
        )
    except Exception:  # it takes something else
        return False


def _embedding_factor(module: Any) -> float | None:
    """If its own `forward` only looks rows up and multiplies them by one number, that number."""
    weight = module.weight
    probe = torch.linspace(0, len(weight) - 1, 6, device=weight.device).long().view(2, 3)
    try:
        with torch.inference_mode(False), torch.no_grad():
            with _OpNames() as ops:
                actual = module.forward(probe)
            expected = weight[probe]
        factor = float(actual.double().norm() / expected.double().norm())
        allowed = 4 * torch.finfo(weight.dtype).eps * actual.abs().max()
        is_plain = ops.names.count("embedding") == 1 and set(ops.names) <= _OF_AN_EMBEDDING
        near = (
            actual.shape == expected.shape and (actual - expected * factor).abs().max() <= allowed
        )
        return factor if is_plain and near else None
    except Exception:  # it takes something else
        return None


def _candidate(name: str, module: nn.Module, config: Config) -> Candidate | None:
    weight = module._parameters.get("weight")
    if type(weight) is not nn.Parameter or not weight.is_floating_point() or not weight.numel():
        return None
    if module._modules or "forward" in vars(module):
        return None
    if has_extra_state(module):  # which a quantized layer would lose
        return None
    forward = type(module).forward
    if isinstance(module, nn.Embedding):
        if not isinstance(config, WeightOnly) or module.max_norm is not None:
            return None
        factor = 1.0 if forward is nn.Embedding.forward else _embedding_factor(module)
        return None if factor is None else Candidate(name, module, factor=factor)
    own = {key for key, t in (module._parameters | module._buffers).items() if t is not None}
    if own - {"weight", "bias"}:
        return None
    if isinstance(module, nn.Conv1d | nn.Conv2d):
        stock = nn.Conv1d if isinstance(module, nn.Conv1d) else nn.Conv2d
        plain = forward is stock.forward and type(module)._conv_forward is stock._conv_forward
        wide = module.groups == 1 or weight.shape[1] >= _FEWEST_GROUP_INPUTS
        wanted = not isinstance(config, Dynamic | WeightOnly) and module.padding_mode == "zeros"
        return Candidate(name, module) if plain and wide and wanted else None
    if weight.dim() != 2:
        return None
    if forward is nn.Linear.forward or _is_affine(module, weight):
        return Candidate(name, module)
    return Candidate(name, module, transposed=True) if _is_affine(module, weight.t()) else None


def find_candidates(caller: str, model: nn.Module, config: Config) -> list[Candidate]:
    named = list(model.named_modules(remove_duplicate=False))
    skipped: set[nn.Module] = set()
    for pattern in config.skip:
        matched = [
            module for name, module in named if name == pattern or fnmatchcase(name, pattern)
        ]
        if not matched:
            raise ValueError(f"{caller}: skip has {pattern!r}, but no module has such a name")
        skipped.update(below for module in matched for below in module.modules())
    # It passes its child's weight to a stock op.
    skipped.update(m.out_proj for _, m in named if isinstance(m, nn.MultiheadAttention))

    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError(
            f"{caller}: a script module cannot be quantized: quantize first, then trace"
        )
    if name := next((name for name, p in model.named_parameters() if p.is_meta), None):
        raise ValueError(f"{caller}: {name!r} is on the meta device, and has no values to round")
    found = [
        candidate
        for name, module in model.named_modules()
        if module not in skipped and (candidate := _candidate(name, module, config))
    ]
    heads = {id(c.module.weight) for c in found if not c.is_embedding}
    found = [
        c
        for c in found
        if not c.is_embedding or len(c.weight) >= _FEWEST_EMBEDDINGS or id(c.weight) in heads
    ]
    if not found:
        raise ValueError(f"{caller}: the model has no float layer that {config} applies to")
    return found
