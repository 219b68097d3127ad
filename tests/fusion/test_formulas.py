"""Formulas that a model writes out become one kernel, and only where that changes nothing."""

import pytest
import torch
from reference import assert_same
from torch import nn

import intel_ext


def gelu(x, factor=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(0.7978845608028654 * (x + factor * torch.pow(x, 3.0))))


def shared_step(x):
    half = 0.5 * x
    return half * (1.0 + torch.tanh(0.7978845608028654 * (x + 0.044715 * torch.pow(x, 3.0)))) + half


def write_between(x):
    half = 0.5 * x
    x.mul_(2)
    return half * (1.0 + torch.tanh(0.7978845608028654 * (x + 0.044715 * torch.pow(x, 3.0))))


# Each takes a layer's result. The op is one that only the written-out form runs.
FORMULAS = {
    "gelu": (gelu, "aten::tanh", True),
    "another factor": (lambda y: gelu(y, 0.04), "aten::tanh", False),
    "a write between": (write_between, "aten::tanh", False),
    "a step with another reader": (shared_step, "aten::tanh", False),
}


class Block(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.layer, self.formula = nn.Linear(9, 24), formula

    def forward(self, x):
        return self.formula(self.layer(x))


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
