"""What `bench` can time: a call, a training step, or generation."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..inspection.difference import tensors_in
from ..inspection.timing import turn
from .models import Loaded

NEW_TOKENS = 32

# Takes a turn, and returns its seconds by name.
Job = Callable[[], dict[str, float]]


def calling(model: nn.Module, loaded: Loaded) -> Job:
    call = torch.no_grad()(lambda: model(*loaded.args, **loaded.kwargs))
    return lambda: {"call": turn(call)}


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    """With so small a rate, both models keep the weights that they started with."""
    return torch.optim.SGD(model.parameters(), lr=1e-12, momentum=0.9)


def training(model: nn.Module, optimizer: torch.optim.Optimizer, loaded: Loaded) -> Job:
    def step() -> None:
        optimizer.zero_grad()
        outputs = tensors_in(model(*loaded.args, **loaded.kwargs))
        next(t for t in outputs if t.requires_grad).float().square().mean().backward()
        optimizer.step()

    model.train()
    return lambda: {"step": turn(step)}


def generating(model: Any, loaded: Loaded) -> Job:
    input = loaded.kwargs[model.main_input_name]
    settings = {} if input.is_floating_point() else {"attention_mask": torch.ones_like(input)}

    def generate() -> dict[str, float]:
        times: list[float] = []

        def note(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            times.append(time.perf_counter())
            return scores

        start = time.perf_counter()
        model.generate(
            input,
            do_sample=False,
            num_beams=1,
            min_new_tokens=NEW_TOKENS + 1,
            max_new_tokens=NEW_TOKENS + 1,
            logits_processor=[note],
            **settings,
        )
        return {
            "first_token": times[0] - start,
            "token": (times[NEW_TOKENS] - times[0]) / NEW_TOKENS,
        }

    return generate
