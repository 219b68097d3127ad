"""Copies a model so that the copy is independent of the original."""

import copy
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def copy_model(model: Model, memo: dict[int, Any]) -> Model:
    for module in model.modules():
        for value in (*vars(module).values(), *module.buffers(recurse=False)):
            # Pruning and weight_norm leave such tensors behind, and deepcopy refuses them.
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    try:
        with torch.enable_grad():  # or a script module's parameters stop requiring gradients
            duplicate = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"optimize: the model cannot be copied ({error}); inplace=True needs no copy"
        ) from error

    # TorchScript copies a parameter with `clone`, so its gradient would go to the original.
    for module in duplicate.modules():
        if isinstance(module, torch.jit.ScriptModule):
            for parameter in module.parameters(recurse=False):
                if not parameter.is_leaf:
                    parameter.detach_().requires_grad_()

    rebind_functions(duplicate, memo)
    return duplicate


def rebind_functions(duplicate: nn.Module, memo: dict[int, Any]) -> None:
    for module in duplicate.modules():
        state = vars(module)
        hooks = [v for k, v in state.items() if k.endswith("_hooks") and isinstance(v, dict)]
        for entries in (state, *hooks):
            for key, value in entries.items():
                entries[key] = _rebound(value, memo)


def _rebound(function: Any, memo: dict[int, Any]) -> Any:
    """Deepcopy shares functions, so a hook closed over the model would write to the original."""
    if type(function) is not FunctionType or not function.__closure__:
        return function

    def rebound(cell: CellType) -> CellType:
        try:
            return CellType(memo[id(cell.cell_contents)])
        except (KeyError, ValueError):  # not of the model, or empty
            return cell

    closure = tuple(map(rebound, function.__closure__))
    if all(a is b for a, b in zip(closure, function.__closure__, strict=True)):
        return function
    result = FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, closure
    )
    result.__kwdefaults__ = function.__kwdefaults__
    vars(result).update(vars(function))
    return result
