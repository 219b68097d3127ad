"""Attention on our kernel."""

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from blocks import ops_run
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import python
from reference import DTYPES, assert_close, assert_same, assert_same_strides, rms_error
from strategies import fenced, size, tensor
from torch import nn

import intel_ext

ours, stock = torch.ops.intel_ext.scaled_dot_product_attention, F.scaled_dot_product_attention


@st.composite
def calls(draw):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    batch, key_heads, repeats = (draw(size((1, n))) for n in (2, 3, 2))
    queries, keys = draw(size((1, 1), (2, 15), (16, 40), (41, 150))), draw(size((1, 20), (21, 450)))
    features, dtype = draw(size((1, 20), (21, 80), (128, 140))), draw(st.sampled_from(DTYPES))

    def heads(count, tokens):
        layout = draw(st.sampled_from(["contiguous", "sliced", "fenced"]))
        turned = draw(st.booleans())
        values = tensor(
            [batch, *((tokens, count) if turned else (count, tokens)), features], layout, dtype
        )
        values = fenced(values, True) if layout == "fenced" else values
        return values.transpose(1, 2) if turned else values

    call = {
        "query": heads(key_heads * repeats, queries),
        "key": heads(key_heads, keys),
        "value": heads(key_heads, keys),
        "enable_gqa": repeats > 1,
    }
    kind = draw(st.sampled_from(["none", "causal", "bool", "float"]))
    if kind in ("bool", "float"):
        shape = [draw(st.sampled_from([1, n])) for n in call["query"].shape[:3]] + [keys]
        mask = torch.randn(shape[draw(st.sampled_from([0, 2])) :])
        call["attn_mask"] = mask > -0.5 if kind == "bool" else mask.to(dtype)
    scale = draw(st.sampled_from([None, None, 0.9, 0.2 if kind == "causal" else -0.2]))
    return call | {"is_causal": kind == "causal", "scale": scale}


def widened(call):
    return {
        k: v.double() if torch.is_tensor(v) and v.is_floating_point() else v
        for k, v in call.items()
    }


@settings(max_examples=120)
@given(call=calls(), count=st.sampled_from([1, 2, 5]))
def test_it_matches_stock(target, threads, call, count):
    threads(count)
    mine, theirs, exact = ours(**call), stock(**call), stock(**widened(call))
    assert mine.dtype == theirs.dtype
    assert_same_strides(mine, theirs)
    if mine.dtype == torch.float32:
        assert_close(mine, exact)
        return
    # Queries that weigh the keys alike err alike, so a few features are too small a sample.
    found, value = [(mine, theirs, exact)], call["value"]
    for _ in range(32 // value.shape[-1]):
        again = call | {"value": torch.randn_like(value)}
        found.append((ours(**again), stock(**again), stock(**widened(again))))
    mine, theirs, exact = map(torch.stack, zip(*found, strict=True))
    assert rms_error(mine, exact) <= 1.25 * rms_error(theirs, exact) + 1e-7


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("part", [slice(None), slice(0, 400)])
def test_queries_that_see_no_key_or_only_late_ones(target, hidden, part):
    q, k, v = (torch.randn(1, 2, tokens, 16) for tokens in (20, 500, 500))
    mask = torch.zeros(20, 500)
    mask[3, part] = hidden
    assert "intel_ext::attention" in ops_run(ours, q, k, v, mask)
    assert_same(ours(q, k, v, mask), stock(q, k, v, mask))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("operand", range(3))
def test_a_bad_value_spreads_exactly_as_in_stock(target, causal, poison, operand):
    operands = list(torch.randn(3, 1, 2, 200, 16))
    operands[operand][0, 1, 150, 2] = poison
    results = (attend(*operands, is_causal=causal).isfinite() for attend in (ours, stock))
    assert torch.equal(*results)


@pytest.mark.parametrize(("queries", "keys"), [(3, 1), (3, 2), (15, 9), (40, 17)])
def test_causal_queries_that_outnumber_the_keys_read_no_further(target, queries, keys):
    q, (k, v) = torch.randn(1, 2, queries, 16), torch.randn(2, 1, 2, 50, 16)[..., :keys, :]
    assert "intel_ext::attention" in ops_run(ours, q, k, v, is_causal=True)
    assert_same(ours(q, k, v, is_causal=True), stock(q, k, v, is_causal=True))


@pytest.mark.parametrize("scale", [0.0, -1.0])
def test_a_causal_scale_that_is_not_positive_gives_what_stock_gives(scale):
    results = (
        attend(*[torch.ones(1, 1, 20, 8)] * 3, is_causal=True, scale=scale)
        for attend in (ours, stock)
    )
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.parametrize("causal", [False, True])
def test_stock_backward_pass_follows_our_forward_one(target, causal):
    operands = [torch.randn(2, 3, 230, 24, requires_grad=True) for _ in range(3)]
    losses = (attend(*operands, is_causal=causal).square().sum() for attend in (ours, stock))
    assert_same(*(torch.autograd.grad(loss, operands) for loss in losses))


def test_memory_is_linear_in_the_length():
    script = """
import re, torch, intel_ext
def peak():
    return int(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0]) / 1024
torch.set_num_threads(2)
x = torch.randn(1, 1, 16384, 16)
open("/proc/self/clear_refs", "w").write("5")
before = peak()
torch.ops.intel_ext.scaled_dot_product_attention(x, x, x)
print(peak() - before)
"""
    assert float(python(script)) < 32  # the scores would take 1024 MB


def encoder_layer():
    return nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)


PADDING = torch.arange(20) >= torch.tensor([[20], [13]])
FUTURE = torch.ones(20, 20).triu(1).bool()


@pytest.mark.parametrize(
    ("make", "call"),
    [
        (encoder_layer, lambda m, x: m(x)),
        (encoder_layer, lambda m, x: m(x, src_key_padding_mask=PADDING)),
        (encoder_layer, lambda m, x: m(x, FUTURE)),
        (encoder_layer, lambda m, x: m(x, FUTURE, PADDING)),
        (
            lambda: nn.MultiheadAttention(32, 4, batch_first=True),
            lambda m, x: m(x, x, x, need_weights=False),
        ),
        (
            lambda: nn.MultiheadAttention(32, 4),
            lambda m, x: m(*[x.transpose(0, 1)] * 3, need_weights=False),
        ),
        (lambda: timm.models.vision_transformer.Block(32, 4), lambda m, x: m(x)),
        (
            lambda: transformers.GPT2Model(transformers.GPT2Config(n_embd=32, n_head=4, n_layer=1)),
            lambda m, x: m(inputs_embeds=x)[0],
        ),
        (
            lambda: transformers.BertModel(
                transformers.BertConfig(hidden_size=32, num_attention_heads=4, num_hidden_layers=1)
            ),
            lambda m, x: m(inputs_embeds=x, attention_mask=~PADDING)[0],
        ),
    ],
)
def test_plain_optimize_reaches_each_kind_of_module(no_grad, route, make, call):
    route("intel_ext")
    model, x = make().eval(), torch.randn(2, 20, 32)
    optimized = intel_ext.optimize(model)
    assert "intel_ext::attention" in ops_run(call, optimized, x)
    assert_same(call(optimized, x), call(model, x))


def test_the_encoder_layer_keeps_its_nan_for_a_sequence_of_padding(no_grad):
    model, x = encoder_layer().eval(), torch.randn(2, 20, 32)
    padding = torch.arange(20) >= torch.tensor([[20], [0]])
    results = (m(x, src_key_padding_mask=padding) for m in (intel_ext.optimize(model), model))
    torch.testing.assert_close(*results, equal_nan=True)


@settings(max_examples=40)
@given(data=st.data())
def test_a_step_over_shared_keys_matches_stock_with_any_threads(target, threads, data):
    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    beams, repeats, queries = (data.draw(size((1, n))) for n in (5, 9, 3))
    keys, features = data.draw(size((1, 140), (250, 700))), data.draw(size((1, 70)))
    query = torch.randn(beams, 2 * repeats, queries, features)
    key, value = torch.randn(2, 1, 2, keys, features).expand(2, beams, -1, -1, -1)
    # Padding that hides whole chunks of the keys.
    mask = torch.arange(keys) >= torch.randint(keys, (beams, 1, 1, 1))
    call = {"query": query, "key": key, "value": value, "attn_mask": mask, "enable_gqa": True}
    results = []
    for count in (1, 3):
        threads(count)
        with torch.profiler.profile() as profile:
            results.append(ours(**call))
        names = {event.name for event in profile.events()}
        assert "intel_ext::attention" in names and not names & {"aten::bmm", "aten::addmm"}
    assert torch.equal(*results)
    assert_close(results[0], stock(**widened(call)))
