"""Lamb and Lars, against their papers' formulas in float64."""

import copy

import pytest
import torch
from blocks import ops_run
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close
from strategies import size

from intel_ext.optim import Lamb, Lars


def ratio(above, below):
    return above / below if above > 0 and below > 0 else 1


def lamb(weight, gradients, decay):
    first = second = 0
    for step, g in enumerate(gradients, 1):
        first, second = 0.9 * first + 0.1 * g, 0.999 * second + 0.001 * g * g
        adam = first / (1 - 0.9**step) / ((second / (1 - 0.999**step)).sqrt() + 1e-8)
        direction = adam + decay * weight
        weight = weight - 0.1 * ratio(weight.norm(), direction.norm()) * direction
    return weight


def lars(weight, gradients, decay):
    velocity = 0
    for g in gradients:
        local = ratio(0.5 * weight.norm(), g.norm() + decay * weight.norm())
        velocity = 0.9 * velocity + 0.1 * local * (g + decay * weight)
        weight = weight - velocity
    return weight


KINDS = [(Lamb, {}, lamb), (Lars, {"momentum": 0.9, "eeta": 0.5}, lars)]


@pytest.mark.parametrize(("kind", "options", "formula"), KINDS)
@settings(max_examples=20)
@given(
    count=size((1, 40), (4000, 20000)),
    decay=st.sampled_from([0, 0.1]),
    scale=st.sampled_from([0, 1]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_steps_follow_the_paper(target, kind, options, formula, count, decay, scale, dtype):
    weight, gradients = torch.randn(count, dtype=dtype) * scale, torch.randn(4, count, dtype=dtype)
    expected = formula(weight.double(), gradients.double(), decay)
    optimizer = kind([weight.requires_grad_()], 0.1, weight_decay=decay, **options)
    for weight.grad in gradients:
        saved = copy.deepcopy(optimizer.state_dict())
        optimizer = kind([weight], 0.7)
        optimizer.load_state_dict(saved)
        is_fused = "intel_ext::layerwise_update" in ops_run(optimizer.step)
        assert is_fused == (dtype == torch.float32)
    assert_close(weight, expected)


@pytest.mark.parametrize("kind", [Lamb, Lars])
def test_bad_input_is_refused_before_anything_changes(kind):
    weights = [torch.ones(3, requires_grad=True) for _ in range(2)]
    with pytest.raises(ValueError, match="lr must be at least 0"):
        kind(weights, -1)
    weights[0].grad, weights[1].grad = torch.ones(3), torch.ones(3).to_sparse()
    with pytest.raises(ValueError, match="dense"):
        kind(weights, 0.1).step()
    assert weights[0].tolist() == [1, 1, 1]


def test_lamb_refuses_float16():
    weight = torch.ones(3).half().requires_grad_()
    weight.grad = torch.full_like(weight, 1e-3)
    with pytest.raises(ValueError, match="float16"):
        Lamb([weight]).step()
