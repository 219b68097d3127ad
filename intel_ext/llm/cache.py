"""A layer of transformers' cache that appends keys and values in place."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer

from .. import _C
from ..optimize import OUR_HOOK

# Room for this many more tokens, or half as many again, makes copying rare and wastes little.
_LEAST_SPARE = 64


def _with_spare(held: Tensor, added: Tensor) -> Tensor:
    """Views of it reach attention functions and hooks, so the spare part is cleared."""
    batch, heads, length, features = held.shape
    end = length + added.shape[2]
    room = held.new_empty(batch, heads, end + max(_LEAST_SPARE, end // 2), features)
    room[:, :, :length], room[:, :, length:end], room[:, :, end:] = held, added, 0
    return room


def _extends(held: Tensor, added: Tensor) -> bool:
    kinds = [(t.dtype, t.device, t.shape[:2], t.shape[3:]) for t in (held, added)]
    return _C.is_plain_tensor(added) and added.dim() == 4 and kinds[0] == kinds[1]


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
    """While only the model uses it, its tokens lie at the start of a larger room.

    Otherwise it is a stock layer. Pickled caches hold it in that state.
    """

    keys, values = _handed_over("keys"), _handed_over("values")
    _room: tuple[Tensor, Tensor] | None = None
    _length = 0  # of the room's part that is in use
    _was_read = True  # since the last update; a room would only add a copy to each step

    def _leave_room(self) -> None:
        self._was_read = True
        if rooms := self._room:  # read once: several threads may be copying one prompt's cache
            with torch.inference_mode(rooms[0].is_inference()):
                keys, values = (
                    room[:, :, : self._length].clone(memory_format=torch.contiguous_format)
                    for room in rooms
                )
            self.__dict__.update(keys=keys, values=values, _room=None)

    def _writable_room(self) -> tuple[Tensor, Tensor] | None:
        room = self._room
        is_locked = room and room[0].is_inference() and not torch.is_inference_mode_enabled()
        return None if is_locked else room

    def _held(self) -> list[Tensor]:
        if self._room is not None:
            return [room[:, :, : self._length] for room in self._room]
        return [self.__dict__["keys"], self.__dict__["values"]]

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self._was_read and _C.overrides_are_live() and not torch.is_grad_enabled():
            if room := self._writable_room():
                all_keys = _C.append_tokens(room[0], self._length, keys)
                all_values = _C.append_tokens(room[1], self._length, values)
                if all_keys is not None and all_values is not None:
                    self._length = all_keys.shape[2]
                    return all_keys, all_values
            held, added = self._held(), (keys, values)
            lengths = [(k.shape[2:3], v.shape[2:3]) for k, v in (held, added)]
            if all(map(_extends, held, added)) and all(k == v for k, v in lengths):
                self._room = _with_spare(held[0], keys), _with_spare(held[1], values)
                self._length = held[0].shape[2] + keys.shape[2]
                self.__dict__.update(keys=None, values=None)
                return tuple(self._held())
        result = super().update(keys, values, *args, **kwargs)
        self._was_read = False
        return result

    def get_seq_length(self) -> int:
        if self._room is not None:
            return self._length
        keys = self.__dict__["keys"]
        return keys.shape[-2] if self.is_initialized and keys.numel() else 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Copies only the beams that move, unless a view of the room is still held."""
        room = self._writable_room()
        if room and beam_idx.shape == room[0].shape[:1] and not any(map(_C.has_aliases, room)):
            sources = beam_idx.to(room[0].device)
            (moved,) = (sources != torch.arange(len(sources), device=sources.device)).nonzero().T
            for tokens in self._held() if len(moved) else ():
                tokens.index_copy_(0, moved, tokens.index_select(0, sources[moved]))
        else:
            was_read = self._was_read
            super().reorder_cache(beam_idx)
            self._was_read = was_read

    def __getstate__(self) -> dict[str, Any]:
        self._leave_room()
        return self.__dict__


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
        for index, layer in enumerate(cache.layers):
            if type(layer) is DynamicLayer:
                cache.layers[index] = GrowingLayer()
                vars(cache.layers[index]).update(vars(layer))


def install(model: nn.Module) -> None:
    # A wrapper, such as PEFT's, has the model inside it generate.
    for module in model.modules():
        generates = module is model or hasattr(type(module), "prepare_inputs_for_generation")
        if generates and _use_growing_layers not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_use_growing_layers, with_kwargs=True)


setattr(_use_growing_layers, OUR_HOOK, _use_growing_layers)
