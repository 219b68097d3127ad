"""Layers of transformers' cache that append keys and values in place.

A model's trace takes in their methods, so these must keep to what the tracer follows.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from .. import _C
from ..capture.tracer.calls import OUR_HOOK
from ..ops.tokens import IN_ROOM, READ, UNREAD, append_tokens, own_copy
from . import decoding

_BOTH = ("keys", "values")


def _handed_over(name: str) -> Any:
    """A tensor that is its reader's own, to keep, save or edit as a stock layer's is."""

    def read(layer: "GrowingLayer") -> Any:
        layer._leave_room()
        return layer.__dict__[name]

    def write(layer: "GrowingLayer", tokens: Any) -> None:
        layer._leave_room()
        layer.__dict__[name] = tokens

    return property(read, write)


class GrowingLayer(DynamicLayer):  # type: ignore[misc]
    """While only the model uses it, its tokens lie in a larger room.

    Otherwise it is a stock layer. Pickled caches hold it in that state.
    """

    keys, values = _handed_over("keys"), _handed_over("values")
    _use = UNREAD

    def _leave_room(self) -> None:
        if self._use == IN_ROOM:
            for name in _BOTH:
                self.__dict__[name] = own_copy(self.__dict__[name])
        self._use = READ

    def _has_room_to_itself(self) -> bool:
        return self._use == IN_ROOM and all(
            _C.is_only_holder(self.__dict__, name) for name in _BOTH
        )

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
            self._use = UNREAD
        state = self.__dict__
        keys = append_tokens(state["keys"], keys, self._use)
        values = append_tokens(state["values"], values, self._use)
        state["keys"], state["values"], self._use = keys, values, min(self._use + 1, IN_ROOM)
        return keys, values

    def get_seq_length(self) -> int:
        keys = self.__dict__["keys"]
        return keys.shape[-2] if self.is_initialized and keys.numel() else 0

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove < 0 and self._has_room_to_itself():
            for name in _BOTH:
                self.__dict__[name] = self.__dict__[name][:, :, :tokens_to_remove].detach()
        elif tokens_to_remove:
            super().crop(tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Copies only the beams that move, unless a view of the room is still held."""
        is_own = self._has_room_to_itself() and beam_idx.dtype in (torch.int32, torch.int64)
        was_read = self._use == READ
        rooms = [self.__dict__[name] for name in _BOTH]
        if not (is_own and _C.reorder_tokens(rooms, beam_idx.reshape(-1).tolist())):
            if self._use == IN_ROOM:
                self._use = UNREAD  # the stock method keeps nothing of what it reads
            super().reorder_cache(beam_idx)
            self._use = READ if was_read else UNREAD

    def __getstate__(self) -> dict[str, Any]:
        self._leave_room()
        return self.__dict__


class GrowingWindow(GrowingLayer, DynamicSlidingWindowLayer):  # type: ignore[misc]
    """Its window moves through the room, and into a new one at the end."""

    get_seq_length = DynamicSlidingWindowLayer.get_seq_length
    crop = DynamicSlidingWindowLayer.crop

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        count, state = keys.shape[-2], self.__dict__
        keys, values = super().update(keys, values)
        self.cumulative_length += count
        first = 1 - self.sliding_window
        if getattr(self, "record_past", False):
            return keys[:, :, first - count :], values[:, :, first - count :]
        state["keys"], state["values"] = keys[:, :, first:], values[:, :, first:]
        if count > self.sliding_window:  # or a long prompt's room would stay
            state["keys"], state["values"] = state["keys"].clone(), state["values"].clone()
            self._use = UNREAD
        return keys, values


_GROWING = {DynamicLayer: GrowingLayer, DynamicSlidingWindowLayer: GrowingWindow}


def _use_growing_layers(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """A forward pre-hook. Pickled models name it."""
    if torch.compiler.is_compiling() or torch._C._is_tracing() or not _C.overrides_are_live():
        return
    for argument in (*args, *kwargs.values()):
        cache = getattr(argument, "self_attention_cache", argument)
        if not isinstance(cache, Cache) or getattr(cache, "offloading", False):
            continue
        if cache.layer_class_to_replicate is DynamicLayer:
            cache.layer_class_to_replicate = GrowingLayer
        for layer in cache.layers:
            if type(layer) in _GROWING:
                layer.__class__ = _GROWING[type(layer)]


def install(model: nn.Module) -> None:
    # A wrapper, such as PEFT's, has the model inside it generate.
    for module in model.modules():
        generates = module is model or hasattr(type(module), "prepare_inputs_for_generation")
        if generates and _use_growing_layers not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_use_growing_layers, with_kwargs=True)


setattr(_use_growing_layers, OUR_HOOK, _use_growing_layers)
# Here, since loading a pickled model imports this module too.
decoding.serve_models_with(_use_growing_layers)
