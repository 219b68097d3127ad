"""Formulas that a model writes out become one kernel, and only where that changes nothing."""

import pytest
import torch
import torch.nn.functional as F
from reference import assert_same
from torch import nn

import intel_ext


def rms_norm(x, weight, power=2, between=lambda x: x):
    dtype = x.dtype
    x = x.to(torch.float32)
    squares = x.pow(power).mean(-1, keepdim=True)
    between(x)
    return weight * (x * torch.rsqrt(squares + 1e-6)).to(dtype)


def rotary(x, cosines, sines):
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return x * cosines + torch.cat((-second, first), dim=-1) * sines


def gelu(x, factor=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(0.7978845608028654 * (x + factor * torch.pow(x, 3.0))))


def shared_step(x, weight):
    wide = x.to(torch.float32)
    factor = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return weight * (wide * factor).to(x.dtype) + factor


# Each takes a layer's result and a weight. The op is one that only the written-out form runs.
FORMULAS = {
    "rms_norm": (rms_norm, "aten::rsqrt", True),
    "torch's rms_norm": (lambda y, w: F.rms_norm(y, (24,), w, 1e-6), "aten::rms_norm", True),
    "rotary": (
        lambda y, w: rotary(y.transpose(1, 2), w[None, None, None], w[None, None, None]),
        "aten::cat",
        True,
    ),
    "gelu": (lambda y, w: gelu(y), "aten::tanh", True),
    "another power": (lambda y, w: rms_norm(y, w, 4), "aten::rsqrt", False),
    "another factor": (lambda y, w: gelu(y, 0.04), "aten::tanh", False),
    "a write between": (lambda y, w: rms_norm(y, w, 2, lambda x: x.mul_(2)), "aten::rsqrt", False),
    "a write to its operand": (
        lambda y, w: rms_norm(y, w, 2, lambda _: y.mul_(2)),
        "aten::rsqrt",
        False,
    ),
    "a step with another reader": (shared_step, "aten::rsqrt", False),
    "a weight that broadcasts": (lambda y, w: rms_norm(y, w[:1]), "aten::rsqrt", False),
    "a weight that promotes": (lambda y, w: rms_norm(y, w.double()), "aten::rsqrt", False),
    "angles of another rank": (lambda y, w: rotary(y, w, w), "aten::cat", False),
}


class Block(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.layer, self.weight = nn.Linear(9, 24), nn.Parameter(torch.randn(24))
        self.formula = formula

    def forward(self, x):
        return self.formula(self.layer(x), self.weight)


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_gives_stocks_answers_and_gradients(name):
    formula, stock_op, is_fused = FORMULAS[name]
    model, x = Block(formula), torch.randn(2, 5, 3, 9)
    fast = intel_ext.optimize(model)
    with torch.no_grad():
        with torch.profiler.profile() as profile:
            result = fast(x)
        assert_same(result, model(x))
    assert any(event.name == stock_op for event in profile.events()) != is_fused
    if not name.startswith("a write"):
        ours, stock = (torch.autograd.grad(m(x).sum(), m.layer.weight) for m in (fast, model))
        assert_same(ours, stock)
