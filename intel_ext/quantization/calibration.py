"""Watches layers' inputs, and chooses the grid that each is rounded to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..rehearsal import as_arguments, rehearse
from .candidates import Candidate
from .configs import Config, SmoothQuant, Static

_BINS = 4096
_LIMITS_TRIED = 200
# Keeps a channel that calibration never excited from being scaled up without bound.
_LEAST_SHARE = 1e-3


@dataclass(frozen=True)
class InputRounding:
    grid: Tensor  # (scale, zero)
    means: Tensor  # of each channel
    smoothing: Tensor | None


def _grid(low: float, high: float) -> Tensor:
    """The finest that covers the range and has zero on it."""
    low, high = min(low, 0), max(high, 0)
    scale = max((high - low) / 255, 1e-30)
    return torch.tensor([scale, round(-low / scale)], dtype=torch.float32, device="cpu")


class Observer:
    """A forward pre-hook. It keeps each channel's range and sum, and on request a histogram."""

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

    def choose(self, weight: Tensor, config: Config) -> InputRounding | None:
        """None if it has seen nothing."""
        if self.ranges is None:
            return None
        lows, highs = self.ranges
        smoothing = None
        if isinstance(config, SmoothQuant) and weight.dim() == 2:
            peaks = torch.maximum(-lows, highs), weight.detach().abs().amax(0).float().cpu()
            inputs, weights = ((p / p.max()).nan_to_num(1).clamp(min=_LEAST_SHARE) for p in peaks)
            smoothing = weights ** (1 - config.alpha) / inputs**config.alpha
            lows, highs = lows * smoothing, highs * smoothing
        low, high = min(float(lows.min()), 0), max(float(highs.max()), 0)
        if self.counts is not None and self.reach:
            low, high = self._best_range(self.counts, low, high)
        return InputRounding(_grid(low, high), (self.sums / self.rows).float(), smoothing)


def needs_calibration(config: Config) -> bool:
    return isinstance(config, Static | SmoothQuant)


def chosen_roundings(
    candidates: list[Candidate], observers: list[Observer], config: Config
) -> dict[str, InputRounding]:
    """For each layer that was called."""
    pairs = zip(candidates, observers, strict=True)
    return {
        c.name: chosen for c, observer in pairs if (chosen := observer.choose(c.weight, config))
    }


def _call(model: nn.Module, index: int, batch: Any) -> None:
    try:
        rehearse(model, *as_arguments(batch))
    except Exception as error:
        raise ValueError(f"quantize: calibration batch {index} failed: {error}") from error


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
            f"quantize: calibration must be an iterable of batches, but got {batches!r}"
        )
    observers = [Observer(candidate, config) for candidate in candidates]
    modes = [(module, module.training) for module in model.modules()]
    hooks = []
    try:
        model.eval()
        for candidate, observer in zip(candidates, observers, strict=True):
            hooks.append(candidate.module.register_forward_pre_hook(observer, with_kwargs=True))
        for index, batch in enumerate(batches):
            _call(model, index, batch)
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes:
            module.training = training
    chosen = chosen_roundings(candidates, observers, config)
    if not chosen:
        raise ValueError("quantize: the calibration data is empty, or reached no layer")
    return chosen
