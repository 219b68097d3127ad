"""Low precision by products of scaled 16-bit integers."""

from collections import Counter

import pytest
import reference
import torch
import torch.nn.functional as F
from blocks import ops_run
from devices import TARGETS
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import rms_error
from strategies import convolution_calls, fenced, linear_calls, winograd_calls
from torch import nn

import intel_ext
from intel_ext import _C

ops = torch.ops.intel_ext
BF16, F16 = torch.bfloat16, torch.float16

# Name -> the method, the shapes of the input and the weight, and the op's other arguments.
LAYERS = {
    "packed": ("int16", (40, 1100), (70, 1100), {}),
    "in place": ("int16", (40, 1100), (70, 1100), {"prepack": False}),
    "pointwise": ("int16", (2, 96, 7, 9), (40, 96, 1, 1), {}),
    "strided": ("int16", (2, 40, 13, 11), (40, 40, 3, 3), {"stride": [2], "padding": [1]}),
    "winograd": ("int16 winograd", (2, 300, 24, 16), (40, 300, 3, 3), {"padding": [1]}),
}
EVERY_LAYER = pytest.mark.parametrize(
    ("name", "dtype"), [(n, d) for n in LAYERS for d in (BF16, F16) if (n, d) != ("winograd", F16)]
)


def layer(name, dtype):
    _, input, weight, rest = LAYERS[name]
    scale = torch.Size(weight[1:]).numel() ** -0.5
    return {
        "input": torch.randn(input),
        "weight": torch.randn(weight) * scale,
        "dtype": dtype,
    } | rest


def op_of(call):
    return "linear" if call["weight"].dim() == 2 else "convolution"


def run(call):
    """(the result, the method that made it)"""
    return getattr(ops, op_of(call))(**call), _C.take_last_method()


def assert_as_accurate_as_autocast(ours, call, each=()):
    """Overall, and at `each` position on those axes. Autocast rounds operands and result."""
    exact, stock = (
        getattr(reference, op_of(call))(**call | {"dtype": dtype})
        for dtype in (torch.double, call["dtype"])
    )
    stock = stock.to(call["dtype"])
    assert stock.isfinite().all()
    assert rms_error(ours, exact) <= 1.25 * rms_error(stock, exact)
    if each:
        others = [axis for axis in range(exact.dim()) if axis not in each]
        errors = [(y - exact).square().mean(others).sqrt() for y in (ours, stock)]
        assert (errors[0] <= 2.5 * errors[1]).all()  # each is a mean of few


def along(tensor, axis, values):
    return tensor * values.view([-1 if i == axis else 1 for i in range(tensor.dim())])


def test_any_layer_is_within_a_rounding_of_exact(integers, threads):
    methods = Counter()

    @settings(max_examples=120)
    @given(
        call=st.one_of(linear_calls(), convolution_calls(), winograd_calls()),
        dtype=st.sampled_from([BF16, F16]),
        count=st.sampled_from([1, 2, 7]),
        at_end=st.booleans(),
    )
    def check(call, dtype, count, at_end):
        threads(count)
        assert_within_a_rounding(call, dtype, count, at_end)
        methods[_C.take_last_method()] += 1

    check()
    assert min(methods["int16"], methods["int16 winograd"]) >= 10


def assert_within_a_rounding(call, dtype, count, at_end):
    op = op_of(call)
    call = call | {"dtype": dtype, "out_dtype": torch.float32}
    call |= {name: call[name].to(dtype) for name in ("input", "weight") if count > 1}
    call |= {name: fenced(call[name], at_end) for name in ("input",) if count > 2}
    ours = getattr(ops, op)(**call)
    exact = getattr(reference, op)(**call)
    # What the epilogue makes of sums that are each off by their largest's rounding.
    geometry = ("input", "weight", "dtype", "stride", "padding", "dilation", "groups")
    geometry += ("transposed", "output_padding")
    sums = getattr(reference, op)(**{name: call[name] for name in geometry if name in call})
    unrounded = getattr(reference, op)(**call | {"dtype": torch.double})
    gain = 1 + exact.abs().max() / sums.abs().max().clamp(min=1)
    allowed = 2 * torch.finfo(dtype).eps * sums.abs().max().clamp(min=1) * gain
    assert torch.minimum((ours - exact).abs(), (ours - unrounded).abs()).max() <= allowed


@EVERY_LAYER
@pytest.mark.parametrize("rounded", [False, True])
def test_it_runs_and_is_as_accurate_as_autocast(integers, threads, name, dtype, rounded):
    call = layer(name, dtype)
    call["input"] = call["input"].relu()
    if rounded:
        call["input"] = call["input"].to(dtype)
    threads(1)
    alone, method = run(call)
    assert method == LAYERS[name][0]
    assert_as_accurate_as_autocast(alone, call)
    threads(3)
    assert torch.equal(run(call)[0], alone)


@pytest.mark.parametrize("name", LAYERS)
def test_operands_that_come_rounded_leave_little_room_and_it_is_enough(integers, name):
    call = layer(name, BF16)
    call |= {"input": call["input"].relu().bfloat16(), "weight": call["weight"].bfloat16()}
    ours, method = run(call)
    assert method == LAYERS[name][0]
    assert_as_accurate_as_autocast(ours, call)


@EVERY_LAYER
@pytest.mark.parametrize("spread", [1, 2, 6])
@pytest.mark.parametrize("kind", ["outlier inputs", "outlier weights", "opposite", "one opposite"])
def test_channels_may_differ_by_orders_of_magnitude(integers, name, dtype, spread, kind):
    call = layer(name, dtype)
    channels = call["weight"].shape[1]
    spread = min(spread, 3) if dtype == F16 else spread
    sizes = 10 ** (spread * torch.rand(channels))
    if kind != "opposite":
        sizes = torch.ones(channels).index_fill(0, torch.tensor([5]), 10.0**spread)
    if kind != "outlier weights":
        call["input"] = along(call["input"], 1, sizes)
    if kind != "outlier inputs":
        call["weight"] = along(call["weight"], 1, 1 / sizes if "opposite" in kind else sizes)
    ours, method = run(call)
    # The first checks its sums, and may give up. In the second, weights underflow and leave holes.
    assert method == LAYERS[name][0] or name == "in place" or (dtype, spread) == (F16, 3)
    assert_as_accurate_as_autocast(ours, call)


@EVERY_LAYER
def test_rows_of_any_size_keep_their_own_precision(integers, name, dtype):
    call = layer(name, dtype)
    orders = 2 if dtype == F16 else 6
    for operand in ("input", "weight"):
        count = len(call[operand])
        call[operand] = along(call[operand], 0, torch.logspace(-orders, orders // 2, count))
    ours, method = run(call)
    assert method == LAYERS[name][0] or (name, dtype) == ("in place", F16)
    assert_as_accurate_as_autocast(ours, call, each=[0] if name != "in place" else ())
    assert_as_accurate_as_autocast(ours.double(), call, each=[1] if name == "pointwise" else ())


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("operand", ["input", "weight"])
@pytest.mark.parametrize("size", [1e-30, 1e-20, 1e-12, 1e12, 1e20, 1e30])
def test_tiny_and_huge_operands_are_as_accurate(integers, name, operand, size):
    call = layer(name, BF16)
    call[operand] *= size
    ours, method = run(call)
    assert method == LAYERS[name][0] or not 1e-15 < size < 1e15
    assert_as_accurate_as_autocast(ours, call)


@EVERY_LAYER
@pytest.mark.parametrize("operand", ["input", "weight"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf, 1e5])
def test_a_bad_value_spreads_exactly_as_in_stock(integers, name, dtype, operand, poison):
    call = layer(name, dtype) | {"activation": "relu", "out_dtype": torch.float32}
    call[operand].view(-1)[call[operand].numel() // 3] = poison
    expected = getattr(reference, op_of(call))(**call)
    assert torch.equal(run(call)[0].isfinite(), expected.isfinite())


@EVERY_LAYER
def test_zeros_stay_zeros(integers, name, dtype):
    call = layer(name, dtype)
    call["input"][1], call["weight"][3] = 0, 0
    if call["input"].dim() == 4:
        call["input"][0, :, 1:6, 2:7] = 0
    ours, method = run(call | {"out_dtype": torch.float32})
    assert method == LAYERS[name][0]
    assert not ours[getattr(reference, op_of(call))(**call) == 0].any()


@pytest.mark.parametrize("name", ["packed", "pointwise", "winograd"])
def test_a_marker_in_a_channel_that_is_not_read_changes_nothing(integers, name):
    call = layer(name, BF16)
    call["weight"][:, 7] = 0
    before = run(call)[0]
    call["input"][:, 7] = -1e30
    after, method = run(call)
    assert method == LAYERS[name][0]
    assert torch.equal(after, before)


@pytest.mark.parametrize("name", ["strided", "winograd"])
def test_a_marker_reaches_only_the_windows_that_hold_it(integers, name):
    call = layer(name, BF16) | {"out_dtype": torch.float32}
    call["input"][0, :, 5:7, 6] = -9999
    ours, method = run(call)
    assert method == LAYERS[name][0]
    exact = reference.convolution(**call)
    far = (exact.abs().amax(1, keepdim=True) < 10).expand_as(exact)
    assert (ours - exact)[far].abs().max() < 0.02


@EVERY_LAYER
def test_weights_that_select_are_multiplied_as_floats(integers, name, dtype):
    call = layer(name, dtype) | {"out_dtype": torch.float32}
    outputs, inputs, *taps = call["weight"].shape
    call["weight"] *= torch.eye(outputs, inputs).view(outputs, inputs, *[1] * len(taps))
    call["input"][:, 0] *= 1e4
    ours, method = run(call)
    assert "int16" not in method
    reference.assert_close(ours[:, 1:], getattr(reference, op_of(call))(**call)[:, 1:])


@EVERY_LAYER
@pytest.mark.parametrize("holes", ["a few rows", "diagonal", "pruned", "among rows of zeros"])
@pytest.mark.parametrize("marker", [-999, 3e4])
def test_a_marker_stays_out_of_outputs_whose_weight_for_it_is_zero(
    integers, name, dtype, holes, marker
):
    call = layer(name, dtype)
    weight = call["weight"]
    if holes == "diagonal":
        weight[range(40), range(40)] = 0
    elif holes == "pruned":
        weight *= torch.rand(weight.shape) > 0.1
    elif holes == "among rows of zeros":
        weight[:5], weight[8:] = 0, 0
    weight[7 if holes == "diagonal" else slice(5, 8), 7] = 0
    call["input"][:, 7] = marker
    ours = run(call)[0]
    assert_as_accurate_as_autocast(ours[:, 7:8], call | {"weight": weight[7:8]})


@EVERY_LAYER
@pytest.mark.parametrize("size", [1e-5, 1e-20])
def test_dead_outputs_do_not_hide_a_channel_that_is_large_in_opposite_ways(
    integers, name, dtype, size
):
    call = layer(name, dtype)
    call["weight"][:, 7] /= 1000
    call["weight"][:4] = torch.randn_like(call["weight"][:4]) * size
    call["input"][:, 7] *= 1000
    assert_as_accurate_as_autocast(run(call)[0], call)


@pytest.mark.parametrize("name", ["packed", "pointwise", "winograd"])
def test_outputs_whose_large_weights_meet_only_zeros_keep_their_precision(integers, name):
    call = layer(name, BF16)
    call["weight"][:8, 4:] /= 1000
    call["input"][:, :4] = 0
    assert_as_accurate_as_autocast(run(call)[0][:, :8], call | {"weight": call["weight"][:8]})


def test_pruned_filters_on_sparse_inputs_keep_their_zeros(integers):
    call = layer("winograd", BF16)
    call["input"] *= torch.rand(call["input"].shape) < 3e-4
    call["weight"] *= torch.rand(call["weight"].shape) > 0.1
    assert not run(call)[0][reference.convolution(**call) == 0].any()


@pytest.mark.parametrize("name", ["packed", "in place", "pointwise"])
def test_weights_that_come_in_fp16_leave_no_room_and_are_multiplied_as_floats(integers, name):
    call = layer(name, F16)
    call |= {"input": (call["input"] + 10).half(), "weight": call["weight"].half()}
    ours, method = run(call)
    assert method == "direct"
    assert_as_accurate_as_autocast(ours, call)


def test_layers_of_different_geometry_share_a_weight_without_packing_it_again(integers):
    call, kept = layer("winograd", BF16), []
    for dilation in (1, 2, 1, 2):
        assert "int16" in run(call | {"dilation": [dilation]})[1]
        kept.append(_C.kept_bytes(call["weight"]))
    assert kept[1] == kept[2] == kept[3]


def test_a_row_that_fails_its_check_is_mended_alone(integers):
    call = layer("in place", BF16)
    call["weight"][:, 9] *= 1e-5
    call["input"][17, 9] = 1e5
    ours, method = run(call)
    assert method == "int16"
    assert_as_accurate_as_autocast(ours, call, each=[0])


@pytest.mark.parametrize("name", ["packed", "winograd"])
def test_a_weight_has_one_copy_and_perhaps_its_transform_and_both_follow_it(integers, name):
    call = layer(name, BF16)
    before, weight = run(call)[0], call["weight"]
    assert run(call | {"input": call["input"] * torch.nan})[0].isnan().all()
    assert 0.5 <= _C.kept_bytes(weight) / weight.nbytes / (5 if name == "winograd" else 1) < 0.65
    weight.data.neg_()
    assert torch.equal(run(call)[0], -before)
    run(call | {"dtype": torch.float32})
    assert 1 <= _C.kept_bytes(weight) / weight.nbytes < 1.25


def test_a_model_gives_the_same_call_after_call_and_explain_names_the_method(integers, no_grad):
    stock = nn.Sequential(nn.Conv2d(48, 48, 3, padding=1), nn.ReLU(), nn.Conv2d(48, 64, 1)).eval()
    model, x = intel_ext.optimize(stock, dtype=BF16), torch.randn(1, 48, 12, 12)
    first = model(x)
    assert all(torch.equal(model(x), first) for _ in range(4))
    x[0, 0, 0, 0] = torch.inf
    assert torch.equal(model(x).isfinite(), stock(x).isfinite())
    report = intel_ext.explain(model, x.nan_to_num(0, 0))
    assert [group.method for group in report.fused] == ["int16 winograd", "int16"]
    assert "int16 winograd" in str(report)


@pytest.mark.parametrize("name", ["pointwise", "strided", "winograd"])
@pytest.mark.parametrize("size", [1, 1e-12, 1e-25])
def test_gradients_are_as_accurate_as_autocasts(integers, name, size):
    call = layer(name, BF16)
    call["input"] = call["input"].repeat(3, 1, 1, 1)
    operands = [call.pop(key).requires_grad_() for key in ("input", "weight")]
    geometry = {key: value for key, value in call.items() if key != "dtype"}
    upstream = (torch.randn(F.conv2d(*operands, **geometry).shape) * size).bfloat16()

    def gradients(rounding):
        exact = [t.detach().to(rounding).double().requires_grad_() for t in operands]
        found = torch.autograd.grad(F.conv2d(*exact, **geometry), exact, upstream.double())
        return [gradient.to(rounding) for gradient in found]

    result = ops.convolution(*operands, **call)
    _C.take_last_method()
    ours = torch.autograd.grad(result, operands, upstream)
    assert ("int16" in _C.take_last_method()) == (size > 1e-20)
    for mine, stock, exact in zip(ours, gradients(BF16), gradients(torch.double), strict=True):
        assert rms_error(mine, exact) <= 1.25 * rms_error(stock, exact)


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("kind", ["plain", "sparse", "marker", "tiny", "infinite"])
def test_a_weights_gradient_over_many_pixels_is_as_accurate_as_autocasts(integers, kind, strided):
    side, stride = (3, [2]) if strided else (1, [1])
    input, weight = torch.randn(2, 20, 49, 47).relu(), torch.randn(30, 20, side, side)
    upstream = torch.randn(F.conv2d(input, weight, stride=stride).shape)
    if kind == "sparse":
        upstream *= torch.rand(upstream.shape) < 0.1
    elif kind == "marker":  # which the loss leaves out
        input[:, :, ::12], upstream[:, :, :: 12 // stride[0]] = -9999, 0
        upstream[:, :, 12 // stride[0] - 1 :: 12 // stride[0]] = 0
    elif kind == "tiny":
        upstream *= 1e-30
    elif kind == "infinite":
        upstream[1, 3, 5, 7] = torch.inf
    upstream = upstream.bfloat16()

    def gradient(rounding):
        operand = input.to(rounding).double()
        found = nn.grad.conv2d_weight(operand, weight.shape, upstream.double(), stride)
        return found.to(rounding)

    def our_gradient():
        result = ops.convolution(input, weight.requires_grad_(), stride=stride, dtype=BF16)
        return torch.autograd.grad(result, weight, upstream)[0]

    ours, has_pairs = our_gradient(), _C.active_target() in ("avx512_bf16", "wide")
    assert ("intel_ext::int16_product" in ops_run(our_gradient)) != has_pairs
    _C.force_route("intel_ext")
    if kind == "plain" and not has_pairs:
        assert not torch.equal(ours, our_gradient())
    exact = gradient(torch.double)
    assert torch.equal(finite := ours.isfinite(), exact.isfinite())
    assert rms_error(ours[finite], exact[finite]) <= rms_error(
        gradient(BF16)[finite], exact[finite]
    )


@pytest.mark.parametrize("name", ["packed", "in place", "pointwise", "strided"])
@pytest.mark.parametrize("size", [1, 1e-9, 1e9])
def test_tf32_has_fp16s_digits_and_fp32s_range(integers, name, size):
    call = layer(name, torch.float32)
    plain = {key: call[key].half() for key in ("input", "weight")}
    exact = getattr(reference, op_of(call))(**call | {"dtype": torch.double})
    rounded = getattr(reference, op_of(call))(**call | plain | {"dtype": torch.double})
    call["input"] *= size
    try:
        intel_ext.set_fp32_math_mode(intel_ext.FP32MathMode.TF32)
        assert intel_ext.get_fp32_math_mode() is intel_ext.FP32MathMode.TF32
        ours, method = run(call)
    finally:
        intel_ext.set_fp32_math_mode(intel_ext.FP32MathMode.FP32)
    assert (method, ours.dtype) == ("int16", torch.float32)
    assert rms_error(ours / size, exact) <= rms_error(rounded, exact)
    ours, method = run(call)
    assert "int16" not in method
    reference.assert_close(ours / size, exact.float())


@pytest.mark.parametrize("target", TARGETS)
def test_left_to_itself_it_runs_where_integers_are_faster_and_never_for_fp32(target):
    before = _C.active_target()
    _C.select_target(target)
    try:
        call = layer("winograd", BF16) | {"auto_kernel": False}
        assert ("int16" in run(call)[1]) == (_C.integer_rate() > 1)
        assert "int16" not in run(call | {"dtype": torch.float32})[1]
        assert "winograd" not in run(call | {"winograd": False})[1]
    finally:
        _C.select_target(before)


def test_a_small_model_trains_to_stocks_accuracy(route):
    route("int16" if _C.integer_rate() else "intel_ext")
    labels = torch.randint(10, (1280,))
    images = torch.randn(10, 3, 8, 8)[labels] + 2.5 * torch.randn(1280, 3, 8, 8)

    def accuracy(speed_up):
        torch.manual_seed(1)
        layers = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU()
        model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10))
        model, optimizer = speed_up(model, torch.optim.Adam(model.parameters(), 2e-3))
        for batch in torch.arange(768).repeat(3).split(64):
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        return (model.eval()(images[768:]).argmax(1) == labels[768:]).float().mean()

    stock = accuracy(lambda *pair: pair)
    assert stock > 0.8
    assert accuracy(lambda *pair: intel_ext.optimize(*pair, BF16)) > stock - 0.02
