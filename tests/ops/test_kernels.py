"""The kernels give stock's answers, on every target."""

import pytest
import reference
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_check import check
from reference import ACTIVATIONS, DTYPES, assert_close, rms_error
from strategies import convolution_calls, fenced, linear_calls, tails, tensor

from intel_ext import _C

ops = torch.ops.intel_ext


@settings(max_examples=150)
@given(call=linear_calls(), count=st.sampled_from([1, 2, 7]))
def test_linear_matches_stock(target, threads, call, count):
    threads(count)
    check("linear", call)


@settings(max_examples=250)
@given(call=convolution_calls(), count=st.sampled_from([1, 2, 7]))
def test_convolution_matches_stock(target, threads, call, count):
    threads(count)
    check("convolution", call)


@settings(max_examples=80)
@given(data=st.data(), dtype=st.sampled_from(DTYPES), at_end=st.booleans())
def test_the_usual_depthwise_convolutions_match_stock(target, data, dtype, at_end):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    kernel, stride = [pick(1, 3, 5, 7), pick(2, 3, 5, 7)], [pick(1, 2, 3), pick(1, 2)]
    padding = [pick(0, k // 2, k // 2, k + 1) for k in kernel]
    channels = pick(3, 8, 16, 24, 75, 96)
    dilation = [pick(1, 1, 2, 3), pick(1, 1, 2, 3)]
    sides = [k * d + data.draw(st.integers(0, 20)) for k, d in zip(kernel, dilation, strict=True)]
    x = tensor([pick(1, 2), channels, *sides], pick("channels_last", "sliced_channels_last"), dtype)
    call = {"input": x, "weight": tensor([channels, 1, *kernel], dtype=dtype, scale=0.3)}
    call.update(stride=stride, padding=padding, dilation=dilation, groups=channels)
    shape = ops.convolution(**call).shape
    quick = {"activation": pick("none", "relu", "relu6", "hardswish")}
    if pick(False, True):
        quick["before"] = tensor(shape, "channels_last", dtype)
    check("convolution", call | pick(quick, data.draw(tails(shape, 1))))
    check("convolution", call | quick | {"input": fenced(x, at_end)})


@settings(max_examples=150)
@given(call=st.one_of(linear_calls(), convolution_calls((1, 2, 3))), data=st.data())
def test_twin_and_other_routes_match_stock(route, call, data):
    # These round the sums before the epilogue, as stock does, so they are compared in float32.
    call = {k: v.float() if torch.is_tensor(v) else v for k, v in call.items()} | {"dtype": None}
    op = "convolution" if "groups" in call else "linear"
    route(data.draw(st.sampled_from(["onednn", "stock"])))
    check(op, call)
    with_gradient = {**call, "input": call["input"].clone().requires_grad_()}
    assert_close(getattr(ops, op)(**with_gradient), getattr(reference, op)(**call))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("prepack", [True, False])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(1, 25088, 70), (70, 9001, 50), (2100, 33, 100), (300, 1600, 97), (3, 5, 5000), (999, 700, 3)],
)
def test_long_sums_and_many_rows(target, dtype, prepack, rows, inputs, outputs):
    x, weight = torch.rand(rows, inputs), torch.rand(outputs, inputs) / inputs
    check("linear", {"input": x, "weight": weight, "dtype": dtype, "prepack": prepack})


@pytest.mark.parametrize("count", [1, 64])
@pytest.mark.parametrize(
    ("input", "weight", "geometry"),
    [
        ((1, 520, 7, 7), (80, 520, 3, 3), {"padding": [1]}),
        ((9, 64, 5, 5), (130, 64, 1, 1), {}),
        ((1, 3, 9, 700), (20, 3, 7, 7), {"stride": [2], "padding": [3]}),
        ((2, 40, 60, 250), (40, 1, 3, 3), {"padding": [1], "groups": 40}),
        ((1, 24, 33, 33), (24, 24, 3, 3), {"padding": [36], "dilation": [36]}),
        ((1, 3, 64, 64), (48, 3, 16, 16), {"stride": [16]}),
        ((1, 1, 2000), (8, 1, 1100), {"dilation": [1], "stride": [3]}),
        ((1, 20, 5, 5), (20, 1, 3, 3), {"padding": [10**8], "dilation": [10**8], "groups": 20}),
        ((1, 20, 5, 5), (20, 1, 3, 3), {"stride": [10**9], "groups": 20}),
        ((1, 4, 5, 5), (6, 4, 3, 3), {"stride": [10**9]}),
    ],
)
def test_convolutions_that_span_many_blocks(target, threads, count, input, weight, geometry):
    threads(count)
    call = {"input": torch.randn(input), "weight": torch.randn(weight), **geometry}
    assert_close(ops.convolution(**call), reference.convolution(**call))


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_transposed_convolution(axes, layout):
    call = {
        "input": tensor([2, 6, *[5] * axes], layout),
        "weight": torch.randn(6, 4, *[3] * axes),
        "bias": torch.randn(8),
        "activation": "relu",
    }
    geometry = {"stride": [2], "padding": [1], "output_padding": [1], "groups": 2}
    check("convolution", {**call, **geometry, "transposed": True})


def test_every_activation_is_tested():
    assert _C.activations() == list(ACTIVATIONS)


def activate(name, values):
    """(ours, stock's in float64, stock's in float32), through a layer that changes nothing."""
    tail = {"activation": name, "activation_args": ACTIVATIONS[name][0]}
    if name == "prelu":
        tail["slope"] = torch.tensor([0.3])
    x = values.reshape(-1, 1)
    exact, stock = (reference.epilogue(y, 0, tail) for y in (x.double(), x))
    return ops.linear(x, torch.ones(1, 1), **tail), exact, stock


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_accurate_at_every_scale(target, name):
    spans = [(-s, s) for s in (1e-20, 1e-6, 1e-2, 1, 5, 30, 200, 1e10, 3e38 / 2.1)]
    for low, high in [*spans, (-1e-6, 0), (-6, -5), (-20, -15 if "gelu" not in name else -4)]:
        ours, exact, _ = activate(name, torch.linspace(low, high, 2001, dtype=torch.double).float())
        assert_close(ours, exact)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_finite_only_where_stock_is(target, name):
    ours, exact, stock = activate(name, torch.tensor([torch.nan, torch.inf, -torch.inf] * 11))
    assert torch.equal(ours.isfinite(), stock.isfinite())
    assert_close(ours[stock.isfinite()], exact[stock.isfinite()])


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_underflow_and_overflow_no_sooner_than_stocks(target, name):
    far = torch.logspace(-37, 38.5, 500, dtype=torch.double).float()
    ours, exact, stock = activate(name, torch.cat([torch.linspace(-110, 0, 5003), far, -far]))
    assert ours[stock.isfinite()].isfinite().all()
    assert (ours[(stock != 0) & (exact.float() != 0)] != 0).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (6, 2), (20, 20), (20, 5), (32, 1)])
def test_a_bad_value_spreads_exactly_as_in_stock(target, dtype, poison, channels, groups):
    x, weight = torch.randn(2, channels, 9, 9), torch.randn(channels, channels // groups, 3, 3)
    x[1, 0, 4, 4] = poison
    call = {"input": x, "weight": weight, "padding": [1], "groups": groups, "dtype": dtype}
    ours = ops.convolution(**call, activation="relu")
    assert torch.equal(ours.isfinite(), reference.convolution(**call, activation="relu").isfinite())


@pytest.mark.parametrize("name", ["onednn", "stock"])
def test_other_routes_keep_nan(route, name):
    route(name)
    x = torch.full((1, 4, 3, 3), torch.nan)
    assert ops.convolution(x, torch.ones(4, 4, 1, 1), activation="relu").isnan().all()
    assert ops.linear(x, torch.ones(4, 3), activation="relu6").isnan().all()


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_conversions_round_as_torch_does(target, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    # AVX-512's bf16 instructions take subnormals for zero.
    every = every[~((every != 0) & (every.abs().float() < 2.0**-126))]
    one = torch.ones(1, 1)
    widened = ops.linear(every[:, None], one, dtype=torch.float32)[:, 0]
    torch.testing.assert_close(widened, every.float(), rtol=0, atol=0, equal_nan=True)

    ordered = widened[widened.isfinite() & (widened != 0)].sort().values
    ties = ordered[1:] / 2 + ordered[:-1] / 2
    ties = torch.cat([ties, torch.tensor([65519.0, 65520.0, 3.4e38])])
    ties = ties[ties.abs() > 2.0**-125]
    values = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), widened])
    narrowed = ops.linear(values[:, None], one, out_dtype=dtype)[:, 0]
    torch.testing.assert_close(narrowed, values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("name", ["intel_ext", "onednn", "stock"])
def test_low_precision_is_as_accurate_as_autocast(target, route, dtype, name):
    route(name)
    x, weight = torch.randn(2, 24, 9, 9), torch.randn(32, 24, 3, 3) / 15
    mean, var, matrix = torch.randn(32), torch.rand(32) + 0.5, torch.randn(40, 9)

    def stock(x, weight, mean, var, matrix):
        return F.relu(F.batch_norm(F.conv2d(x, weight), mean, var)), F.gelu(F.linear(x, matrix))

    exact = stock(*(t.double() for t in (x, weight, mean, var, matrix)))
    with torch.autocast("cpu", dtype):
        theirs = stock(x, weight, mean, var, matrix)
        ours = (
            ops.convolution(x, weight, norm_mean=mean, norm_var=var, activation="relu"),
            ops.linear(x, matrix, activation="gelu"),
        )
    for mine, autocast, truth in zip(ours, theirs, exact, strict=True):
        assert mine.dtype == dtype
        assert rms_error(mine, truth) <= 1.25 * rms_error(autocast, truth)


@settings(max_examples=120)
@given(call=st.one_of(linear_calls(), convolution_calls()), at_end=st.booleans())
def test_kernels_never_read_outside_their_tensors(target, call, at_end):
    call = {k: fenced(v, at_end) if torch.is_tensor(v) else v for k, v in call.items()}
    check("convolution" if "groups" in call else "linear", call)
