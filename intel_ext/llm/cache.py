"""A layer of transformers' cache that appends keys and values in place."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from .. import _C
from ..optimize import OUR_HOOKS
from . import attention, hub_kernels  # noqa: F401  (a pickled model names only this module)

# Room for this many more tokens, or half as many again, makes copying rare and wastes little.
_LEAST_SPARE = 64

# A traced block passes the cache on, and calls this on it.
_C.HANDED_ON[DynamicCache] = frozenset({"update"})


@dataclass
class _Room:
    keys: Tensor
    values: Tensor
    # The views that were given out last. Any other holder of the room, or a layer whose tensors
    # were cropped or replaced, must not write to it.
    used_keys: Tensor
    used_values: Tensor


def _with_spare(tokens: Tensor) -> Tensor:
    batch, heads, length, features = tokens.shape
    room = tokens.new_empty(batch, heads, length + max(_LEAST_SPARE, length // 2), features)
    room[:, :, :length] = tokens
    return room


class GrowingLayer(DynamicLayer):  # type: ignore[misc]
    keys: Any
    values: Any
    _room: _Room | None = None

    def _own_room(self) -> _Room | None:
        room = self._room
        if room is None or room.used_keys is not self.keys or room.used_values is not self.values:
            return None
        writable = torch.is_inference_mode_enabled() or not room.keys.is_inference()
        return room if writable and not torch.is_grad_enabled() else None

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        if room := self._own_room():
            length = self.keys.shape[2]
            all_keys = _C.append_tokens(room.keys, length, keys)
            all_values = _C.append_tokens(room.values, length, values)
            if all_keys is not None and all_values is not None:
                self.keys = room.used_keys = all_keys
                self.values = room.used_values = all_values
                return all_keys, all_values

        self._room = None
        keys, values = super().update(keys, values, *args, **kwargs)
        if torch.is_grad_enabled() or not (keys.dim() == values.dim() == 4):
            return keys, values
        rooms = _with_spare(keys), _with_spare(values)
        self.keys, self.values = rooms[0][:, :, : keys.shape[2]], rooms[1][:, :, : values.shape[2]]
        self._room = _Room(*rooms, self.keys, self.values)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Copies only the beams that move."""
        if not self._own_room() or beam_idx.shape != self.keys.shape[:1]:
            return super().reorder_cache(beam_idx)  # type: ignore[no-any-return]
        sources = beam_idx.to(self.keys.device)
        (moved,) = (sources != torch.arange(len(sources), device=sources.device)).nonzero().T
        for tokens in (self.keys, self.values) if len(moved) else ():
            tokens.index_copy_(0, moved, tokens.index_select(0, sources[moved]))

    def __getstate__(self) -> dict[str, Any]:
        """Without the spare room, which is not initialized."""
        state = {key: value for key, value in vars(self).items() if key != "_room"}
        if self._room is not None:
            state.update(keys=self.keys.clone(), values=self.values.clone())
        return state

    def reset(self) -> None:
        self._room = None
        super().reset()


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


OUR_HOOKS.append(_use_growing_layers)
