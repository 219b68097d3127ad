"""What runs behind `generate`: a lean loop for greedy search and sampling, and help for beams.

`generate` looks its loops up on the class, and an instance cannot hold a method of its own without
keeping itself alive. So we wrap the two of `GenerationMixin`, and pass on every call that is not
for a model of ours, on the CPU, with a release of transformers whose loop we know.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, EncoderDecoderCache
from transformers.generation import stopping_criteria as stopping
from transformers.generation import utils

from .. import _C
from .processors import quickened

_LOOP = ["self", "input_ids", "logits_processor", "stopping_criteria", "generation_config"]
# The methods that we replace or call, and their parameters.
_KNOWN = {
    "_sample": [*_LOOP, "synced_gpus", "streamer", "model_kwargs"],
    "_beam_search": [*_LOOP, "synced_gpus", "model_kwargs"],
    "_prefill": ["self", "input_ids", "generation_config", "model_kwargs", "is_first_iteration"],
    "prepare_inputs_for_generation": ["self", "input_ids", "next_sequence_length", "cache"],
}


@functools.cache
def _draws_as_stock() -> bool:
    """Another build of torch may draw otherwise."""
    scores = torch.linspace(0, 3, 400, dtype=torch.float32, device="cpu").view(8, 50)
    ours, theirs = (torch.Generator("cpu").manual_seed(1) for _ in range(2))
    drawn = torch.multinomial(scores.softmax(-1), 1, generator=theirs)[:, 0].tolist()
    return _C.draw_tokens(scores, ours) == drawn and ours.get_state().equal(theirs.get_state())


def _choose(scores: Tensor, samples: bool) -> list[int]:
    if not samples:
        return _C.likeliest(scores) or scores.argmax(-1).tolist()
    drawn = _C.draw_tokens(scores, torch.default_generator) if _draws_as_stock() else None
    return drawn or torch.multinomial(scores.softmax(-1), 1)[:, 0].tolist()


class _Ending:
    """The stopping criteria. The two usual ones need no tensors."""

    def __init__(self, criteria: Any, rows: int) -> None:
        self.has_ended = [False] * rows
        self._limits, self._ends, self._others = list[Any](), set[int](), criteria
        if type(criteria) is not stopping.StoppingCriteriaList:
            return
        self._others = stopping.StoppingCriteriaList()
        for criterion in criteria:
            if type(criterion) is stopping.EosTokenCriteria:
                self._ends.update(criterion.eos_token_id.reshape(-1).tolist())
            elif type(criterion) is stopping.MaxLengthCriteria and criterion.max_length <= (
                criterion.max_position_embeddings or criterion.max_length  # or it warns
            ):
                self._limits.append(criterion)
            else:
                self._others.append(criterion)

    def is_reached(self, input_ids: Tensor, tokens: list[int], scores: Any) -> bool:
        is_full = any(input_ids.shape[1] >= limit.max_length for limit in self._limits)
        stops = [False] * len(tokens)
        if self._others:
            stops = self._others(input_ids, scores).expand(len(tokens)).tolist()
        for row, token in enumerate(tokens):
            self.has_ended[row] |= is_full or stops[row] or token in self._ends
        return all(self.has_ended)


def _sample(
    stock: Callable[..., Any],
    model: Any,
    /,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **state: Any,
) -> Any:
    config, process = generation_config, quickened(logits_processor)
    pad = config._pad_token_tensor
    pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    if (
        synced_gpus
        or config.output_attentions
        or config.output_hidden_states
        or config.compile_config is not None
        or (pads and (pad is None or pad.numel() != 1))
    ):
        return stock(
            model, input_ids, process, stopping_criteria, config, synced_gpus, streamer, **state
        )

    keeps = config.return_dict_in_generate
    all_scores: Any = () if keeps and config.output_scores else None
    all_logits: Any = () if keeps and config.output_logits else None
    ending, filler = _Ending(stopping_criteria, len(input_ids)), int(pad) if pads else None
    has_encoder = model.config.is_encoder_decoder
    outputs = model._prefill(input_ids, config, state, is_first_iteration=not config.is_assistant)
    while True:
        state = model._update_model_kwargs_for_generation(
            outputs, state, is_encoder_decoder=has_encoder
        )
        logits = outputs.logits[:, -1].to(input_ids.device, torch.float32, copy=True)
        del outputs  # a prompt's may be large
        scores = process(input_ids, logits)
        all_scores = all_scores if all_scores is None else (*all_scores, scores)
        all_logits = all_logits if all_logits is None else (*all_logits, logits)
        tokens = _choose(scores, config.do_sample)
        if filler is not None:
            tokens = [filler if e else t for t, e in zip(tokens, ending.has_ended, strict=True)]
        chosen = torch.tensor(tokens, device=input_ids.device)
        input_ids = torch.cat([input_ids, chosen[:, None]], -1)
        is_over = ending.is_reached(input_ids, tokens, all_scores)
        if streamer is not None:
            streamer.put(chosen)
        if is_over:
            break
        count = 1 if state["use_cache"] else None
        inputs = model.prepare_inputs_for_generation(input_ids, next_sequence_length=count, **state)
        outputs = model(**inputs, return_dict=True)

    if streamer is not None:
        streamer.end()
    if not keeps:
        return input_ids
    cache = next((state[name] for name in utils.ALL_CACHE_NAMES if name in state), None)
    cls = utils.GenerateEncoderDecoderOutput if has_encoder else utils.GenerateDecoderOnlyOutput
    return cls(sequences=input_ids, scores=all_scores, logits=all_logits, cache=cache)


class _SameForBeams(DynamicLayer):  # type: ignore[misc]
    """The encoder's keys and values during a search. A beam moves only among those of its input."""

    has_one_input = False

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.is_initialized or not self.has_one_input:
            return super().update(keys, values, *args, **kwargs)
        self.lazy_initialization(keys, values)
        # Attention then reads them once for all beams.
        self.keys = keys[:1].clone(memory_format=torch.contiguous_format).expand_as(keys)
        self.values = values[:1].clone(memory_format=torch.contiguous_format).expand_as(values)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        pass

    def __reduce_ex__(self, protocol: object) -> Any:
        """A copy outlives the search."""
        return DynamicLayer, (), {k: v for k, v in vars(self).items() if k != "has_one_input"}


def _beam_search(
    stock: Callable[..., Any],
    model: Any,
    /,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    *rest: Any,
    **state: Any,
) -> Any:
    cache: Any = state.get("cache")
    config, layers = generation_config, []
    if type(cache) is EncoderDecoderCache and model.config.is_encoder_decoder:
        every = cache.cross_attention_cache.layers
        layers = [one for one in every if type(one) is DynamicLayer and not one.is_initialized]
    try:
        for layer in layers:
            layer.__class__, layer.has_one_input = _SameForBeams, len(input_ids) == config.num_beams
        process = quickened(logits_processor)
        return stock(model, input_ids, process, stopping_criteria, config, *rest, **state)
    finally:
        is_seen = config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
        for layer in layers:
            layer.__class__ = DynamicLayer
            vars(layer).pop("has_one_input", None)
            if is_seen and layer.is_initialized:
                layer.keys, layer.values = layer.keys.contiguous(), layer.values.contiguous()


def _is_known(name: str, parameters: list[str]) -> bool:
    method: Any = getattr(utils.GenerationMixin, name, None)
    return bool(method) and [*inspect.signature(method).parameters][: len(parameters)] == parameters


def serve_models_with(hook: Callable[..., Any]) -> None:
    """Those that have this forward pre-hook, which their copies and pickles keep."""

    def wrapped(stock: Any, ours: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def loop(self: Any, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
            if (
                hook in getattr(self, "_forward_pre_hooks", {}).values()
                and input_ids.is_cpu
                and input_ids.dim() == 2
            ):
                return ours(stock, self, input_ids, *args, **kwargs)
            return stock(self, input_ids, *args, **kwargs)

        return loop

    mixin = utils.GenerationMixin
    # Someone else's patch of a loop stays in charge.
    loops = (getattr(mixin, name, None) for name in ("_sample", "_beam_search"))
    is_stock = all(getattr(loop, "__globals__", None) is vars(utils) for loop in loops)
    if is_stock and all(_is_known(*method) for method in _KNOWN.items()):
        mixin._sample = wrapped(mixin._sample, _sample)
        mixin._beam_search = wrapped(mixin._beam_search, _beam_search)
