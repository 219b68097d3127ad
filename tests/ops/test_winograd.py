"""3x3 convolution by Winograd's algorithm."""

import pytest
import reference
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_check import check
from reference import DTYPES
from strategies import fenced, winograd_calls
from torch import nn

import intel_ext
from intel_ext import _C
from intel_ext.inspection.difference import relative_difference

convolution = torch.ops.intel_ext.convolution


def uses_winograd(**call):
    return not torch.equal(convolution(**call), convolution(**call, winograd=False))


@settings(max_examples=40)
@given(call=winograd_calls(), count=st.sampled_from([1, 2, 5]), at_end=st.booleans())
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


def assert_each_window_is_right(call):
    """Each output's error is small beside the inputs in its own window, and so zero if they are."""
    typical = torch.full_like(call["weight"], call["weight"].abs().mean())
    terms = reference.convolution(**call | {"input": call["input"].abs(), "weight": typical})
    error = (convolution(**call) - reference.convolution(**call)).abs()
    assert (error <= 1e-4 * terms).all()


def dense_call(channels=64, side=32):
    weight = torch.randn(channels, channels, 3, 3)
    return {"input": torch.randn(1, channels, side, side), "weight": weight, "padding": [1]}


@settings(max_examples=25)
@given(
    call=winograd_calls(),
    data=st.data(),
    factor=st.sampled_from([0, 0, 1e-9, 1e-4, 1e4, -1e9, 1e30]),
)
def test_an_output_depends_on_its_own_window(target, call, data, factor):
    call = {
        "input": call["input"].float().clone(),
        "weight": call["weight"].float(),
        "padding": call["padding"],
    }
    x = call["input"]
    y0, x0 = (data.draw(st.integers(0, side - 1)) for side in x.shape[2:])
    height, width = (data.draw(st.sampled_from([1, 3, 4, 11])) for _ in range(2))
    channels = data.draw(st.sampled_from([1, x.shape[1]]))
    x[:, :channels, y0 : y0 + height, x0 : x0 + width] *= factor
    assert_each_window_is_right(call)


@pytest.mark.parametrize("dtype", DTYPES[::2])
@pytest.mark.parametrize("fill", [0, -9999])
def test_holes_and_markers_cost_only_their_own_pixels(target, threads, fill, dtype):
    call = dense_call() | {"dtype": dtype, "out_dtype": torch.float32}
    call["input"][:, :, 5:18, 7:14] = fill
    assert uses_winograd(**call)
    threads(1)
    alone = convolution(**call)
    threads(3)
    assert torch.equal(convolution(**call), alone)
    far = (alone.abs().amax(1, keepdim=True) < 1e3).expand_as(alone)
    direct = convolution(**call, winograd=False)
    reference.assert_close(alone[far], direct[far])
    assert torch.equal(alone == 0, direct == 0)


def test_an_input_with_markers_everywhere_is_computed_directly(target):
    call = dense_call()
    call["input"][:, 0, 1::4, 1::4] = 1e9
    assert not uses_winograd(**call)


def test_a_hole_in_one_channel_stays_one_for_filters_that_read_only_that(target):
    call = dense_call()
    call["weight"] *= torch.eye(64)[:, :, None, None]
    call["input"][:, 3, 5:18, 7:22] = 0
    assert uses_winograd(**call)
    assert not convolution(**call)[:, 3, 6:17, 8:21].any()


def test_edge_filters_give_zero_on_flat_regions(target):
    call = dense_call()
    weight = torch.randint(-3, 4, (64, 64, 3, 3)).float()
    call["weight"] = weight - weight.flip(3)
    call["weight"][:, :, :, 1] = weight[:, :, :, 1] - weight[:, :, :, 1].roll(1, 2)
    call["input"][:, :, 3:9, 7:13] = 5
    assert not convolution(**call)[:, :, 4:8, 8:12].any()


@pytest.mark.parametrize("kind", ["box", "blur", "causal", "identity"])
def test_filters_that_count_or_mask_are_computed_directly(target, kind):
    call = dense_call()
    weight = call["weight"]
    causal = torch.tensor([[1, 1, 1], [1, 0, 0], [0, 0, 0]])
    filters = {"box": weight**0, "blur": weight.abs(), "causal": weight * causal}
    assert uses_winograd(**call)
    assert not uses_winograd(**call | {"weight": filters.get(kind, nn.init.dirac_(weight.clone()))})


def test_rectified_and_flat_inputs_keep_it(target):
    call = dense_call()
    x = (call["input"] - 1).relu()
    x[:, :, :12], x[:, :, :, 20:] = 0, torch.rand(64, 1, 1)
    assert uses_winograd(**call | {"input": x})


def test_a_gradient_reaches_only_the_receptive_field(target):
    call = dense_call()
    x = call["input"].requires_grad_()
    upstream = torch.zeros(1, 64, 32, 32)
    upstream[0, 5, 9, 14], upstream[:, :, 20:] = 1e12, torch.randn(64, 12, 32)
    (ours,) = torch.autograd.grad(convolution(**call), x, upstream)
    (exact,) = torch.autograd.grad(reference.convolution(**call), x, upstream.double())
    assert torch.equal(ours == 0, exact == 0)
    reference.assert_close(ours[:, :, 12:], exact[:, :, 12:])


def test_it_has_a_switch_and_needs_no_memory(no_grad, route):
    route("intel_ext")
    model, x = nn.Conv2d(64, 64, 3, padding=1), torch.randn(1, 64, 16, 16)
    direct = convolution(x, model.weight, model.bias, padding=[1], winograd=False)
    assert torch.equal(intel_ext.optimize(model, winograd=False)(x), direct)
    assert torch.equal(intel_ext.optimize(torch.jit.trace(model, x), winograd=False)(x), direct)
    optimized = intel_ext.optimize(model)
    assert not torch.equal(optimized(x), direct)
    assert _C.kept_bytes(optimized.weight) == model.weight.nbytes


def weight_gradients(call, upstream):
    """(ours, the direct product's, the exact one), in fp32 whatever the operands are rounded to."""
    weight = call["weight"].float().clone().requires_grad_()
    call = {key: call[key] for key in ("input", "padding", "dtype") if key in call}
    results = [convolution(**call, weight=weight, winograd=on) for on in (True, False)]
    upstream = upstream.to(results[0].dtype)
    wide = weight.detach().double().requires_grad_()
    rounded = call | {"input": call["input"].to(results[0].dtype), "dtype": None}
    (exact,) = torch.autograd.grad(reference.convolution(**rounded, weight=wide), wide, upstream)
    return *(torch.autograd.grad(result, weight, upstream)[0] for result in results), exact


@settings(max_examples=20)
@given(call=winograd_calls(), count=st.sampled_from([1, 2, 5]), dtype=st.sampled_from(DTYPES))
def test_the_weights_gradient_matches_stock(target, threads, call, count, dtype):
    threads(count)
    call |= {"padding": call["padding"][:2], "dtype": dtype}
    shape = convolution(call["input"], call["weight"], padding=call["padding"], dtype=dtype).shape
    ours, _, exact = weight_gradients(call, torch.randn(shape))
    reference.assert_close(ours, exact)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("side", "channels"), [(60, 32), (16, 140)])
def test_the_weights_gradient_uses_it_on_rectified_inputs(target, threads, dtype, side, channels):
    threads(2)
    call = dense_call(channels, side) | {"dtype": dtype}
    call["input"] = call["input"].relu()
    ours, direct, exact = weight_gradients(call, torch.randn(1, channels, side, side))
    assert not torch.equal(ours, direct)
    assert relative_difference(ours, exact) < 6e-6


@pytest.mark.parametrize("channels", [1, 64])
@pytest.mark.parametrize("marker", [-9999, 1e30, torch.inf, torch.nan])
def test_a_marker_that_the_loss_leaves_out_stays_out_of_the_weights_gradient(
    target, channels, marker
):
    call, upstream = dense_call(), torch.randn(1, 64, 32, 32)
    call["input"][:, :channels, 6:8, 11], upstream[:, :, 5:9, 10:13] = marker, 0
    ours, _, exact = weight_gradients(call, upstream)
    assert torch.equal(ours.isfinite(), exact.isfinite())
    reference.assert_close(ours.nan_to_num(0, 0, 0), exact.nan_to_num(0, 0, 0))


def test_taps_that_meet_no_gradient_get_exactly_none(target):
    call, upstream = dense_call(), torch.randn(1, 64, 32, 32)
    call["input"][:, :, ::2], upstream[:, :, 1::2], upstream[:, 5] = 0, 0, 0
    ours, direct, exact = weight_gradients(call, upstream)
    assert not torch.equal(ours, direct)
    assert not ours[exact == 0].any()
    reference.assert_close(ours, exact)


def test_sparse_inputs_and_gradients_keep_the_weights_gradients_zeros(target):
    call, upstream = dense_call(), torch.randn(1, 64, 32, 32)
    for operand in (call["input"], upstream):
        operand *= torch.rand(operand.shape) < 0.01
    ours, direct, exact = weight_gradients(call, upstream)
    assert not torch.equal(ours, direct)
    assert not ours[exact == 0].any()
    reference.assert_close(ours, exact)
