"""Watches layers' inputs, and chooses the grid that each is rounded to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..inspection.rehearsal import as_arguments, rehearse
from .candidates import Candidate, window_of
from .configs import Config, SmoothQuant, Static

_BINS = 4096
_LIMITS_TRIED = 200
# Keeps a channel that calibration never excited from being scaled up without bound.
_LEAST_SHARE = 1e-3
# A layer's loss is measured on about this many rows of its input, and on its largest few.
_SAMPLED_ROWS = 96
_LARGEST_ROWS = 4
# The RMS error, from rounding its input, above which a layer gets a finer form. An input without
# outliers costs 1%. A convolution's next form is floats, which is a larger step.
_MOST_LINEAR_LOSS = 0.03
_MOST_CONVOLUTION_LOSS = 0.15
_NAMES_SHOWN = 4
_A_BATCH = "a tensor, a tuple of arguments or a dict of keywords, with the labels left out"


@dataclass(frozen=True)
class InputRounding:
    grid: Tensor  # (scale, zero)
    means: Tensor  # of each channel
    smoothing: Tensor | None
    loses_much: bool = False


def _grid(low: float, high: float) -> Tensor:
    """The finest that has zero on it and covers the range, which must include zero."""
    scale = max((high - low) / 255, 1e-30)
    return torch.tensor([scale, round(-low / scale)], dtype=torch.float32, device="cpu")


class Sample:
    """Rows from all over a layer's inputs, and the largest ones."""

    def __init__(self) -> None:
        self.spread = self.largest = torch.empty(0, device="cpu")
        self.keys = torch.empty(0, device="cpu")  # random, one for each of `spread`
        self.calls = 0

    def add(self, rows: Tensor) -> None:
        self.calls += 1
        generator = torch.Generator().manual_seed(self.calls)
        keys = torch.rand(len(rows), generator=generator, device="cpu")
        keys, picks = keys.topk(min(_SAMPLED_ROWS, len(keys)))
        keys, spread = torch.cat([self.keys, keys]), torch.cat([self.spread, rows[picks]])
        self.keys, picks = keys.topk(min(_SAMPLED_ROWS, len(keys)))
        self.spread = spread[picks]
        self.largest = _largest(torch.cat([self.largest, _largest(rows)]))

    def loses_much(self, candidate: Candidate, grid: Tensor, smoothing: Tensor | None) -> bool:
        """Each row counts alike, so that a few huge ones do not hide that the rest are lost.

        Nor does what all of a linear layer's rows share, such as the offset of logits.
        """
        window = window_of(candidate.module)
        # One clipped token can spoil all that attend to it. One pixel spoils little.
        rows = self.spread if window else torch.cat([self.spread, self.largest])
        step = grid[0] if smoothing is None else grid[0] / smoothing
        missed = ((rows / step + grid[1]).round().clamp(0, 255) - grid[1]) * step - rows
        groups, weight = candidate.groups, candidate.weight.detach().float().cpu()
        matrices = weight.movedim(1, -1).reshape(groups, -1, weight.shape[1])
        sizes, errors = (
            (x.view(len(x), groups, -1).transpose(0, 1) @ matrices.mT).norm(dim=(0, 2))
            for x in (rows if window else rows - self.spread.median(0).values, missed)
        )
        losses = (errors / sizes.clamp(min=sizes.median())).nan_to_num(0, 0)
        most = _MOST_CONVOLUTION_LOSS if window else _MOST_LINEAR_LOSS
        return float(losses.square().mean().sqrt()) > most


def _largest(rows: Tensor) -> Tensor:
    peaks = torch.maximum(rows.amax(1), -rows.amin(1))
    return rows[peaks.topk(min(_LARGEST_ROWS, len(rows))).indices]


class Observer:
    """A forward pre-hook. It keeps each channel's range and sum, and on request a histogram."""

    sample: Sample | None = None

    def __init__(self, candidate: Candidate, config: Config) -> None:
        self.name = candidate.name
        self.channel_axis = 1 - candidate.weight.dim()
        self.sums = torch.zeros((), dtype=torch.float64, device="cpu")
        self.rows = 0
        self.ranges: tuple[Tensor, Tensor] | None = None
        wanted = isinstance(config, Static) and config.observer == "histogram"
        self.counts = torch.zeros(_BINS, dtype=torch.float64, device="cpu") if wanted else None
        self.reach = 0.0  # the histogram's, to either side of zero

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        x = next(iter((*args, *kwargs.values()))).detach().float().cpu()
        if x.is_nested:
            x = torch.cat(x.unbind())
        if not x.numel():
            return
        rows = x.movedim(self.channel_axis, -1).reshape(-1, x.shape[self.channel_axis])
        low, high = rows.amin(0), rows.amax(0)
        if not (low.isfinite().all() and high.isfinite().all()):
            raise ValueError(f"calibration gave layer {self.name!r} an input that is not finite")
        if self.ranges is not None:
            low, high = low.minimum(self.ranges[0]), high.maximum(self.ranges[1])
        self.ranges = low, high
        self.sums = self.sums + rows.sum(0, dtype=torch.float64)
        self.rows += len(rows)
        self.sample = self.sample or Sample()
        self.sample.add(rows)
        peak = float(torch.maximum(-low, high).max())
        if self.counts is not None and peak > 0:
            self._count(self.counts, rows, peak)

    def _count(self, counts: Tensor, values: Tensor, peak: float) -> None:
        self.reach = self.reach or peak
        while self.reach < peak:
            self.reach *= 2
            merged = counts.view(-1, 2).sum(1)
            counts.zero_()[_BINS // 4 : -_BINS // 4] = merged
        # Zeros lie on every grid. In float32, counts would stop growing at 2^24.
        counts += torch.histc(values[values != 0].double(), _BINS, -self.reach, self.reach)

    def _best_range(self, counts: Tensor, low: float, high: float) -> tuple[float, float]:
        """Weighs the error of clipping against that of rounding, which is step^2 / 12."""
        centres = (torch.arange(_BINS).to(counts) + 0.5 - _BINS / 2) * (2 * self.reach / _BINS)
        shares = torch.linspace(1, 1 / _LIMITS_TRIED, _LIMITS_TRIED).to(counts)[:, None]
        limits = shares * max(-low, high)
        lows, highs = (-limits).clamp(min=low), limits.clamp(max=high)
        centres = centres.clamp(low, high)
        errors = (centres - centres.clamp(lows, highs)) ** 2 + ((highs - lows) / 255) ** 2 / 12
        best = (errors @ counts).argmin()
        return float(lows[best]), float(highs[best])

    def choose(self, candidate: Candidate, config: Config) -> InputRounding | None:
        """None if it has seen nothing."""
        if self.ranges is None:
            return None
        lows, highs = self.ranges
        weight, smoothing = candidate.weight, None
        if isinstance(config, SmoothQuant) and weight.dim() == 2:
            peaks = torch.maximum(-lows, highs), weight.detach().abs().amax(0).float().cpu()
            inputs, weights = ((p / p.max()).nan_to_num(1).clamp(min=_LEAST_SHARE) for p in peaks)
            smoothing = weights ** (1 - config.alpha) / inputs**config.alpha
            lows, highs = lows * smoothing, highs * smoothing
        low, high = min(float(lows.min()), 0), max(float(highs.max()), 0)
        if self.counts is not None and self.reach:
            low, high = self._best_range(self.counts, low, high)
        grid = _grid(low, high)
        with torch.autocast("cpu", enabled=False):
            loses_much = bool(self.sample and self.sample.loses_much(candidate, grid, smoothing))
        return InputRounding(grid, (self.sums / self.rows).float(), smoothing, loses_much)


class Samples:
    """A forward pre-hook of the whole model. It notes whether the model was given any data."""

    def __init__(self) -> None:
        self.calls = 0  # but for those on empty tensors
        self.has_values = False

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self.calls += not tensors or any(t.numel() for t in tensors)
        # What is no plain tensor may hold anything.
        plain = [t for t in tensors if t.layout == torch.strided and not t.is_nested]
        blank = [leaf for leaf in leaves if isinstance(leaf, bool | None)]
        opaque = not plain or len(plain) + len(blank) < len(leaves)
        self.has_values = self.has_values or opaque or any(t.any() for t in plain)


def listed(names: Iterable[str]) -> str:
    shown = [repr(name) for name in names]
    more = len(shown) - _NAMES_SHOWN
    return ", ".join(shown[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def needs_calibration(config: Config) -> bool:
    return isinstance(config, Static | SmoothQuant)


def calibrated(candidates: list[Candidate], config: Config) -> list[Candidate]:
    """Those whose inputs are watched. A stack is not: each expert sees too few rows."""
    return [c for c in candidates if needs_calibration(config) and not c.is_stack]


def chosen_roundings(
    caller: str,
    candidates: list[Candidate],
    observers: list[Observer],
    samples: Samples,
    config: Config,
) -> dict[str, InputRounding]:
    """For each layer that was called. Raises if what they saw says nothing of real inputs."""
    ranges = {o.name: torch.cat(o.ranges) for o in observers if o.ranges is not None}
    if not ranges and not samples.calls:
        raise ValueError(f"{caller}: the calibration data is empty")
    if not ranges:
        raise ValueError(
            f"{caller}: in eval mode the model called none of the layers that "
            f"{'skip leaves' if config.skip else 'there are'} to quantize: "
            f"{listed(c.name for c in candidates)}"
        )
    if samples.calls and not samples.has_values:
        raise ValueError(f"{caller}: the calibration data is all zeros: use real inputs")
    if idle := [name for name, extremes in ranges.items() if not extremes.any()]:
        raise ValueError(
            f"{caller}: calibration gave {listed(idle)} nothing but zeros, so every input would "
            "be rounded to zero: use real inputs, or skip such layers"
        )
    pairs = zip(calibrated(candidates, config), observers, strict=True)
    return {c.name: chosen for c, observer in pairs if (chosen := observer.choose(c, config))}


def _call(
    model: nn.Module, index: int, batch: Any, observers: list[Observer], samples: Samples
) -> None:
    args, kwargs = as_arguments(batch)
    try:
        rehearse(model, args, kwargs, observers=observers)
    except Exception as error:
        raise ValueError(
            f"quantize: calibration batch {index} failed: {error}\n"
            f"It was passed as {len(args) + len(kwargs)} argument(s). A batch is {_A_BATCH}"
        ) from error
    samples(model, args, kwargs)


def calibrate(
    model: nn.Module, candidates: list[Candidate], config: Config, batches: Any
) -> dict[str, InputRounding]:
    """For each layer that the batches reach. The model is left as it was."""
    if batches is None:
        raise ValueError(
            f"quantize: {type(config).__name__} needs calibration: pass some batches of real inputs"
        )
    if isinstance(batches, Tensor | Mapping):
        batches = [batches]
    if not isinstance(batches, Iterable):
        raise TypeError(
            f"quantize: calibration must be an iterable of batches, such as a list or a "
            f"DataLoader, but got {type(batches).__name__}. A batch is {_A_BATCH}"
        )
    candidates = calibrated(candidates, config)
    observers = [Observer(candidate, config) for candidate in candidates]
    modes = [(module, module.training) for module in model.modules()]
    samples, hooks = Samples(), []
    try:
        model.eval()
        for candidate, observer in zip(candidates, observers, strict=True):
            hooks.append(candidate.module.register_forward_pre_hook(observer, with_kwargs=True))
        for index, batch in enumerate(batches):
            _call(model, index, batch, observers, samples)
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes:
            module.training = training
    return chosen_roundings("quantize", candidates, observers, samples, config)
