"""Attention, LayerNorm, dropout and cross-entropy in training."""

import pytest
import torch
import torch.nn.functional as F
from backward import passes
from blocks import ops_run
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import DTYPES, assert_close, assert_same, rms_error
from strategies import size, tensor
from torch import nn
from torch.utils.checkpoint import checkpoint

import intel_ext

counts = st.sampled_from([1, 2, 5])


def ours(function, points, kernel, order=1):
    with intel_ext.overrides():
        assert f"intel_ext::{kernel}" in ops_run(passes, function, points, order)
        return passes(function, points, order)


def check(function, points, kernel, order=1):
    """Against float64; in low precision, as near to that as stock is."""
    wide = [t.detach().double().requires_grad_() for t in points]
    found = ours(lambda: function(*points), points, kernel, order)
    stock = passes(lambda: function(*points), points, order)
    exact = passes(lambda: function(*wide), wide, order)
    assert found[0].stride() == stock[0].stride() or 1 in stock[0].shape
    for mine, theirs, right in zip(found, stock, exact, strict=True):
        assert mine.dtype == theirs.dtype
        # The terms of a gradient may cancel to nothing.
        floor = 2e-5 * max(1, right.abs().max())
        if points[0].dtype == torch.float32:
            assert (mine - right).abs().max() <= floor
        elif right.numel() > 200:
            assert rms_error(mine, right) <= 1.25 * rms_error(theirs, right) + floor


@st.composite
def attention_calls(draw, dtypes):
    torch.manual_seed(draw(st.integers(0, 99)))
    batch, key_heads, sharers = (draw(size((1, 3))) for _ in range(3))
    queries, keys = (draw(size((2, 20), (21, 130), (190, 210))) for _ in range(2))
    features, dtype = draw(size((1, 20), (21, 80))), draw(st.sampled_from(dtypes))
    shapes = [(batch, queries, key_heads * sharers), *[(batch, keys, key_heads)] * 2]
    points = [torch.randn(*s, features).to(dtype).transpose(1, 2).requires_grad_() for s in shapes]
    hiding = draw(st.sampled_from(["none", "causal", "keys", "addend"]))
    mask = {
        "keys": torch.rand(batch, 1, 1, keys) < 0.7,
        "addend": torch.randn(queries, keys).bfloat16().half(),
    }.get(hiding)

    def attend(q, k, v, dropout=0.0):
        own = mask.to(q.dtype) if hiding == "addend" else mask
        causal = hiding == "causal"
        return F.scaled_dot_product_attention(q, k, v, own, dropout, causal, enable_gqa=True)

    return attend, points


@settings(max_examples=30)
@given(call=attention_calls(DTYPES), count=counts)
def test_attention(target, threads, call, count):
    threads(count)
    check(*call, "attention_gradient")


@settings(max_examples=30)
@given(call=attention_calls([torch.float32]), dropout=st.sampled_from([0.1, 0.7]), count=counts)
def test_attention_with_stocks_dropout(target, threads, call, dropout, count):
    threads(count)
    check(lambda *points: call[0](*points, dropout), call[1], "attention_gradient")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_attention_with_dropout_in_low_precision(target, dtype):
    points = [torch.randn(2, 3, 70, 32).to(dtype).requires_grad_() for _ in range(3)]
    check(lambda *t: F.scaled_dot_product_attention(*t, None, 0.2), points, "attention_gradient")


@settings(max_examples=6)
@given(call=attention_calls([torch.float32]))
def test_attention_with_dropout_to_the_second_order(call):
    check(lambda *points: call[0](*points, 0.2), call[1], "attention", order=2)


@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_value_reaches_the_gradients_that_it_does_in_stock(dropout, operand, poison):
    points = [torch.randn(2, 2, 30, 8) for _ in range(3)]
    points[operand][1, 0, 5, 3] = poison
    points = [t.requires_grad_() for t in points]

    def attend():
        return F.scaled_dot_product_attention(*points, dropout_p=dropout)

    for pair in zip(ours(attend, points, "attention"), passes(attend, points), strict=True):
        assert torch.equal(*(t.isfinite() for t in pair))
        assert_close(*(t.nan_to_num(0, 0, 0) for t in pair))


def test_a_row_that_the_lowest_float_hides_has_even_weights():
    points = [torch.randn(1, 2, 30, 8, requires_grad=True) for _ in range(3)]
    mask = torch.zeros(30, 30).index_fill(0, torch.tensor(4), torch.finfo().min)

    def attend():
        return F.scaled_dot_product_attention(*points, mask, 0.2)

    for pair in zip(
        ours(attend, points, "attention_gradient"), passes(attend, points), strict=True
    ):
        assert_close(*pair)


def saved_bytes(function):
    sizes = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), id)
    with hooks, intel_ext.overrides():
        function()
    return sum(sizes)


def test_no_matrix_of_scores_is_kept_and_a_mask_is_bits():
    x = torch.randn(1, 1, 512, 8, requires_grad=True)
    assert saved_bytes(lambda: F.scaled_dot_product_attention(x, x, x, None, 0.1)) < 512 * 512 / 2
    assert saved_bytes(lambda: F.dropout(x)) < x.numel() / 7


@settings(max_examples=30)
@given(
    shape=st.tuples(size((1, 3)), size((1, 9), (10, 150)), size((2, 20), (21, 300))),
    dtype=st.sampled_from(DTYPES),
    parameters=st.integers(0, 2),
    layout=st.sampled_from(["contiguous", "reversed"]),
    count=counts,
)
def test_layer_norm(target, threads, shape, dtype, parameters, layout, count):
    threads(count)
    points = [
        tensor(shape, layout, dtype),
        *(tensor(shape[-1:], dtype=dtype) for _ in range(parameters)),
    ]
    if shape[-1] < 8:  # a row of nearly equal values would blow up its rounding
        points[0] += torch.arange(shape[-1]) * 4
    points = [t.requires_grad_() for t in points]
    check(lambda x, *rest: F.layer_norm(x, shape[-1:], *rest), points, "row_norm_gradient")


@settings(max_examples=30)
@given(
    shape=st.tuples(size((1, 3)), size((2, 9)), size((8, 40)), size((16, 70))),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(["contiguous", "channels_last", "reversed"]),
    probability=st.floats(0.01, 0.99),
    order=st.integers(1, 2),
)
def test_dropout_is_stocks_bit_for_bit(target, shape, dtype, layout, probability, order):
    x = tensor(shape, layout, dtype).requires_grad_()

    def drop():
        return F.dropout(x * x, probability).sin()

    for mine, theirs in zip(
        ours(drop, [x], "dropout", order), passes(drop, [x], order), strict=True
    ):
        assert torch.equal(mine.nan_to_num(), theirs.nan_to_num())
        assert mine.stride()[1:] == theirs.stride()[1:]


@settings(max_examples=15)
@given(
    rows=size((60, 70)),
    classes=size((1100, 1200)),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    ignored=st.sampled_from([-100, 3]),
    order=st.integers(1, 2),
)
def test_cross_entropy(target, rows, classes, reduction, ignored, order):
    logits = torch.randn(rows, classes).mul(5).requires_grad_()
    labels = torch.randint(classes, (rows,)).masked_fill(torch.rand(rows) < 0.3, ignored)

    def loss():
        return F.cross_entropy(logits, labels, ignore_index=ignored, reduction=reduction)

    assert_same(ours(loss, [logits], "cross_entropy", order), passes(loss, [logits], order))


def test_a_label_that_is_no_class_is_refused():
    logits = torch.randn(64, 2000, requires_grad=True)
    with intel_ext.overrides(), pytest.raises(IndexError, match="2000 is out of bounds"):
        F.cross_entropy(logits, torch.full((64,), 2000))


class Checkpointed(nn.Module):
    """Calls stock functions both inside and outside its children's calls."""

    def __init__(self, is_inside):
        super().__init__()
        self.layer, self.is_inside = nn.Linear(32, 32), is_inside

    def part(self, x):
        y = F.dropout(self.layer(F.dropout(x)))
        return self.layer(F.scaled_dot_product_attention(y, y, y, None, 0.3))

    def forward(self, x):
        return checkpoint(self.part, x, use_reentrant=False) if self.is_inside else self.part(x)


@pytest.mark.parametrize("where", ["inside", "around", "around more"])
def test_checkpointing_repeats_what_the_forward_pass_did(where):
    stock, x = Checkpointed(where == "inside"), torch.randn(2, 2, 20, 32, requires_grad=True)

    def run(model):
        def more(x):
            return F.dropout(model(F.dropout(x))).sin() if "more" in where else model(x)

        wrap = checkpoint if "around" in where else lambda f, x, **_: f(x)
        return passes(lambda: wrap(more, x, use_reentrant=False), [x, *model.parameters()])

    for pair in zip(run(intel_ext.optimize(stock)), run(stock), strict=True):
        assert_close(*pair)


def test_attention_with_dropout_lets_be_written_what_stock_does():
    x = torch.randn(2, 2, 20, 16, requires_grad=True)

    def attend():
        query, key, mask = x * 1, x * 2, torch.randn(20, 20)
        result = F.scaled_dot_product_attention(query, key, x, mask, 0.2)
        key.zero_(), mask.zero_()
        return query.add_(result.mul_(2))

    assert_same(ours(attend, [x], "attention_gradient"), passes(attend, [x]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_attention_with_dropout_is_as_exact_as_stock_on_shifted_keys_and_values(dtype):
    operands = [(torch.randn(2, 4, 64, 32) + shift).to(dtype) for shift in (0, 3, 3)]

    def gradient(dtype):
        torch.manual_seed(0)
        q, k, v = (t.to(dtype, copy=True).requires_grad_() for t in operands)
        result = F.scaled_dot_product_attention(q, k, v, None, 0.1)
        return torch.autograd.grad(result, q, operands[0].to(dtype))[0].double()

    exact, stock = gradient(torch.float64), gradient(dtype)
    with intel_ext.overrides():
        assert torch.dist(gradient(dtype), exact) <= 1.25 * torch.dist(stock, exact)


@pytest.mark.parametrize("queries", [10, 30])
def test_causal_attention_with_dropout_spreads_a_hidden_keys_nan_as_stock_does(queries):
    q, k = torch.randn(1, 1, queries, 8), torch.randn(1, 1, 30, 8)
    k[0, 0, 20, 3] = torch.nan
    expected = F.scaled_dot_product_attention(q, k, k.nan_to_num(), None, 0.2, True).isnan()
    with intel_ext.overrides():
        actual = F.scaled_dot_product_attention(q, k, k.nan_to_num(), None, 0.2, True).isnan()
    assert expected.any() and torch.equal(actual, expected)


def test_an_infinite_gradient_reaches_only_the_depthwise_taps_that_it_does_in_stock():
    layer, x = torch.nn.Conv2d(8, 8, 3, 1, 1, groups=8), torch.randn(2, 8, 7, 7)
    gradient = torch.randn(2, 8, 7, 7)
    gradient[0, 0, 0, 0] = torch.inf
    ours, stock = (
        torch.autograd.grad(m(x), m.weight, gradient)[0] for m in (intel_ext.optimize(layer), layer)
    )
    assert torch.equal(ours.isfinite(), stock.isfinite())
