"""Each rewrite serves both hosts, and only where that changes nothing."""

import math

import pytest
import torch
import torch.nn.functional as F
from blocks import ops_run
from counts import HOSTS
from reference import assert_same
from torch import nn

pytestmark = [
    pytest.mark.usefixtures("no_grad", "our_kernels"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]


def rms_norm(x, weight, power=2, between=lambda x: x):
    dtype = x.dtype
    x = x.to(torch.float32)
    squares = x.pow(power).mean(-1, keepdim=True)
    between(x)
    return weight * (x * torch.rsqrt(squares + 1e-6)).to(dtype)


def shared_step(x, weight):
    factor = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    return weight * (x * factor) + factor


def rotary(x, angles, cut=lambda size: size // 2):
    first, second = x[..., : cut(x.shape[-1])], x[..., cut(x.shape[-1]) :]
    return x * angles + torch.cat((-second, first), dim=-1) * angles


def attention(y, finish=lambda scores: scores / math.sqrt(24), axis=-1):
    return finish(y @ (y * 0.5).transpose(-1, -2)).softmax(axis) @ y.cos()


def later_keys(y):
    return y.new_ones(y.shape[-2], y.shape[-2]).triu(1).bool()


def in_windows(y, split=(2, 1), merged=(-1, 3)):
    count = y.shape[-2]
    scores = (y * 0.2) @ y.transpose(-1, -2) + y[:1, :, None, :, 0]
    scores = scores.view(1, *split, -1, count, count) + y[:, :1, None, :, 1:2]
    return scores.view(*merged, count, count).softmax(-1) @ y.reshape(*merged, count, 24)


def shared_weights(y, w):
    weights = (y @ y.transpose(-1, -2) * 0.1).softmax(-1)
    return weights @ y, weights


def two_layers(y, w, between=lambda mask: mask):
    mask = y[:, :1, :, 0].unsqueeze(2) > -0.5
    y = F.scaled_dot_product_attention(y, y, y, mask)
    between(mask)
    return F.scaled_dot_product_attention(y, y, y, mask)


def padded(y, w, amounts=(0, 1, 2, 1), **settings):
    return F.conv2d(F.pad(y, amounts, **settings), w, stride=2, padding=1)


# Each takes a layer's result and a weight. The op is one that only the written-out form runs.
FUSED = {
    "rms_norm": (rms_norm, "aten::rsqrt"),
    "rms_norm without casts": (
        lambda y, w: y * (y.pow(2).mean(-1, True) + 1e-6).rsqrt() * w,
        "aten::rsqrt",
    ),
    "rms_norm that widens only what it squares": (
        lambda y, w: w * (y * (y.float().pow(2).mean(-1, True) + 1e-6).rsqrt()),
        "aten::rsqrt",
    ),
    "torch's rms_norm": (lambda y, w: F.rms_norm(y, (24,), w, 1e-6), "aten::rsqrt"),
    "rotary": (lambda y, w: rotary(y.transpose(1, 2), w[None, None, None]), "aten::cat"),
    "attention": (lambda y, w: attention(y), "aten::softmax"),
    "attention of one head": (lambda y, w: attention(y[0], lambda s: s * 0.1), "aten::softmax"),
    "attention with an addend": (
        lambda y, w: attention(y, lambda s: s * 0.1 + y[:, :1, None, :, 0]),
        "aten::softmax",
    ),
    "attention with a fill": (
        lambda y, w: attention(y, lambda s: (s * 0.1).masked_fill(later_keys(y), -math.inf)),
        "aten::softmax",
    ),
    "attention in windows": (lambda y, w: in_windows(y), "aten::softmax"),
    "padding": (padded, "aten::constant_pad_nd"),
    "padding of one axis": (lambda y, w: padded(y, w, (3, 0)), "aten::constant_pad_nd"),
}
LEFT = {
    "another power": (lambda y, w: rms_norm(y, w, 4), "aten::rsqrt"),
    "the squares of another tensor": (
        lambda y, w: w * (y * ((y + 1).float().pow(2).mean(-1, True) + 1e-6).rsqrt()),
        "aten::rsqrt",
    ),
    "a write between": (lambda y, w: rms_norm(y, w, 2, lambda x: x.mul_(2)), "aten::rsqrt"),
    "a write to its operand": (lambda y, w: rms_norm(y, w, 2, lambda _: y.mul_(2)), "aten::rsqrt"),
    "a step with another reader": (shared_step, "aten::rsqrt"),
    "a weight that broadcasts": (lambda y, w: rms_norm(y, w[:1]), "aten::rsqrt"),
    "a weight that promotes": (lambda y, w: rms_norm(y, w.double()), "aten::rsqrt"),
    "angles of another rank": (lambda y, w: rotary(y, w), "aten::cat"),
    "uneven halves": (lambda y, w: rotary(y, w[None, None, None], lambda n: n // 3), "aten::cat"),
    "a softmax over the queries": (lambda y, w: attention(y, axis=-2), "aten::softmax"),
    "windows that become heads": (lambda y, w: in_windows(y, merged=(1, 6)), "aten::softmax"),
    "weights that are returned": (shared_weights, "aten::softmax"),
    "a finite fill": (
        lambda y, w: attention(y, lambda s: s.masked_fill(later_keys(y), -3.0)),
        "aten::softmax",
    ),
    "a factor for each key": (
        lambda y, w: attention(y, lambda s: s * y[0, 0, :, 0] * 0.1),
        "aten::softmax",
    ),
    "padding with ones": (lambda y, w: padded(y, w, value=1.0), "aten::constant_pad_nd"),
    "padding that crops": (lambda y, w: padded(y, w, (-2, 1, 0, 0)), "aten::constant_pad_nd"),
    "padding by reflection": (lambda y, w: padded(y, w, mode="reflect"), "aten::reflection_pad2d"),
}


class Block(nn.Module):
    def __init__(self, formula, convolves=False):
        super().__init__()
        self.layer, self.formula = nn.Linear(9, 24), formula
        self.weight = nn.Parameter(torch.randn((4, 3, 3, 3) if convolves else 24))
        self.eval()

    def forward(self, x):
        return self.formula(self.layer(x), self.weight)


def tokens(count=20):
    return torch.randn(2, 3, count, 9)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("name", FUSED | LEFT)
def test_a_formula_gives_stocks_answers_and_gradients(host, name):
    formula, stock_op = (FUSED | LEFT)[name]
    model = Block(formula, "padding" in name)
    fast = host(model, tokens())
    for x in map(tokens, (20, 20, 20, 20, 5, 5, 33)):
        assert_same(fast(x), model(x))
    assert (stock_op in ops_run(fast, x)) == (name in LEFT)
    if not name.startswith("a write"):
        with torch.enable_grad():
            x.requires_grad_()
            assert_same(*(torch.autograd.grad(m(x)[0].sum(), x) for m in (fast, model)))


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("count", [5, 20])
def test_a_query_that_sees_no_key_is_nan_as_in_stock(host, count):
    model = Block(
        lambda y, w: attention(y, lambda s: s.masked_fill(y[..., :1] > 5, -math.inf)).neg()
    )
    fast = host(model, tokens(count))
    for is_blind in (False, False, False, True, False, True):
        x = tokens(count)
        x[1, 2, 3] = is_blind * 50 * model.layer.weight[0]
        assert model(x).isnan().any() == is_blind
        torch.testing.assert_close(fast(x), model(x), equal_nan=True)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("is_written", [False, True])
def test_a_mask_is_converted_once_unless_it_changes(host, is_written):
    model = Block(lambda y, w: two_layers(y, w, lambda m: m.logical_not_() if is_written else m))
    fast = host(model, tokens())
    for x in map(tokens, (20, 20, 20, 20, 7)):
        assert_same(fast(x), model(x))
    assert ops_run(fast, x).count("intel_ext::additive_mask") == 1 + is_written
