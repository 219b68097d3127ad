"""`tune`: which precisions to try, and what the user is told."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import nn

from .inspection.report import table
from .inspection.timing import clear_progress
from .optimize import check_model, defaults, is_captured
from .quantization.calibration import needs_calibration
from .quantization.configs import Config, Dynamic, Static, WeightOnly
from .quantization.search import Recipe, Search, as_batches, name_of, switches_of

Model = TypeVar("Model", bound=nn.Module)


def tune(
    model: Model,
    inputs: Iterable[Any],
    max_error: float = 0.01,
    metric: Callable[[nn.Module], Any] | None = None,
) -> Model:
    """Returns the fastest copy of `model` within the budget, optimized and in eval mode.

    It prints what each precision gained and lost, and the line of code that rebuilds the winner.

    Args:
        model: any `nn.Module`. It stays as it is.
        inputs: batches of real inputs. Each is a tensor, a tuple of arguments or a dict of
            keywords. The first is timed. `Static` is tried only if there are several.
        max_error: the RMS error of any output for any batch, relative to that output's RMS.
        metric: a function that scores a model, where higher is better. `max_error` is then the
            share of the float model's score that may be lost.
    """
    check_model("tune", model)
    if type(max_error) not in (int, float) or not 0 <= max_error < math.inf:
        raise ValueError(f"tune: max_error must be a number of at least 0, but got {max_error!r}")
    if metric is not None and not callable(metric):
        raise TypeError(f"tune: metric must be a function of a model, but got {metric!r}")
    if is_captured(model):
        raise TypeError("tune: a script module or an exported one cannot be quantized: tune first")
    if defaults.fp32_mode != "FP32":
        raise ValueError(
            f"tune: it measures errors from fp32, but set_fp32_math_mode set {defaults.fp32_mode}"
        )
    batches = as_batches("tune", inputs)
    with torch.random.fork_rng(devices=[]):
        search = Search("tune", model, batches, max_error, metric)
        for dtype in (torch.float16, torch.bfloat16):
            search.attempt(Recipe(dtype))
        # For the layers that a config leaves in floats.
        rest = search.best.recipe.dtype
        configs: list[Config] = [WeightOnly(8), Dynamic(), Static(), WeightOnly(4)]
        for config in configs:
            if needs_calibration(config) and len(batches) == 1:
                continue
            found = search.attempt(Recipe(rest, config))
            if found and not found[0].qualifies:
                search.attempt_mixed(*found)
        best = search.make(search.best.recipe)  # whose state no call has changed
    clear_progress()
    print(*_summary(search, max_error, "metric lost" if metric else "error"), sep="\n")
    print(f"model = {_code(search.best.recipe, switches_of(model))}")
    return cast(Model, best)


def _code(recipe: Recipe, switches: dict[str, Any]) -> str:
    arguments = [str(recipe.dtype)] * bool(recipe.dtype) + [f"{k}={v}" for k, v in switches.items()]
    model = f"intel_ext.optimize({', '.join(['model.eval()', *arguments])})"
    if (config := recipe.config) is None:
        return model
    settings = [
        f"{field.name}={getattr(config, field.name)!r}"
        for field in dataclasses.fields(config)
        if getattr(config, field.name) != field.default
    ]
    made = f"intel_ext.quantization.{type(config).__name__}({', '.join(settings)})"
    batches = ", list(inputs)[::2]" * needs_calibration(config)
    return f"intel_ext.quantize({model if arguments else 'model'}, {made}{batches})"


def _summary(search: Search, budget: float, loss: str) -> list[str]:
    rows = [["precision", "ms", "speed-up", "MB", loss, ""]]
    for trial in search.trials:
        verdict = "chosen" if trial is search.best else "" if trial.qualifies else "over the budget"
        if not trial.qualifies and trial.error <= budget:
            verdict = "too near the budget"
        figures = f"{trial.seconds * 1e3:.2f}", f"{trial.speedup:.2f}", f"{trial.bytes / 1e6:.1f}"
        rows.append([name_of(trial.recipe), *figures, f"{trial.error:.2%}", verdict])
    lines = table(rows)
    lines += [f"{name} was left out: {reason}" for name, reason in search.refusals.items()]
    if search.best.recipe == Recipe():
        qualifies = any(trial.qualifies for trial in search.trials[1:])
        fails = "that keeps the budget is faster" if qualifies else "keeps the budget"
        lines.append(f"No lower precision {fails}, so this is the float model.")
    return lines
