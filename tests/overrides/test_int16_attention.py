"""Attention among rounded layers multiplies 16-bit integers, and floats where those could lose."""

import pytest
import torch
import torch.nn.functional as F
from blocks import block, ops_run
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close, rms_error
from torch import nn

import intel_ext
from intel_ext import quantize
from intel_ext.quantization import Dynamic, WeightOnly

pytestmark = pytest.mark.usefixtures("no_grad", "integers")
BF16 = torch.bfloat16


def after_a_layer(s, x, q, k, v, mask, causal):
    one = s.linear(x).sigmoid().amax().ceil()  # so that the query comes from a layer
    return (F.scaled_dot_product_attention(q * one, k, v, mask, is_causal=causal, enable_gqa=True),)


def model():
    return block(after_a_layer, linear=nn.Linear(64, 64)).eval()


def attend(fast, *operands, mask=None, causal=False, in_integers=True):
    arguments = torch.ones(2, 64), *operands, mask, causal
    results = [fast(*arguments)[0] for _ in range(4)]
    assert ("intel_ext::int16_attention" in ops_run(fast, *arguments)) == in_integers
    torch.testing.assert_close(results[1], results[3], rtol=0, atol=0, equal_nan=True)
    return results[-1]


def stock(*operands, mask=None, causal=False):
    return F.scaled_dot_product_attention(*operands, mask, is_causal=causal, enable_gqa=True)


def assert_as_accurate_as_autocast(ours, *operands, **settings):
    exact = stock(*(t.double() for t in operands), **settings)
    rounded = stock(*(t.to(BF16) for t in operands), **settings)
    assert rms_error(ours, exact) <= rms_error(rounded, exact)


def heads(tokens, features=64):
    return [torch.randn(1, 2, tokens, features) for _ in range(3)]


@settings(max_examples=25)
@given(
    queries=st.integers(16, 70),
    keys=st.sampled_from([2, 3, 31, 97, 192, 193, 401]),
    features=st.sampled_from([5, 16, 33, 64, 80]),
    shared=st.sampled_from([1, 3]),
    kind=st.sampled_from(["open", "causal", "masked"]),
    count=st.sampled_from([1, 3]),
)
def test_any_attention_is_as_accurate_as_autocasts(
    threads, queries, keys, features, shared, kind, count
):
    threads(count)
    q = torch.randn(2, queries, 2 * shared, features).transpose(1, 2)
    k, v = torch.randn(2, 2, 2, keys, features)
    mask = torch.rand(2, 1, queries, keys) < 0.7 if kind == "masked" else None
    given = {"mask": mask, "causal": kind == "causal"}
    fast = intel_ext.optimize(model(), dtype=BF16)
    ours = attend(fast, q, k, v, **given)
    assert ours.dtype == torch.float32
    assert_as_accurate_as_autocast(ours, q, k, v, **given)
    assert rms_error(ours, stock(q, k, v, **given)) > 3e-6 * ours.std()  # floats would be closer
    threads(2)
    assert torch.equal(attend(fast, q, k, v, **given), ours)


@pytest.mark.parametrize("size", [30, 1e3, 1e6])
@pytest.mark.parametrize(
    "kind", ["opposite", "sharp", "value channel", "small channel", "value token", "tiny"]
)
def test_hard_operands_are_as_accurate_too(kind, size):
    q, k, v = heads(200)
    if kind == "opposite":
        q[..., 3], k[..., 3] = q[..., 3] * size, k[..., 3] / size
    elif kind == "sharp":
        q *= size
    elif kind == "value channel":
        v[..., 3] *= size
    elif kind == "small channel":
        v[..., 4:20] /= size
    elif kind == "value token":
        v[:, :, 150] *= size
    else:
        v /= size**5
    ours = attend(intel_ext.optimize(model(), dtype=BF16), q, k, v, causal=True)
    # Without what is large, which would hide the rest.
    exact = stock(q.double(), k.double(), v.double(), causal=True)[:, :, :150, 4:20]
    rounded = stock(q.to(BF16), k.to(BF16), v.to(BF16), causal=True)[:, :, :150, 4:20]
    assert rms_error(ours[:, :, :150, 4:20], exact) <= rms_error(rounded, exact)


@pytest.mark.parametrize("gap", [9, 10, 11, 11.2, 12])
def test_the_small_weights_beside_a_sink_are_not_lost(gap):
    (q, k, v), mask = heads(192), torch.zeros(192, 192)
    mask[:, 0] = gap
    operands = [t.to(BF16).float() for t in (q / 10, k, 1 + v / 3)]
    ours = attend(intel_ext.optimize(model(), dtype=BF16), *operands, mask=mask)
    assert_as_accurate_as_autocast(ours, *operands, mask=mask)


def test_a_hidden_tokens_value_has_no_say():
    fast, (q, k, v) = intel_ext.optimize(model(), dtype=BF16), heads(100)
    before = attend(fast, q, k, v, causal=True)
    k[:, :, 70:], v[:, :, 70:] = -k[:, :, 70:], v[:, :, 70:] * 1e4
    assert torch.equal(attend(fast, q, k, v, causal=True)[:, :, :70], before[:, :, :70])


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_value_spreads_exactly_as_in_stock(operand, poison):
    operands = heads(50)
    operands[operand][0, 1, 20, 7] = poison
    ours = attend(intel_ext.optimize(model(), dtype=BF16), *operands)
    assert torch.equal(ours.isfinite(), stock(*operands).isfinite())


@pytest.mark.parametrize(
    ("speed_up", "in_integers"),
    [
        (intel_ext.optimize, False),
        (lambda m: intel_ext.optimize(m, dtype=torch.float16), False),
        (lambda m: quantize(m, WeightOnly(8, round_inputs=False)), False),
        (lambda m: quantize(m, WeightOnly(8)), True),
        (lambda m: quantize(m, Dynamic()), True),
    ],
)
def test_it_is_only_as_loose_as_the_layers_around_it(speed_up, in_integers):
    operands = heads(50)
    ours = attend(speed_up(model()), *operands, in_integers=in_integers)
    assert_as_accurate_as_autocast(ours, *operands)
    if not in_integers:
        assert_close(ours, stock(*operands))


def test_a_region_that_the_user_keeps_in_fp32_stays_so():
    fast, operands = intel_ext.optimize(model(), dtype=BF16), heads(50)
    attend(fast, *operands)
    with torch.autocast("cpu", enabled=False):
        assert_close(attend(fast, *operands, in_integers=False), stock(*operands))


def beside_a_layer(s, x, q, k, v, mask, causal):
    y = s.linear(x).relu()
    return F.scaled_dot_product_attention(s.own(q + 0 * y.amax()), k, v), y


def test_attention_whose_layers_are_skipped_stays_in_floats():
    stock_model = block(beside_a_layer, linear=nn.Linear(64, 64), own=nn.Linear(64, 64)).eval()
    q, k, v = heads(50)
    ours = attend(quantize(stock_model, WeightOnly(skip=["own"])), q, k, v, in_integers=False)
    assert_close(ours, stock(stock_model.own(q), k, v))


def test_a_model_that_is_bf16_itself_keeps_exact_results_exact():
    fast, (q, k, v) = intel_ext.optimize(model().to(BF16)), (t.to(BF16) for t in heads(50))
    arguments = torch.ones(2, 64, dtype=BF16), q, k, v, torch.eye(50, dtype=torch.bool), False
    assert all(torch.equal(fast(*arguments)[0], v) for _ in range(4))
