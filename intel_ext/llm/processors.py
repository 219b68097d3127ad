"""Transformers' own processors of scores, with the same results and no sorting of the vocabulary.

Any other processor is called as it is, and so is one of these on scores that we do not take.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process as stock

from .. import _C

Processor = Callable[[Tensor, Tensor], Tensor]


def _penalty(processor: Any, input_ids: Tensor, scores: Tensor) -> Tensor | None:
    is_usual = getattr(processor, "prompt_ignore_length", None) is None
    return _C.penalize(scores, input_ids, processor.penalty) if is_usual else None


def _top_k(warper: Any, input_ids: Tensor, scores: Tensor) -> Tensor | None:
    return _C.keep_top_k(scores, warper.top_k) if warper.filter_value == -math.inf else None


def _top_p(warper: Any, input_ids: Tensor, scores: Tensor) -> Tensor | None:
    is_usual = warper.filter_value == -math.inf and warper.min_tokens_to_keep == 1
    return _C.drop_unlikely(scores, 1 - warper.top_p) if is_usual else None


def _forbidding(
    name: str, applies: Callable[[Any, int], bool], copies: bool = False
) -> Callable[..., Tensor | None]:
    """For a processor that forbids the tokens in its attribute `name`, at some lengths."""

    def process(processor: Any, input_ids: Tensor, scores: Tensor) -> Tensor | None:
        if not applies(processor, input_ids.shape[-1]):
            return scores.clone() if copies else scores  # as stock's: the next may write to them
        tokens = getattr(processor, name).reshape(-1)
        if tokens.dtype != torch.long or tokens.device != scores.device:
            return None
        return scores.index_fill(-1, tokens[(tokens >= 0) & (tokens < scores.shape[-1])], -math.inf)

    return process


# Stock's own `__call__` is the key, so that subclasses and patches stay in charge.
_QUICK: dict[Any, Callable[..., Tensor | None]] = {
    stock.RepetitionPenaltyLogitsProcessor.__call__: _penalty,
    stock.TopKLogitsWarper.__call__: _top_k,
    stock.TopPLogitsWarper.__call__: _top_p,
    stock.SuppressTokensLogitsProcessor.__call__: _forbidding("suppress_tokens", lambda p, n: True),
    stock.SuppressTokensAtBeginLogitsProcessor.__call__: _forbidding(
        "begin_suppress_tokens", lambda p, length: length == p.begin_index
    ),
    stock.MinLengthLogitsProcessor.__call__: _forbidding(
        "eos_token_id", lambda p, length: length < p.min_length, copies=True
    ),
    stock.MinNewTokensLengthLogitsProcessor.__call__: _forbidding(
        "eos_token_id",
        lambda p, length: length - p.prompt_length_to_skip < p.min_new_tokens,
        copies=True,
    ),
}


def _process(processors: list[Any], input_ids: Tensor, scores: Tensor) -> Tensor:
    for processor in processors:
        call = type(processor).__call__
        quick = _QUICK.get(call) if getattr(call, "__globals__", None) is vars(stock) else None
        processed = quick(processor, input_ids, scores) if quick else None
        scores = processor(input_ids, scores) if processed is None else processed
    return scores


def quickened(processors: Any) -> Processor:
    """For a `LogitsProcessorList`, which looks at each processor's signature for every token."""
    is_usual = type(processors) is stock.LogitsProcessorList and all(
        len(inspect.signature(processor.__call__).parameters) <= 2 for processor in processors
    )
    return functools.partial(_process, processors) if is_usual else processors
