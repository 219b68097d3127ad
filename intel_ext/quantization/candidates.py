"""Which of a model's layers can be quantized, judged by what they compute."""

import dis
import inspect
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ..nn.derived import can_derive_from
from ..nn.quantized import TENSORS, QuantizedLayer
from .configs import Config, Dynamic, WeightOnly

# Groups with fewer inputs, as a depthwise convolution's, are faster in floats.
_FEWEST_GROUP_INPUTS = 16
# Smaller tables, such as those of positions, save little memory.
FEWEST_TOKENS = 4096
# What a quantized layer would take from a subclass that it keeps.
_SETTINGS = "factor", "weight_shape", "group_size", "rounding", "dtype", "window", "anchor"
_OUR_NAMES = {*TENSORS, *_SETTINGS, *dir(QuantizedLayer)} - {"weight", "bias", *dir(nn.Linear)}
_PRODUCTS = {"addmm", "mm"}
_BESIDE_A_PRODUCT = {"view", "_unsafe_view", "t", "transpose", "permute", "add", "detach"}
_OF_AN_EMBEDDING = {"embedding", "mul", "_to_copy", "detach"}


@dataclass(frozen=True)
class Candidate:
    name: str
    module: Any
    transposed: bool = False  # its weight is [inputs, outputs]
    factor: float = 1.0  # that an embedding multiplies its rows by
    parameter: str = "weight"  # or else the name of a stack of experts

    @property
    def stored(self) -> Tensor:
        stored: Tensor = getattr(self.module, self.parameter)
        return stored

    @property
    def weight(self) -> Tensor:
        return self.stored.mT if self.transposed else self.stored

    @property
    def is_stack(self) -> bool:
        return self.parameter != "weight"

    @property
    def replaced(self) -> Any:
        """The module, or for a stack the parameter."""
        return self.stored if self.is_stack else self.module

    @property
    def groups(self) -> int:
        """A convolution's, or a stack's experts."""
        window = window_of(self.module)
        return window[3] if window else len(self.weight) if self.is_stack else 1

    @property
    def channels(self) -> int:
        """Of a layer's input."""
        return self.weight.shape[1] * self.groups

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


def _is_closed(module: nn.Module) -> bool:
    """Whether its `forward` does the same on every call, so that one call shows all of it."""
    cls = type(module)
    for forward in (vars(c)["forward"] for c in cls.__mro__ if "forward" in vars(c)):
        if any(forward is c.forward for c in (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d)):
            return True
        if type(forward) is not FunctionType or len(inspect.signature(forward).parameters) != 2:
            return False
        code = forward.__code__
        if {*code.co_freevars} - {"__class__"} or any(
            step.opcode in dis.hasjrel or step.opname.startswith(("STORE_ATTR", "STORE_GLOBAL"))
            for step in dis.get_instructions(code)
        ):
            return False
        for name in set(code.co_names) - {"weight", "bias", "forward", "to", "float", "type"}:
            value = getattr(module, name, forward.__globals__.get(name))
            is_size = type(value) is int and value in module.weight.shape  # type: ignore[operator]
            is_factor = isinstance(module, nn.Embedding) and isinstance(value, float | Tensor)
            is_torchs = isinstance(value, ModuleType) and value.__name__.split(".")[0] == "torch"
            if not (is_size or is_factor or is_torchs) and (
                hasattr(module, name) or name in forward.__globals__
            ):
                return False
        if "forward" not in code.co_names:
            break
    return True


def keeps_forward(module: nn.Module) -> bool:
    """A subclass may have arguments and switches. Its quantized layer then runs its code."""
    return isinstance(module, nn.Linear) and type(module).forward is not nn.Linear.forward


def _has_own_forward(module: nn.Module) -> bool:
    """On the instance. That of accelerate's hooks is put on the new layer too."""
    hooked = getattr(vars(module).get("_old_forward"), "__func__", None) is type(module).forward
    return "forward" in vars(module) and not (hooked and "_hf_hook" in vars(module))


def _is_float_weight(weight: object) -> bool:
    return type(weight) is nn.Parameter and weight.is_floating_point() and weight.numel() > 0


def stacks_of(name: str, module: Any) -> list[Candidate]:
    """If it is written to transformers' interface for experts, its two 3-D weights."""
    code = getattr(type(module).forward, "__code__", None)
    if "experts_interface" not in getattr(code, "co_freevars", ()) or "forward" in vars(module):
        return []
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    weights = [module._parameters.get(own) for own in names]
    if getattr(module, "_is_expert_parallel", False) or not all(map(_is_float_weight, weights)):
        return []
    return [
        Candidate(f"{name}.{own}".lstrip("."), module, module.is_transposed, parameter=own)
        for own in names
    ]


def candidate_of(name: str, module: Any, config: Config) -> Candidate | None:
    weight = module._parameters.get("weight")
    if not _is_float_weight(weight) or not can_derive_from(type(module)):
        return None
    if module._modules or _has_own_forward(module):
        return None
    if has_extra_state(module):  # which a quantized layer would lose
        return None
    is_static = not isinstance(config, Dynamic | WeightOnly)
    if keeps_forward(module):
        # Calibration sees the module's input, which need not be the product's.
        if is_static or _OUR_NAMES & set(dir(module)):
            return None
    elif not _is_closed(module):
        return None
    forward = type(module).forward
    if isinstance(module, nn.Embedding):
        has_more = module.state_dict().keys() != {"weight"}
        if not isinstance(config, WeightOnly) or module.max_norm is not None or has_more:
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
        wanted = is_static and module.padding_mode == "zeros"
        return Candidate(name, module) if plain and wide and wanted else None
    if weight.dim() != 2:
        return None
    if forward is nn.Linear.forward or _is_affine(module, weight):
        return Candidate(name, module)
    return Candidate(name, module, transposed=True) if _is_affine(module, weight.t()) else None


def modules_to_try(caller: str, model: nn.Module, config: Config) -> dict[str, nn.Module]:
    named = list(model.named_modules(remove_duplicate=False))
    skipped: list[nn.Module] = []
    for pattern in config.skip:
        matched = [
            module for name, module in named if name == pattern or fnmatchcase(name, pattern)
        ]
        if not matched:
            raise ValueError(f"{caller}: skip has {pattern!r}, but no module has such a name")
        skipped += matched
    for _, module in named:
        if isinstance(module, nn.MultiheadAttention):  # it passes its child's weight to a stock op
            skipped.append(module.out_proj)
        adapters = getattr(type(module), "adapter_layer_names", ())  # PEFT's, which are trained
        skipped += [child for name, child in module.named_children() if name in adapters]
    below = {module for root in skipped for module in root.modules()}
    return {name: module for name, module in model.named_modules() if module not in below}


def candidates_among(
    model: nn.Module, modules: dict[str, nn.Module], config: Config
) -> list[Candidate]:
    found = []
    for name, module in modules.items():
        own = candidate_of(name, module, config)
        found += [own] if own else stacks_of(name, module)
    heads = {id(c.stored) for c in found if not c.is_embedding}
    taken = {c.module for c in found}
    # A table that a float layer shares would only be kept twice.
    kept = {id(p) for m in model.modules() if m not in taken for p in m.parameters(recurse=False)}
    return [
        c
        for c in found
        if not c.is_embedding
        or (id(c.stored) not in kept and (len(c.weight) >= FEWEST_TOKENS or id(c.stored) in heads))
    ]


def find_candidates(caller: str, model: nn.Module, config: Config) -> list[Candidate]:
    modules = modules_to_try(caller, model, config)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError(
            f"{caller}: a script module cannot be quantized: quantize first, then trace"
        )
    if name := next((name for name, p in model.named_parameters() if p.is_meta), None):
        raise ValueError(f"{caller}: {name!r} is on the meta device, and has no values to round")
    if not (found := candidates_among(model, modules, config)):
        raise ValueError(f"{caller}: the model has no float layer that {config} applies to")
    return found
