"""Puts quantized layers into a model, in the place of its float ones."""

import copy
import sys
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor, nn

from ..capture import runner
from ..fusion import Options
from ..inspection.reach import hook_tables
from ..nn.derived import can_derive_from, derive
from ..nn.pretrained import block_saving, saves_itself
from ..nn.quantized import QuantizedEmbedding, QuantizedExperts, QuantizedLayer, QuantizedModule
from ..optimize import apply_options
from ..optimize.copying import copy_model
from .candidates import keeps_forward
from .registration import quantizers

Model = TypeVar("Model", bound=nn.Module)
# By the module that each replaces or, for a stack of experts, by the parameter.
Layers = dict[Any, QuantizedModule]


def _take_over(old: Any, new: QuantizedModule, memo: dict[int, Any] | None) -> None:
    """The float module's class, attributes and hooks."""
    if memo is None:
        vars(new).update(hook_tables(old))
    for name, value in vars(old).items():
        if not hasattr(new, name) and name not in ("_hf_hook", "_old_forward"):
            vars(new)[name] = value if memo is None else copy.deepcopy(value, memo)
    if isinstance(old, QuantizedModule):
        new.__class__ = type(old)
    elif can_derive_from(type(old)):
        new.__class__ = derive(type(new), type(old), keeps_forward(old))
        new.adds_bias = new.bias is not None and getattr(old, "bias", None) is None
    if hook := vars(old).get("_hf_hook"):
        sys.modules["accelerate.hooks"].add_hook_to_module(new, hook)


def _put_stacks(model: nn.Module, stacks: dict[int, QuantizedModule]) -> None:
    for module in list(model.modules()):
        for name, parameter in list(module._parameters.items()):
            if (stack := stacks.get(id(parameter))) is not None:
                del module._parameters[name]
                module.add_module(name, stack)
                if not isinstance(module, QuantizedExperts):
                    module.__class__ = derive(QuantizedExperts, type(module))


def _note_ties(layers: list[QuantizedModule]) -> None:
    for table in (layer for layer in layers if isinstance(layer, QuantizedEmbedding)):
        tied = (layer for layer in layers if layer.weight_levels is table.weight_levels)
        table.heads = tuple(layer for layer in tied if isinstance(layer, QuantizedLayer))


def _prepare_saving(module: nn.Module) -> bool:
    """Returns whether there is a quantized layer in or below it that no library can save."""
    if not any(isinstance(below, QuantizedModule) for below in module.modules()):
        return False
    if found := quantizers():
        found.attach(module)
    unsaved = [_prepare_saving(child) for child in module.children()]
    if saves_itself(module) or not (isinstance(module, QuantizedModule) or any(unsaved)):
        return False
    block_saving(module)
    return True


def assemble(
    model: Model, layers: Layers, memo: dict[int, Any] | None, skip_padding: bool = False
) -> Model:
    """Puts each layer in place of its key. With a `memo` for `deepcopy`, it does so in a copy."""
    found = runner.runner_of(model)
    modules = {old: new for old, new in layers.items() if not isinstance(old, Tensor)}
    stacks = {id(old): new for old, new in layers.items() if isinstance(old, Tensor)}
    if memo is not None:
        memo.update((key, nn.Parameter()) for key in stacks)  # so that they are not copied
        stacks = {id(memo[key]): stack for key, stack in stacks.items()}
        model = copy_model(model, memo, modules)
    elif model in modules:
        model = modules[model]  # type: ignore[assignment]
    else:
        for parent in list(model.modules()):
            for name, child in parent._modules.items():
                if child in modules:
                    parent._modules[name] = modules[child]
    for old, new in modules.items():
        _take_over(old, new, memo)
    _put_stacks(model, stacks)
    _note_ties(list(modules.values()))
    options = found.options if found else Options()
    apply_options(model.eval(), replace(options, skip_padding=options.skip_padding or skip_padding))
    _prepare_saving(model)
    return model
