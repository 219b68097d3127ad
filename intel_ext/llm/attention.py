"""IPEX's attention over packed sequences and over its two kinds of cache, in stock ops."""

import inspect
import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _spans(ends: Tensor) -> list[slice]:
    return [slice(*pair) for pair in itertools.pairwise(ends.tolist())]


def _attend(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: tuple[int, int],
    slopes: Tensor | None,
    softcap: float,
    first: int,
    dropout: float = 0,
) -> None:
    """One sequence of [token, head, feature], whose first query goes with the key `first`.

    A query sees so many keys behind and ahead as `window` says, or all where that is negative.
    """
    keys = torch.arange(len(key), device=key.device)
    ahead = keys - torch.arange(first, first + len(query), device=key.device)[:, None]
    behind, beyond = (math.inf if count < 0 else count for count in window)
    mask = torch.where((-behind <= ahead) & (ahead <= beyond), 0.0, -math.inf)
    if slopes is not None:
        mask = mask - slopes[:, None, None] * ahead.abs()
    q, k, v = (t.transpose(0, 1)[None] for t in (query, key, value))
    if softcap > 0:
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        scores = softcap * torch.tanh(q @ k.mT * (scale / softcap)) + mask
        weights = scores.softmax(-1).masked_fill(mask.isinf().all(-1, keepdim=True), 0)
        result = F.dropout(weights, dropout).to(v.dtype) @ v
    else:
        mask = mask.to(torch.promote_types(q.dtype, torch.float32))
        result = F.scaled_dot_product_attention(
            q, k, v, mask, dropout, scale=scale, enable_gqa=True
        )
    out.copy_(result[0].transpose(0, 1))


def _varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    seqlen_q: Tensor,
    seqlen_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    pdropout: float = 0,
    softmax_scale: float | None = None,
    zero_tensors: bool = False,
    is_causal: bool = True,
    return_softmax: bool = False,
    gen_: torch.Generator | None = None,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = -1,
    alibi_slopes: Tensor | None = None,
) -> Tensor:
    if return_softmax or (pdropout and gen_ is not None):
        raise ValueError("varlen_attention: return_softmax and gen_ are not supported")
    window = window_size_left, 0 if is_causal else window_size_right
    scale = query.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    for own, keys in zip(_spans(seqlen_q), _spans(seqlen_k), strict=True):
        operands = out[own], query[own], key[keys], value[keys]
        _attend(*operands, scale, window, alibi_slopes, softcap, 0, pdropout)
    return out


def varlen_attention(*args: Any, **kwargs: Any) -> Tensor:
    """IPEX's last releases have `alibi_slopes` in the seventh place, and its manual has not."""
    if len(args) > 6 and (args[6] is None or (isinstance(args[6], Tensor) and args[6].dim())):
        kwargs["alibi_slopes"], args = args[6], args[:6] + args[7:]
    return _varlen_attention(*args, **kwargs)


class VarlenAttention(nn.Module):
    forward = apply_function = staticmethod(varlen_attention)


def _check_pages(cache: Tensor, *scales: float) -> None:
    if cache.element_size() == 1 or any(scale != 1 for scale in scales):
        raise ValueError("PagedAttention: an 8-bit or scaled cache is not supported")


def _from_pages(cache: Tensor, pages: Tensor, count: int) -> Tensor:
    used = pages[: -(-count // cache.shape[2])]
    if len(used) * cache.shape[2] < count:
        raise ValueError(f"PagedAttention: {len(used)} blocks do not hold {count} tokens")
    return cache[used].transpose(1, 2).flatten(0, 1)[:count]


class PagedAttention:
    """Its caches are [block, head, token in the block, feature]."""

    @staticmethod
    def reshape_and_cache(
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str = "auto",
        k_scale: float = 1.0,
        v_scale: float = 1.0,
    ) -> None:
        """A negative slot is padding."""
        _check_pages(key_cache, k_scale, v_scale)
        is_kept, size = slot_mapping >= 0, key_cache.shape[2]
        slots = slot_mapping[is_kept]
        for cache, tokens in ((key_cache, key), (value_cache, value)):
            cache[slots // size, :, slots % size] = tokens[is_kept].to(cache.dtype)

    reshape_and_cache_flash = reshape_and_cache

    @staticmethod
    def single_query_cached_kv_attention(
        output: Tensor,
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        head_mapping: Tensor,
        scale: float,
        block_tables: Tensor,
        context_lens: Tensor,
        block_size: int,
        max_context_len: int,
        alibi_slopes: Tensor | None,
        window_size: int = -1,
        k_scale: float = 1.0,
        v_scale: float = 1.0,
        softcap: float = -1.0,
    ) -> None:
        _check_pages(key_cache, k_scale, v_scale)
        window = window_size - 1, 0
        for i, count in enumerate(context_lens.tolist()):
            key, value = (
                _from_pages(cache, block_tables[i], count)[:, head_mapping]
                for cache in (key_cache, value_cache)
            )
            operands = output[i : i + 1], query[i : i + 1], key, value
            _attend(*operands, scale, window, alibi_slopes, softcap, count - 1)

    @staticmethod
    def flash_attn_varlen_func(
        output: Tensor,
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_kv: Tensor,
        max_seqlen_q: int,
        max_seqlen_kv: int,
        scale: float,
        is_cusal: bool,
        block_tables: Tensor,
        alibi_slopes: Tensor | None,
        window_size_left: int = -1,
        window_size_right: int = -1,
        kv_cache_dtype: str = "auto",
        k_scale: float = 1.0,
        v_scale: float = 1.0,
        softcap: float = -1.0,
    ) -> None:
        _check_pages(key_cache, k_scale, v_scale)
        window = window_size_left, 0 if is_cusal else window_size_right
        sequences = zip(_spans(cu_seqlens_q), _spans(cu_seqlens_kv), block_tables, strict=True)
        for own, keys, pages in sequences:
            key, value = (
                _from_pages(c, pages, keys.stop - keys.start) for c in (key_cache, value_cache)
            )
            operands = output[own], query[own], key, value
            _attend(*operands, scale, window, alibi_slopes, softcap, len(key) - len(operands[1]))


def indirect_access_kv_cache_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale_attn: float,
    layer_past: tuple[Tensor, ...] | None = None,
    head_mask: None = None,
    attention_mask: Tensor | None = None,
    alibi: Tensor | None = None,
    add_casual_mask: bool = True,
    seq_info: Tensor | None = None,
    text_max_length: int = 0,
) -> tuple[Tensor, None, tuple[Tensor, ...]]:
    """Takes [beam, token, head, feature], and gives [beam, head, token, feature].

    The past is (a tensor as long as it, keys, values, parents), the last three by [token, beam].
    A beam search writes each beam's parent at the last token.
    """
    if head_mask is not None:
        raise ValueError("indirect_access_kv_cache_attention: head_mask is not supported")
    rows, count = query.shape[:2]
    held = 0 if layer_past is None else layer_past[0].shape[-2]
    held = held if seq_info is None else int(seq_info)
    # A prompt may come once for all of its beams.
    copies = max(1, layer_past[3].shape[1] // rows) if layer_past and not held else 1
    own, total = torch.arange(rows * copies, device=query.device), held + count
    added = [t.repeat_interleave(copies, 0).transpose(0, 1) for t in (key, value)]
    added.append(own.expand(count, -1))
    stores = [*layer_past[1:]] if layer_past and held else [t[:0] for t in added]
    for i, tokens in enumerate(added):
        if len(stores[i]) < total:
            room = tokens.new_zeros(max(text_max_length, 2 * total) - held, *tokens.shape[1:])
            stores[i] = torch.cat([stores[i][:held], room])
        stores[i][held:total] = tokens
    # Which beam held each of a beam's tokens.
    sources = [own[::copies].tolist()] * count
    for parents in reversed(stores[2][:held].tolist()):
        sources.append([parents[beam] for beam in sources[-1]])
    places = torch.arange(total)[:, None], torch.tensor(sources[::-1])
    key, value = (store[places].permute(1, 2, 0, 3) for store in stores[:2])

    mask = query.new_full((count, total), -math.inf if add_casual_mask else 0).triu(held + 1)
    for addend in (attention_mask, alibi):
        mask = mask if addend is None else mask + addend
    attended = F.scaled_dot_product_attention(
        query.transpose(1, 2), key, value, mask, scale=1 / float(scale_attn), enable_gqa=True
    )
    length = torch.empty(1, total, total, 1, dtype=torch.long, device="meta")
    return attended, None, (length, *stores)


class IndirectAccessKVCacheAttention(nn.Module):
    apply_function = staticmethod(indirect_access_kv_cache_attention)
    _signature = inspect.signature(indirect_access_kv_cache_attention)

    def __init__(self, text_max_length: int = 2048) -> None:
        super().__init__()
        self.text_max_length = text_max_length

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = self._signature.bind(*args, **kwargs)
        return self.apply_function(**{"text_max_length": self.text_max_length, **call.arguments})
