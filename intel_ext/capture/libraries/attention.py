"""What a trace takes for the "sdpa" entry of transformers' attention interface.

That entry branches on the cache's length, and repeats the cache for the heads that share it. The
model keeps its setting, since some models' code asks whether it is "sdpa".
"""

from collections.abc import Callable
from types import CodeType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations import sdpa_attention

from ...program.overloads import calculate, call
from ...program.values import Builder, require
from ..tracer.interfaces import Unwrapper

# Keywords that say nothing about the scores beyond what the mask does.
_IDLE = ("position_ids", "cache_position", "use_cache", "sliding_window")


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: Any
) -> Tensor:
    causal = causal and mask is None and bool(query.shape[2] > 1)
    shared = bool(query.shape[1] != key.shape[1])
    result = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=shared
    )
    return result.transpose(1, 2).contiguous()


def _spell_attend(
    builder: Builder, query: Any, key: Any, value: Any, mask: Any, causal: Any, scale: Any
) -> Any:
    require(type(causal) is bool)
    if causal := causal and mask is None:
        causal = calculate(builder, "aten::gt", call(builder, "size", query, 2), 1)
    settings = {"is_causal": causal, "scale": scale, "enable_gqa": True}
    result = call(builder, "scaled_dot_product_attention", query, key, value, mask, **settings)
    return call(builder, "contiguous", call(builder, "transpose", result, 1, 2))


vars(_attend)["spelling"] = _spell_attend


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **idle: Any,
) -> Any:
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    return _attend(query, key, value, attention_mask, causal, scaling), None


def _if_usual(stock: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    for name, setting in kwargs.items():
        is_off = setting is None or (type(setting) in (bool, int, float) and not setting)
        if not is_off and name not in (*_IDLE, "attention_mask", "scaling", "is_causal"):
            return None
    return (_attention, args) if len(args) <= 5 else None


RECORDED: dict[Callable[..., Any], int | None] = {_attend: 4}


def unwrappers() -> dict[CodeType, Unwrapper]:
    # Not the interface's present entry, nor a patch of the module: those may be the user's own.
    stock = sdpa_attention.sdpa_attention_forward
    return {stock.__code__: _if_usual} if stock.__globals__ is vars(sdpa_attention) else {}
