"""Looks for the fastest precision of a model that keeps within a budget of error."""

import dataclasses
import functools
import glob
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from .. import _C
from ..capture import context
from ..capture.runner import runner_of
from ..fusion.options import Options
from ..inspection.difference import relative_rms
from ..inspection.rehearsal import as_arguments, copied_arguments, rehearse
from ..inspection.timing import progress, turn
from ..nn.quantized import QuantizedLayer, QuantizedModule
from ..optimize import optimize
from .calibration import needs_calibration
from .configs import Config
from .conversion import quantize

# Other inputs have other errors, so the worst that is seen must stay this far within the budget.
_MARGIN = 0.9
# A coarser recipe must gain more than timing's noise.
_LEAST_GAIN = 1.03
_ROUNDS = 3
# Two calls of the float model agree within this, unless an output is a timing or the like.
_REPEATABLE = 1e-5
# For finding what each layer adds to the error. A large model's layers are tried in groups.
_PROBING_SECONDS = 8
_FEWEST_GROUPS = 6
_TRIES_AT_MIXING = 3


def switches_of(model: nn.Module) -> dict[str, Any]:
    """Those of `optimize` that an optimized model does not have at their defaults."""
    options = vars(runner.options) if (runner := runner_of(model)) else {}
    changed = {name: value for name, value in options.items() if value != getattr(Options, name)}
    return {name: value for name, value in changed.items() if name not in ("dtype", "epilogues")}


@dataclass(frozen=True)
class Recipe:
    dtype: torch.dtype | None = None
    config: Config | None = None


@dataclass(frozen=True)
class Trial:
    recipe: Recipe
    seconds: float
    speedup: float  # over the float model
    bytes: int  # of its weights and their packed copies
    error: float  # relative RMS, in the worst batch; or the share of the metric that is lost
    qualifies: bool


@dataclass
class _Group:
    names: list[str]
    squared_error: float  # of the model's output, if these alone are quantized
    products: int


def _bytes(model: nn.Module) -> int:
    tensors = filter(_C.is_plain_tensor, (*model.parameters(), *model.buffers()))
    storages = {t.untyped_storage()._cdata: t for t in tensors}
    return sum(t.untyped_storage().nbytes() + _C.kept_bytes(t) for t in storages.values())


def _call(model: nn.Module, batch: Any) -> Any:
    args, kwargs = copied_arguments(*as_arguments(batch))
    return model(*args, **kwargs)


def _answer(model: nn.Module, batch: Any, *observers: object) -> Any:
    """With the same random draws each time, and what the call changes put back."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return rehearse(model, *as_arguments(batch), observers=observers)


def as_batches(caller: str, inputs: Any) -> list[Any]:
    batches = [inputs] if isinstance(inputs, Tensor | Mapping) else inputs
    if not isinstance(batches, Iterable) or not (batches := list(batches)):
        raise ValueError(
            f"{caller}: it needs some batches of real inputs. Each is a tensor, a tuple of "
            "arguments or a dict of keywords"
        )
    return batches


class Search:
    """`budget` is for the relative RMS error, or with a `metric` for the share of that to lose."""

    def __init__(
        self,
        caller: str,
        model: nn.Module,
        batches: list[Any],
        budget: float,
        metric: Callable[[nn.Module], Any] | None,
    ) -> None:
        if any(isinstance(module, QuantizedModule) for module in model.modules()):
            raise ValueError(f"{caller}: the model is quantized already: pass the float one")
        self._caller, self._model, self._batches, self._metric = caller, model, batches, metric
        self._budget = budget if metric else budget * _MARGIN
        # The others show whether the ranges hold beyond these.
        self.calibration = batches[::2]
        progress("trying the float model")
        self._float = self.make(Recipe())
        self._expected = [self._first_call(index) for index in range(len(batches))]
        if not metric and all(relative_rms(each, each) is None for each in self._expected):
            raise ValueError(f"{caller}: the model returns no floats to compare: pass a metric")
        self._counts_numbers = self._numbers_are_results()
        self._score = float(metric(self._float)) if metric else 0.0
        if not math.isfinite(self._score):
            raise ValueError(f"{caller}: the metric of the float model is {self._score}")
        self.trials = [Trial(Recipe(), self._turn(self._float), 1, _bytes(self._float), 0, True)]
        self.refusals: dict[str, str] = {}  # why each recipe has no trial
        self.best, self._best_model = self.trials[0], self._float

    def _first_call(self, index: int) -> Any:
        try:
            return _answer(self._float, self._batches[index])
        except Exception as error:
            raise ValueError(f"{self._caller}: batch {index} failed: {error}") from error

    def _numbers_are_results(self) -> bool:
        """Single floats among the outputs are, unless they drift as timings do."""
        drift = relative_rms(self._first_call(0), self._expected[0], with_numbers=True)
        return (drift or 0) < _REPEATABLE

    @torch.no_grad()
    def _turn(self, model: nn.Module) -> float:
        return turn(lambda: _call(model, self._batches[0]))

    def _error(self, model: nn.Module) -> float:
        if self._metric:
            lost = self._score - float(self._metric(model))
            return lost / max(abs(self._score), math.ulp(0)) if math.isfinite(lost) else math.inf
        return max(
            self._distance(_answer(model, batch), i) for i, batch in enumerate(self._batches)
        )

    def _distance(self, result: Any, batch: int) -> float:
        return relative_rms(result, self._expected[batch], self._counts_numbers) or 0

    def make(self, recipe: Recipe) -> nn.Module:
        model = cast(nn.Module, optimize(self._model, recipe.dtype, **switches_of(self._model)))
        if recipe.config is None:
            return model.eval()
        batches = self.calibration if needs_calibration(recipe.config) else None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "quantize: ")
            return quantize(model.eval(), recipe.config, batches, inplace=True)

    def attempt(self, recipe: Recipe, must_gain: bool = True) -> tuple[Trial, nn.Module] | None:
        """None if the recipe does not apply to this model, or the metric refuses its results."""
        recipe_name = name_of(recipe)
        progress(f"trying {recipe_name}")
        try:
            model = self.make(recipe)
            error = self._error(model)
        except ValueError as reason:
            self.refusals[recipe_name] = str(reason).partition("\n")[0]
            return None
        with torch.no_grad():
            _call(model, self._batches[0])
        # Beside the best so far, since a machine's speed drifts.
        gain = statistics.median(
            self._turn(self._best_model) / self._turn(model) for _ in range(_ROUNDS)
        )
        speedup = self.best.speedup * gain
        seconds = self.trials[0].seconds / speedup
        trial = Trial(recipe, seconds, speedup, _bytes(model), error, error <= self._budget)
        self.trials.append(trial)
        if trial.qualifies and (gain > _LEAST_GAIN or not must_gain):
            self.best, self._best_model = trial, model
        return trial, model

    def attempt_mixed(self, whole: Trial, model: nn.Module, must_gain: bool = True) -> None:
        """Leaves in floats those layers of the quantized `model` that lose most per product."""
        assert whole.recipe.config is not None
        floats = next(t for t in self.trials if t.recipe == Recipe(whole.recipe.dtype))
        if not floats.qualifies or (must_gain and whole.speedup < 1.1 * self.best.speedup):
            return
        progress(f"probing the layers of {name_of(whole.recipe)}")
        groups = sorted(self._probe(model), key=lambda g: g.squared_error / max(g.products, 1))
        products = sum(group.products for group in groups)
        last, skip = whole, list(whole.recipe.config.skip)
        for _ in range(_TRIES_AT_MIXING):
            # Errors add as squares. Nothing is known of how a metric follows them.
            room = (self._budget**2 - floats.error**2) / (last.error**2 - floats.error**2 or 1)
            allowed = sum(g.squared_error for g in groups) * (0.3 if self._metric else 0.9 * room)
            while groups and sum(group.squared_error for group in groups) >= allowed:
                skip += map(glob.escape, groups.pop().names)
            share = sum(group.products for group in groups) / max(products, 1)
            foretold = share * whole.seconds + (1 - share) * floats.seconds
            if not groups or (must_gain and foretold * _LEAST_GAIN > self.best.seconds):
                return
            config = dataclasses.replace(whole.recipe.config, skip=skip)
            found = self.attempt(Recipe(whole.recipe.dtype, config), must_gain)
            if found is None or (last := found[0]).qualifies:
                return

    @torch.no_grad()
    def _probe(self, quantized: nn.Module) -> list[_Group]:
        """Runs the float model with a few of the quantized layers at a time."""
        layers = {n: m for n, m in quantized.named_modules() if isinstance(m, QuantizedLayer) and n}
        products = dict.fromkeys(layers, 0)

        def swap(name: str, module: nn.Module, args: Any, kwargs: Any, result: Any) -> Any:
            if isinstance(result, Tensor):
                products[name] += result.numel() * math.prod(layers[name].weight_shape[1:])
            return layers[name].forward(*args, **kwargs)

        def squared_error(names: Sequence[str]) -> float:
            hooks = [
                self._float.get_submodule(name).register_forward_hook(
                    functools.partial(swap, name), with_kwargs=True, prepend=True
                )
                for name in names
            ]
            try:
                with context.observed(context.run_as_stock):  # or each hook would cost a trace
                    result = _answer(self._float, self._batches[-1], products)
                return min(self._distance(result, -1), 1e6) ** 2
            finally:
                for hook in hooks:
                    hook.remove()

        start = time.perf_counter()
        squared_error([])
        count = max(_FEWEST_GROUPS, int(_PROBING_SECONDS / (time.perf_counter() - start)))
        names, size = list(layers), max(1, -(-len(layers) // count))
        return [
            _Group(own, squared_error(own), sum(map(products.__getitem__, own)))
            for own in (names[first : first + size] for first in range(0, len(names), size))
        ]


def name_of(recipe: Recipe) -> str:
    parts = []
    if config := recipe.config:
        parts.append(f"{type(config).__name__}({getattr(config, 'bits', '')})")
        parts += [f"{len(config.skip)} layers left"] * bool(config.skip)
    if recipe.dtype:
        parts.append(str(recipe.dtype).removeprefix("torch."))
    return ", ".join(parts) or "float"
