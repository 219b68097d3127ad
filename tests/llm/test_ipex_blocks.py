"""IPEX's rotary embedding, attention and summed norms, against their formulas."""

import math

import pytest
import torch
import torch.nn.functional as F
from reference import assert_close

from intel_ext.llm import functional, modules

pytestmark = pytest.mark.usefixtures("no_grad")
Paged = modules.PagedAttention


def turned(x, angles, by_halves):
    """As complex numbers. `angles` is [..., token, pair]."""
    pairs, out = angles.shape[-1], x.clone()
    real = torch.arange(pairs) * (1 if by_halves else 2)
    imaginary = real + (pairs if by_halves else 1)
    z = torch.complex(x[..., real], x[..., imaginary]) * torch.exp(1j * angles.unsqueeze(-2))
    out[..., real], out[..., imaginary] = z.real, z.imag
    return out


@pytest.mark.parametrize("by_halves", [False, True])
@pytest.mark.parametrize("features", [8, 16])
def test_rotary_embedding(by_halves, features):
    x, positions = torch.randn(2, 5, 3, 16), 7 + torch.arange(5).expand(2, -1)
    table = torch.arange(20)[:, None] * 10000 ** (-torch.arange(0, features, 2) / features)
    expected = turned(x, table[positions], by_halves)
    module, offset = modules.RotaryEmbedding(20, features), features // 2 if by_halves else 1
    for given in (positions, torch.tensor([7])):
        assert_close(module(x, given, 3, 16, offset, features), expected)

    table = table.repeat(1, 2)
    for angles, ids in [(table, positions), (table[7:], None), (table[positions.flatten()], None)]:
        query, key = x.clone(), x[:, :, :1].clone()
        functional.rotary_embedding(
            query, key, angles.sin(), angles.cos(), features, by_halves, ids
        )
        assert_close(query, expected)
        assert_close(key, expected[:, :, :1])


def attended(q, k, v, first, scale=0.3, behind=99, ahead=0, slopes=None, cap=None):
    """A query at a time, of [token, head, feature]."""
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    rows = []
    for place, query in enumerate(q, first):
        seen = torch.arange(max(0, place - behind), min(len(k), place + ahead + 1))
        scores = (k[seen] * query).sum(-1) * scale
        scores = cap * (scores / cap).tanh() if cap else scores
        scores = scores if slopes is None else scores - (place - seen).abs()[:, None] * slopes
        rows.append((scores.softmax(0)[..., None] * v[seen]).sum(0))
    return torch.stack(rows)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("slopes", [(), (None,), (torch.tensor([0.1, 0.2, 0.3, 0.4]),)])
def test_varlen_attention(causal, slopes):
    q, (k, v) = torch.randn(9, 4, 16), torch.randn(2, 12, 2, 16)
    out, ends = torch.empty_like(q), (torch.tensor([0, 4, 9]), torch.tensor([0, 5, 12]))
    modules.VarlenAttention()(q, k, v, out, *ends, *slopes, 5, 7, 0.0, 0.3, False, causal)
    rest = {"ahead": 0 if causal else 99, "slopes": slopes[0] if slopes else None}
    parts = attended(q[:4], k[:5], v[:5], 0, **rest), attended(q[4:], k[5:], v[5:], 0, **rest)
    assert_close(out, torch.cat(parts))


@pytest.mark.parametrize(("window", "cap"), [(-1, -1), (3, -1), (-1, 2)])
def test_paged_attention(window, cap):
    q, (k, v), caches = (
        torch.randn(3, 4, 16),
        torch.randn(2, 11, 2, 16),
        torch.zeros(2, 5, 2, 4, 16),
    )
    pages = torch.tensor([[3, 0, 4]], dtype=torch.int32)
    slots = (pages[0, :, None] * 4 + torch.arange(4)).flatten()[:11]
    Paged.reshape_and_cache(k, v, *caches, slots)
    Paged.reshape_and_cache(k[:1], v[:1], *caches, torch.tensor([-1]))
    assert not caches[:, 4, :, 3].any()
    expected = attended(q, k, v, 8, behind=99 if window < 0 else window, cap=max(cap, 0))

    out, ends = torch.empty_like(q), (torch.tensor([0, 3]), torch.tensor([0, 11]))
    Paged.flash_attn_varlen_func(
        out, q, *caches, *ends, 3, 11, 0.3, True, pages, None, window, softcap=cap
    )
    assert_close(out, expected)
    rest = torch.tensor([0, 0, 1, 1]), 0.3, pages, torch.tensor([11]), 4, 11, None
    width = window + 1 if window > 0 else -1
    Paged.single_query_cached_kv_attention(out[:1], q[2:], *caches, *rest, width, softcap=cap)
    assert_close(out[0], expected[2])


@pytest.mark.parametrize("prompts", [1, 3])
def test_indirect_cache_follows_its_beams_and_outgrows_its_room(prompts):
    attention = modules.IndirectAccessKVCacheAttention(2)
    past = torch.zeros(1, 0, 0, 1), None, None, torch.zeros(2, 3, dtype=torch.long)
    held = torch.empty(2, prompts, 0, 2, 16)
    for step in range(8):
        rows, count = (3, 1) if step else (prompts, 2)
        q, added = torch.randn(rows, count, 4, 16), torch.randn(2, rows, count, 2, 16)
        rest = (None, None, None, True, None, 2) if step % 2 else ()
        out, _, past = attention(q, *added, math.sqrt(16), past, *rest)
        held = torch.cat([held, added], 2)
        for row in range(rows):
            expected = attended(q[row], *held[:, row], held.shape[2] - count, scale=0.25)
            assert_close(out[row].transpose(0, 1), expected)
        past[3][past[0].size(-2) - 1] = parents = torch.randint(3, (3,))
        held = held.expand(-1, 3, -1, -1, -1)[:, parents]


@pytest.mark.parametrize("add_back", [False, True])
def test_summed_norms(add_back):
    x, y, weight, bias = torch.randn(3, 8), torch.randn(3, 8), torch.randn(8), torch.randn(8)
    for norm, expected in [
        (functional.add_rms_norm, F.rms_norm(x + y, [8], weight, 1e-5) + bias),
        (functional.add_layer_norm, F.layer_norm(x + y, [8], weight, bias)),
    ]:
        residual = y.clone()
        assert_close(norm(residual, x, weight, bias, 1e-5, add_back), expected)
        assert torch.equal(residual, x + y if add_back else y)
        assert_close(norm(None, x + y, weight, bias, 1e-5, add_back), expected)


def test_what_is_not_supported_is_named():
    x, cache = torch.randn(1, 1, 2, 8), torch.zeros(1, 2, 4, 8)
    for call, cause in [
        (lambda: modules.RotaryEmbedding(8, 8, extra_rope_config={"a": 1}), "extra_rope_config"),
        (lambda: modules.RotaryEmbedding(8, 8)(x, torch.tensor([0]), 2, 8, 3, 8), "an offset"),
        (lambda: Paged.reshape_and_cache(x, x, cache, cache, None, k_scale=2.0), "scaled"),
        (lambda: functional.indirect_access_kv_cache_attention(x, x, x, 1, None, x), "head_mask"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
