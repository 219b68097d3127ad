"""`intel-ext run --auto-ipex`: optimizes each model of a script when it is first called."""

import atexit
import functools
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..capture.runner import runner_of
from ..capture.tracer.calls import PASSES_CALLS_ON
from ..optimize import optimize
from ..quantization.configs import UNCALIBRATED
from ..quantization.conversion import quantize


class _Adopter:
    def __init__(self, dtype: str, config: str | None, skipped: list[str]) -> None:
        self._dtype, self._config, self._skipped = dtype, config, skipped
        self.seen: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        # Those models, and the parameters that they had.
        self.quantized: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._names: dict[int, str] = {}
        self._outcomes: Counter[str] = Counter()
        self._matched: set[str] = set()

    def adopt(self, model: nn.Module) -> None:
        modules = list(model.modules())
        if next(model.parameters(), None) is None:
            return
        count = sum(p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))
        outcome = self._why_not(modules) or self._optimize(model)
        self._outcomes[f"{type(model).__name__}, {count:,} parameters: {outcome}"] += 1
        is_left = outcome.startswith("left")
        self.seen.update((id(module), module) for module in modules[: 1 if is_left else None])

    def _why_not(self, modules: list[nn.Module]) -> str | None:
        for module in modules:
            name = type(module).__name__
            if patterns := {p for p in self._skipped if fnmatchcase(name, p)}:
                self._matched |= patterns
                self.seen.update((id(inner), inner) for inner in module.modules())
                return f"left alone, since --skip-model names {name}"
            if isinstance(module, torch.jit.ScriptModule):
                return "left alone, since it has TorchScript in it"
            if runner_of(module) and id(module) not in self.seen:
                return "left alone, since the script optimized a part of it"
        return None

    def _optimize(self, model: nn.Module) -> str:
        optimize(model, getattr(torch, self._dtype), inplace=True)
        outcome = f"optimized in {self._dtype}"
        if self._config is None:
            return outcome
        if _may_learn(model) or model.training:
            return (
                f"{outcome}; not quantized, since it was not called in eval mode without gradients"
            )
        if not model._modules:
            return f"{outcome}; not quantized, since a lone layer cannot be replaced"
        floats = list(model.parameters())
        try:
            quantize(model, UNCALIBRATED[self._config], inplace=True)
        except ValueError as error:
            return f"{outcome}; not quantized: {str(error).removeprefix('quantize: ')}"
        for part in (model, *floats):
            self.quantized[id(part)], self._names[id(part)] = part, type(model).__name__
        return f"quantized to {self._config}, and otherwise {outcome}"

    def refuse_training(self, parts: Iterable[object]) -> None:
        for part in parts:
            if id(part) in self.quantized:
                name = self._names[id(part)]
                raise RuntimeError(f"--quantize rounded {name}, which now trains: drop that flag")

    def summarize(self) -> None:
        lines = [
            text + f" ({count} of them)" * (count > 1) for text, count in self._outcomes.items()
        ]
        lines += [
            f"--skip-model {p} matched no model" for p in self._skipped if p not in self._matched
        ]
        for line in lines or ["the script called no model that was left to optimize"]:
            print(f"intel-ext: {line}", file=sys.stderr)


def _may_learn(model: nn.Module) -> bool:
    return torch.is_grad_enabled() and any(p.requires_grad for p in model.parameters())


def optimize_on_first_call(dtype: str, config: str | None, skipped: list[str]) -> None:
    """Wraps `nn.Module.__call__` for the rest of the process, which ends with a summary."""
    stock_call = nn.Module.__call__
    adopter = _Adopter(dtype, config, skipped)
    lock = threading.Lock()
    thread = threading.local()

    @functools.wraps(stock_call)
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or getattr(thread, "is_in_model", False):
            return stock_call(self, *args, **kwargs)
        thread.is_in_model = True
        try:
            if id(self) not in adopter.seen and runner_of(self) is None:
                with lock:
                    if id(self) not in adopter.seen:
                        adopter.adopt(self)
            if adopter.quantized and self.training and torch.is_grad_enabled():
                adopter.refuse_training(m for m in self.modules() if m.training)
            return stock_call(self, *args, **kwargs)
        finally:
            thread.is_in_model = False

    setattr(call, PASSES_CALLS_ON, True)
    nn.Module.__call__ = call  # type: ignore[method-assign]
    if config:
        register_optimizer_step_pre_hook(
            lambda optimizer, *_: adopter.refuse_training(
                p for group in optimizer.param_groups for p in group["params"]
            )
        )
    atexit.register(adopter.summarize)
