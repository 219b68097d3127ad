"""IPEX's `autotune`: the static int8 form of a model that keeps its accuracy."""

import inspect
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..inspection.rehearsal import as_arguments, copied_arguments
from ..inspection.timing import clear_progress
from ..optimize import check_model
from ..optimize.copying import copy_model
from .configs import SmoothQuant, Static
from .preparation import as_before_prepare, prepare
from .search import Recipe, Search, as_batches


def _from_loader(loader: Iterable[Any], samples: int) -> list[Any]:
    """It gives inputs with their labels, or else inputs alone."""
    batches = []
    for batch in loader:
        batches.append(batch[0] if isinstance(batch, tuple | list) and len(batch) == 2 else batch)
        args, kwargs = as_arguments(batches[-1])
        first = next(iter((*args, *kwargs.values())), None)
        if (samples := samples - (len(first) if isinstance(first, Tensor) else 1)) <= 0:
            break
    return batches


def _from_function(model: nn.Module, calibrate: Callable[[nn.Module], Any]) -> list[Any]:
    batches: list[Any] = []

    def note(module: nn.Module, args: Any, kwargs: Any) -> None:
        args, kwargs = copied_arguments(args, kwargs)
        names = [*inspect.signature(module.forward).parameters]
        batches.append(
            dict(zip(names[: len(args)], args, strict=True)) | kwargs if kwargs else args
        )

    watched = copy_model(model, {}).eval()
    watched.register_forward_pre_hook(note, with_kwargs=True)
    with torch.no_grad():
        calibrate(watched)
    return batches


def autotune(
    model: nn.Module,
    calib_dataloader: Iterable[Any] | None = None,
    calib_func: Callable[[nn.Module], Any] | None = None,
    eval_func: Callable[[nn.Module], Any] | None = None,
    op_type_dict: object = None,
    smoothquant_args: Mapping[str, Any] | None = None,
    sampling_sizes: Sequence[int] | None = None,
    accuracy_criterion: Mapping[str, float] | None = None,
    tuning_time: int = 0,
) -> nn.Module:
    """Returns a prepared, calibrated model for `convert`. Sensitive layers may stay in floats.

    The search is that of `intel_ext.tune`, and is short whatever `tuning_time` is.
    """
    check_model("autotune", model)
    if op_type_dict:
        raise ValueError("autotune: op_type_dict is not read: use quantize() with a config's skip")
    ((kind, budget),) = (accuracy_criterion or {"relative": 0.01}).items()
    if kind not in ("relative", "absolute"):
        raise ValueError(f"autotune: the criterion must be relative or absolute, not {kind!r}")
    model = as_before_prepare(model)
    if calib_func:
        batches = _from_function(model, calib_func)
    else:
        batches = _from_loader(calib_dataloader or (), max(sampling_sizes or [100]))
    batches = as_batches("autotune", batches)
    if eval_func and kind == "absolute":
        budget /= abs(float(eval_func(copy_model(model, {}).eval()))) or 1
    alpha = (smoothquant_args or {}).get("alpha", 0.5)
    alpha = statistics.median(alpha) if isinstance(alpha, list) else alpha
    config = (
        Static() if smoothquant_args is None else SmoothQuant(0.5 if alpha == "auto" else alpha)
    )

    search = Search("autotune", model, batches, budget, eval_func)
    search.calibration = batches if eval_func else search.calibration
    found = search.attempt(Recipe(None, config), must_gain=False)
    if found and not found[0].qualifies:
        search.attempt_mixed(*found, must_gain=False)
    clear_progress()
    if found and search.best.recipe.config is None:
        raise ValueError(
            f"autotune: no int8 form keeps the criterion; all in int8 loses {found[0].error:.1%}"
        )
    # If the config did not apply, this or `convert` says why.
    prepared = prepare(model, search.best.recipe.config or config)
    with torch.no_grad():
        for args, kwargs in map(as_arguments, search.calibration):
            prepared(*args, **kwargs)
    return prepared
