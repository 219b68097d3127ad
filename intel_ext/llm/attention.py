"""Our entry in transformers' attention interface: "sdpa", in a form that a block can be traced
through, and that never repeats the cache for the heads that share it."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ..capture.library import RECORDED

_NAME = "intel_ext_sdpa"
_stock = AttentionInterface()["sdpa"]
# Keywords that say nothing about the scores beyond what the mask does.
_IDLE = ("position_ids", "cache_position", "use_cache", "sliding_window")


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: Any
) -> Tensor:
    causal = causal and mask is None and bool(query.shape[2] > 1)
    result = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=True
    )
    return result.transpose(1, 2).contiguous()


def _is_off(setting: object) -> bool:
    return setting is None or (isinstance(setting, bool) and not setting)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **more: Any,
) -> Any:
    if dropout or not all(name in _IDLE or _is_off(more[name]) for name in more):
        return _stock(
            module, query, key, value, attention_mask, dropout, scaling, is_causal, **more
        )
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    return _attend(query, key, value, attention_mask, causal, scaling), None


RECORDED[_attend] = 4
AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])


def install(model: Any) -> None:
    """A model that uses another kind of attention, or does not use the interface, keeps its own."""
    if model.config._attn_implementation == "sdpa" and model.is_backend_compatible():
        model.set_attn_implementation(_NAME)
