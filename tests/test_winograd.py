"""3x3 convolution by Winograd's algorithm."""

import pytest
import reference
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import DTYPES
from strategies import LAYOUTS, fenced, precisions, size, tails, tensor
from test_kernels import check
from torch import nn

import intel_ext
from intel_ext import _C
from intel_ext.difference import relative_difference

convolution = torch.ops.intel_ext.convolution


def uses_winograd(**call):
    return not torch.equal(convolution(**call), convolution(**call, winograd=False))


@st.composite
def calls(draw):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    batch, inputs, outputs = draw(size((1, 3))), draw(size((40, 90))), draw(size((40, 110)))
    sides = [draw(size((7, 9), (10, 26))) for _ in range(2)]
    padding = [draw(st.sampled_from([1, 1, 0, 2, 5])) for _ in range(4)]
    result = [side + padding[i] + padding[i + 2] - 2 for i, side in enumerate(sides)]
    input_dtype, weight_dtype, dtype = draw(precisions())
    return {
        "input": tensor([batch, inputs, *sides], draw(st.sampled_from(LAYOUTS)), input_dtype),
        "weight": tensor([outputs, inputs, 3, 3], dtype=weight_dtype, scale=(9 * inputs) ** -0.5),
        "dtype": dtype,
        "padding": padding,
        **draw(tails([batch, outputs, *result], 1)),
    }


@settings(max_examples=40)
@given(call=calls(), count=st.sampled_from([1, 2, 5]), at_end=st.booleans())
def test_it_matches_stock(target, threads, call, count, at_end):
    threads(count)
    check("convolution", call)
    check("convolution", {**call, "input": fenced(call["input"], at_end)})


@pytest.mark.parametrize(("side", "channels"), [(56, 64), (14, 256), (7, 530)])
@pytest.mark.parametrize("offset", [0, 3])
def test_its_error_is_well_within_the_guarantee(target, side, channels, offset):
    call = {
        "input": torch.randn(1, channels, side, side) + offset,
        "weight": torch.randn(64, channels, 3, 3),
        "padding": [1],
    }
    assert uses_winograd(**call)
    assert relative_difference(convolution(**call), reference.convolution(**call)) < 6e-6


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("place", [(0, 0), (7, 4), (15, 15)])
def test_a_bad_value_spreads_exactly_as_in_stock(target, dtype, poison, place):
    x = torch.randn(2, 64, 16, 16)
    x[(1, 63, *place)] = poison
    call = {"input": x, "weight": torch.randn(64, 64, 3, 3), "padding": [1], "dtype": dtype}
    ours = convolution(**call, activation="relu")
    assert torch.equal(ours.isfinite(), reference.convolution(**call, activation="relu").isfinite())


def test_values_that_overflow_only_in_the_transforms_are_right(target):
    x, weight = torch.randn(1, 64, 16, 16).clamp(-1, 1) * 3e38, torch.randn(64, 64, 3, 3) / 1e4
    check("convolution", {"input": x, "weight": weight, "padding": [1]})


def test_it_has_a_switch_and_needs_no_memory(no_grad, route):
    route("intel_ext")
    model, x = nn.Conv2d(64, 64, 3, padding=1), torch.randn(1, 64, 16, 16)
    direct = convolution(x, model.weight, model.bias, padding=[1], winograd=False)
    assert torch.equal(intel_ext.optimize(model, winograd=False)(x), direct)
    assert torch.equal(intel_ext.optimize(torch.jit.trace(model, x), winograd=False)(x), direct)
    optimized = intel_ext.optimize(model)
    assert not torch.equal(optimized(x), direct)
    assert _C.kept_bytes(optimized.weight) == model.weight.nbytes
