"""The quantized kernels give what stock gives on the rounded values, on every target."""

import pytest
import reference
import torch
import torch.nn.functional as F
from blocks import block, image, ops_run
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import DTYPES, assert_close, assert_same_strides
from strategies import size, tails, tensor

import intel_ext
from intel_ext.ops.rounding import round_weight

ops = torch.ops.intel_ext


def in_panels(matrix, groups=1):
    """[output][x]... as the documented [panel][x][output]..., padded with zeros."""
    padded = [F.pad(m, (0, 0) * (m.dim() - 1) + (0, -len(m) % 16)) for m in matrix.chunk(groups)]
    return torch.cat(padded).unflatten(0, (-1, 16)).transpose(1, 2).contiguous()


def in_quads(levels):
    matrix = levels.movedim(1, -1).flatten(1)
    return F.pad(matrix, (0, -matrix.shape[1] % 32)).unflatten(1, (-1, 4))


def integer_weight(shape, largest, groups=1):
    """The op's arguments, and the weight that they stand for."""
    levels = torch.randint(-largest - 1, largest + 1, shape, dtype=torch.int8)
    scale = (torch.rand(shape[0]) + 0.5) / largest / levels[0].numel() ** 0.5
    call = {"weight": in_panels(in_quads(levels), groups), "weight_scale": scale}
    call.update(weight_zero=None, shape=list(shape), group_size=0)
    return call, levels.double() * scale.view(-1, *[1] * (len(shape) - 1))


def grouped_weight(outputs, inputs, bits, group_size):
    count = -(-inputs // group_size)
    scale = ((torch.rand(outputs, count) + 0.5) / 2**bits / inputs**0.5).bfloat16()
    zero = torch.randint(0, 16, (outputs, count), dtype=torch.uint8)
    if bits == 4:
        levels = torch.randint(0, 16, (outputs, inputs), dtype=torch.uint8)
        stored = in_quads(levels)[:, 0::2] | in_quads(levels)[:, 1::2] << 4
    else:
        levels = torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8)
        stored, zero = in_quads(levels), zero * 0
    call = {"weight": in_panels(stored), "weight_scale": in_panels(scale)}
    call.update(weight_zero=in_panels(zero) if bits == 4 else None)
    call.update(shape=[outputs, inputs], group_size=group_size)
    scale, zero = (t.double().repeat_interleave(group_size, 1)[:, :inputs] for t in (scale, zero))
    return call, (levels - zero) * scale


def laid_out(values, layout, dtype):
    return tensor(values.shape, layout, dtype).copy_(values)


def near(levels):
    """No rounding of these is a close call."""
    return levels + (torch.rand(levels.shape) - 0.5) / 2


def check(call, exact_input, exact_weight, window, tail):
    exact_tail = dict(tail)
    if (grid := call.get("before_grid")) is not None:
        exact_tail["before"] = (tail["before"] - grid[1].double()) * grid[0]
    layer = reference.convolution if window else reference.linear
    exact = layer(exact_input.double(), exact_weight, **window, **exact_tail)
    call = {**call, **window, **tail, "out_dtype": call.get("out_dtype", torch.float32)}
    before = {name: value.clone() for name, value in call.items() if torch.is_tensor(value)}
    result = ops.quantized_layer(**call)
    assert all(torch.equal(call[name], value) for name, value in before.items())

    twin = ops.quantized_layer.default._op_dk(
        torch._C.DispatchKey.CompositeExplicitAutograd, **call
    )
    assert_same_strides(result, twin)
    for actual in (result, twin):
        if (grid := call.get("out_grid")) is None:
            assert actual.dtype == call["out_dtype"]
            assert_close(actual, exact)
        else:
            assert actual.dtype == torch.uint8
            missed = (actual - (exact / grid[0] + grid[1]).clamp(0, 255)).abs().max()
            assert missed <= 0.5 + 2e-5 * exact.abs().max() / grid[0]


def static_case(data, input_shape, weight_shape, window, largest):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    call, weight = integer_weight(weight_shape, pick(*largest), window.get("groups", 1))
    zero = pick(0, 3, 128, 255)
    levels = torch.randint(-9, 265, input_shape)
    call.update(rounding="static", input_grid=torch.tensor([1 / 64, zero]))
    if pick(False, True):
        as_bytes = levels.clamp(0, 255).to(torch.uint8)
        call["input"] = pick(as_bytes, as_bytes.movedim(0, -1).contiguous().movedim(-1, 0))
    else:
        values = (near(levels) - zero) / 64
        if not window and pick(False, True):
            call["smoothing"] = 2.0 ** torch.randint(-2, 3, weight_shape[1:])
            values = values / call["smoothing"]
        call["input"] = laid_out(
            values, pick("contiguous", "channels_last", "sliced"), torch.float32
        )
    exact_input = (levels.clamp(0, 255) - zero) / 64
    shape = ops.quantized_layer(**call, **window).shape
    tail = data.draw(tails(shape, len(shape) - len(weight_shape) + 1))
    if pick(False, True):
        tail = {"activation": pick("none", "relu", "relu6"), "bias": torch.randn(weight_shape[0])}
        if pick(False, True):
            tail["before"] = torch.randn(shape)
    if "before" in tail and pick(False, True):
        tail["before"] = torch.randint(0, 256, tail["before"].shape, dtype=torch.uint8)
        call["before_grid"] = torch.tensor([0.02, pick(0, 100)])
    if pick(False, True):
        call["out_grid"] = torch.tensor([0.03, pick(0, 77)])
    else:
        call["out_dtype"] = pick(*DTYPES)
    check(call, exact_input, weight, window, tail)


def static_linear(data, largest):
    rows = data.draw(st.sampled_from([[], [1], [3], [2, 7], [130]]))
    inputs, outputs = data.draw(size((1, 70), (512, 513))), data.draw(size((1, 40), (120, 140)))
    static_case(data, [*rows, inputs], [outputs, inputs], {}, largest)


def static_convolution(data, largest):
    def per_axis(*values):
        return [data.draw(st.sampled_from(values)) for _ in range(axes)]

    axes, groups = data.draw(st.sampled_from([1, 2, 2])), data.draw(st.sampled_from([1, 1, 2, 3]))
    kernel, dilation = per_axis(1, 1, 2, 3, 7), per_axis(1, 1, 2)
    padding = per_axis(0, 0, 1, 4) + data.draw(st.sampled_from([[], [], per_axis(0, 2)]))
    window = {"stride": per_axis(1, 1, 2, 3), "padding": padding, "dilation": dilation}
    inputs, outputs = data.draw(size((1, 5), (8, 8), (32, 35))), data.draw(size((1, 20), (64, 90)))
    sides = [k * d + data.draw(st.integers(0, 12)) for k, d in zip(kernel, dilation, strict=True)]
    batch = data.draw(st.sampled_from([[], [1], [3]]))
    shapes = [*batch, groups * inputs, *sides], [groups * outputs, inputs, *kernel]
    static_case(data, *shapes, window | {"groups": groups}, largest)


def dynamic_linear(data, largest):
    rows, inputs = data.draw(size((1, 9), (100, 110))), data.draw(size((2, 70), (512, 513)))
    call, weight = integer_weight(
        [data.draw(size((1, 140))), inputs], data.draw(st.sampled_from(largest))
    )
    levels = torch.randint(1, 255, (rows, inputs)).float()
    levels[:, 0], levels[:, -1] = 0, 255  # these make the grid
    exact = (levels - torch.randint(0, 256, (rows, 1))) * 2.0 ** torch.randint(-8, -5, (rows, 1))
    layout, dtype = (
        data.draw(st.sampled_from(["contiguous", "sliced"])),
        data.draw(st.sampled_from(DTYPES)),
    )
    call.update(input=laid_out(exact, layout, dtype), rounding="dynamic")
    check(call, exact, weight, {}, data.draw(tails([rows, len(weight)], 1)))


# Levels up to 31 have headroom, and those up to 127 have none.
@pytest.mark.parametrize("case", [static_linear, static_convolution, dynamic_linear])
@settings(max_examples=60)
@given(data=st.data(), count=st.sampled_from([1, 2, 7]))
def test_int8_layers_match_stock(target, threads, case, data, count):
    threads(count)
    case(data, (31, 127))


def test_each_piece_of_a_long_row_is_smoothed_by_its_own_factors(target):
    inputs = 9000  # a row is rounded in pieces of at most 8192
    call, weight = integer_weight([5, inputs], 31)
    levels = torch.randint(-128, 128, (2, inputs))
    smoothing = 2.0 ** torch.randint(-2, 3, (inputs,))
    call.update(rounding="static", input_grid=torch.tensor([1 / 64, 128]), smoothing=smoothing)
    check(call | {"input": near(levels) / 64 / smoothing}, levels / 64, weight, {}, {})


@pytest.mark.parametrize("case", [static_linear, static_convolution, dynamic_linear])
@settings(max_examples=25)
@given(data=st.data())
def test_int8_layers_match_stock_on_the_librarys_tile(route, case, data):
    route("tile")
    case(data, (31, 127))


@settings(max_examples=100)
@given(data=st.data(), bits=st.sampled_from([4, 8]), count=st.sampled_from([1, 2, 7]))
def test_weight_only_layers_match_stock(target, threads, data, bits, count):
    threads(count)
    rows, inputs = data.draw(size((1, 1), (1, 17), (64, 70))), data.draw(size((1, 130), (300, 600)))
    group_size = data.draw(st.sampled_from([32, 64, 96, 1024]))
    call, weight = grouped_weight(data.draw(size((1, 40), (120, 140))), inputs, bits, group_size)
    call["rounding"] = data.draw(st.sampled_from(["blocks", "none"]))
    largest = 2 ** (2 * bits - 1) - 1
    levels = torch.randint(-largest, largest + 1, (rows, inputs)).float()
    levels[:, ::32] = largest  # which makes each block's scale
    scales = 2.0 ** torch.randint(-1, 2, (rows, inputs // 32 + 1)) / (largest + 1)
    exact = levels * scales.repeat_interleave(32, 1)[:, :inputs]
    layout, dtype = (
        data.draw(st.sampled_from(["contiguous", "sliced"])),
        data.draw(st.sampled_from(DTYPES)),
    )
    call["input"] = laid_out(exact, layout, dtype)
    # A 16-bit input loses digits in a narrow dtype, and then too little in rounding to matter.
    check(call, call["input"], weight, {}, data.draw(tails([rows, len(weight)], 1)))


@pytest.mark.parametrize(
    "pattern", [[127], [-128], [32], [-32], [33], [65, 0], [127, 2, 0, 0], [127, -128]]
)
def test_the_largest_products_do_not_saturate(target, pattern):
    levels = torch.tensor(pattern, dtype=torch.int8).repeat(17, 256 // len(pattern))
    weight = in_panels(in_quads(levels)), torch.ones(17), None, [17, 256], 0, "static"
    for x in (torch.full([5, 256], 255), torch.tensor([255, 0]).repeat(5, 128)):
        result = ops.quantized_layer(x.byte(), *weight, input_grid=torch.tensor([1.0, 0]))
        assert torch.equal(result, F.linear(x.float(), levels.float()))


def test_a_weight_that_is_overwritten_is_surveyed_again(target):
    levels, x = torch.ones(1, 8, 16, 4, dtype=torch.int8), torch.full([1, 32], 255).byte()
    weight = levels, torch.ones(16), None, [16, 32], 0, "static", None, torch.tensor([1.0, 5])
    assert ops.quantized_layer(x, *weight)[0, 0] == 32 * 250
    levels.data.fill_(127)
    assert ops.quantized_layer(x, *weight)[0, 0] == 32 * 250 * 127


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_never_becomes_a_number(target, value):
    x = torch.randn(5, 70)
    x[3, 66] = value
    cases = [(integer_weight([9, 70], 31)[0], "dynamic")]
    cases += [(grouped_weight(9, 70, b, 32)[0], r) for b in (4, 8) for r in ("blocks", "none")]
    for call, rounding in cases:
        finite = ops.quantized_layer(x, rounding=rounding, **call).isfinite()
        assert finite.sum(1).tolist() == [9, 9, 9, 0, 9]
    with pytest.raises(ValueError, match="NaN or infinity"):
        ops.quantized_layer(x, rounding="static", input_grid=torch.tensor([0.1, 9]), **cases[0][0])


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e30])
def test_rows_of_any_size_keep_their_precision(target, size):
    x = torch.randn(3, 64) * size
    for (call, weight), rounding in (
        (integer_weight([9, 64], 31), "dynamic"),
        (grouped_weight(9, 64, 4, 32), "blocks"),
    ):
        exact = F.linear(x.double(), weight)
        missed = ops.quantized_layer(x, rounding=rounding, **call) - exact
        assert missed.abs().max() <= 0.03 * exact.abs().max()


@settings(max_examples=40)
@given(data=st.data())
def test_pooling_of_bytes_matches_stock(target, data):
    shape = [data.draw(size((1, 2))), data.draw(size((2, 140))), 9, data.draw(size((7, 12)))]
    x = torch.randint(0, 256, shape, dtype=torch.uint8).to(memory_format=torch.channels_last)
    window = [data.draw(size(span)) for span in ((2, 3), (1, 3), (0, 1), (1, 2))]
    ceil = data.draw(st.booleans())
    pooled = ops.max_pool2d(x, *window, ceil)
    assert torch.equal(pooled, F.max_pool2d(x.float(), *window, ceil).byte())


@settings(max_examples=40)
@given(data=st.data(), form=st.sampled_from([(8, 0), (8, 32), (4, 32), (4, 96), (4, 256)]))
def test_rounded_weights_are_near_and_leave_headroom(data, form):
    bits, group_size = form
    weight = torch.randn(data.draw(size((1, 40))), data.draw(size((1, 200))))
    weight = data.draw(
        st.sampled_from([weight, weight.abs(), weight * 1e-12, weight * 0, weight * 0 + 3])
    )
    rounded = round_weight(weight, bits, group_size)
    restored = ops.dequantize(rounded.levels, rounded.scale, rounded.zero, weight.shape, group_size)
    step = weight.abs().max() * (2 / 14 if bits == 4 else 1 / 126 if group_size else 4 / 124)
    assert (restored - weight).abs().max() <= step * (1.5 if bits == 4 else 0.501)
    assert rounded.error == pytest.approx(
        float((torch.dist(restored, weight) / weight.norm()).nan_to_num()), rel=1e-3, abs=1e-6
    )
    if not group_size:
        fours = rounded.levels.int().unflatten(1, (-1, 2)).unflatten(-1, (2, 2))
        assert max(side.clamp(min=0).sum((2, 5)).max() for side in (fours, -fours)) <= 128


def test_a_filters_rounding_errors_cancel():
    weight = torch.randn(20, 7, 3, 3)
    rounded = round_weight(weight, 8, 0)
    restored = ops.dequantize(rounded.levels, rounded.scale, None, weight.shape, 0)
    missed = (restored - weight) / rounded.scale.view(-1, 1, 1, 1)
    assert missed.abs().max() < 1 and missed.sum((2, 3)).abs().max() <= 0.501


def test_the_ops_pass_opcheck():
    x = torch.randn(2, 3, 40)
    window = {"padding": [1], "input_grid": torch.tensor([0.1, 9])}
    for input, call in (
        (x, integer_weight([9, 40], 31)[0] | {"rounding": "dynamic"}),
        (x, grouped_weight(9, 40, 4, 32)[0] | {"rounding": "blocks"}),
        (x[..., None], integer_weight([5, 3, 3, 3], 31)[0] | window | {"rounding": "static"}),
    ):
        torch.library.opcheck(ops.quantized_layer.default, (input,), call)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": [9, 70]}, r"'weight' to be Char of shape \[1, 24, 16, 4\]"),
        ({"shape": [0, 40]}, "the shape of a linear layer's"),
        ({"weight_scale": torch.ones(8)}, r"'weight_scale' to be Float of shape \[9\]"),
        ({"group_size": 5}, "a multiple of 32"),
        ({"groups": 2}, "groups=2 does not fit"),
        ({"rounding": "up"}, "but got 'up'"),
        ({"rounding": "blocks"}, "needs a group_size"),
        ({"input_grid": None}, "needs an input_grid"),
        ({"input_grid": torch.tensor([0.0, 1])}, "a positive scale"),
        ({"out_grid": torch.tensor([1.0, 256])}, "a whole number up to 255"),
        ({"before_grid": torch.ones(2)}, "needs a 'before' of uint8"),
        ({"smoothing": torch.ones(39)}, r"'smoothing' to be Float of shape \[40\]"),
        ({"input": torch.ones(2, 41)}, r"an input of shape \[\.\.\., 40\]"),
        ({"input": torch.ones(2, 40).long()}, "an input of floats or uint8"),
        ({"bias": torch.ones(8)}, r"'bias' to have shape \[9\]"),
    ],
)
def test_bad_arguments_are_named(change, message):
    call = integer_weight([9, 40], 31)[0]
    call.update(input=torch.ones(2, 40), rounding="static", input_grid=torch.tensor([0.1, 9]))
    with pytest.raises((RuntimeError, ValueError), match=message):
        ops.quantized_layer(**call | change)


def rotary(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


@torch.no_grad()
def in_a_program(kernel, formula, *operands):
    fast = intel_ext.optimize(block(lambda s, x, *rest: (s.a(x), formula(*rest))))
    assert f"intel_ext::{kernel}" in ops_run(fast, image(), *operands)
    return fast(image(), *operands)[1]


@settings(max_examples=40)
@given(data=st.data(), dtype=st.sampled_from(DTYPES))
def test_rms_norm_and_rotary_match_stock(target, data, dtype):
    shape = [data.draw(size((1, n))) for n in (2, 9, 5)] + [2 * data.draw(size((1, 70)))]
    x, weight = tensor(shape, dtype=dtype), tensor(shape[-1:], dtype=dtype)
    exact = F.rms_norm(x.double(), shape[-1:], weight.double(), 1e-3)
    assert_close(
        in_a_program("rms_norm", lambda x, w: F.rms_norm(x, w.shape, w, 1e-3), x, weight), exact
    )

    x = x.transpose(1, 2)
    cos, sin = (
        tensor([data.draw(st.sampled_from([1, shape[0]])), 1, shape[1], shape[3]], "sliced", dtype)
        for _ in "cs"
    )
    assert_close(in_a_program("rotary", rotary, x, cos, sin), rotary(x.double(), cos, sin))


@given(data=st.data())
def test_a_dynamic_rows_outliers_cost_the_others_nothing(target, data):
    rows, inputs, outputs = (
        data.draw(st.integers(*ends)) for ends in ((1, 20), (200, 300), (1, 80))
    )
    call, weight = integer_weight((outputs, inputs), 31)
    levels = torch.randint(-100, 156, (rows, inputs))
    levels[:, :2] = torch.tensor([-100, 155])
    x, exact = near(levels).clamp(-100, 155), levels.float()
    x[:, :2] = exact[:, :2]
    for row in range(rows):
        for column in data.draw(st.sets(st.integers(2, inputs - 1), max_size=4)):
            x[row, column] = exact[row, column] = data.draw(st.sampled_from([-9000.3, 7000.3]))
    check({**call, "input": x, "rounding": "dynamic"}, exact, weight, {}, {})


@given(data=st.data())
def test_each_row_meets_the_matrix_of_its_expert(target, data):
    experts, rows, inputs, outputs = (data.draw(st.integers(1, most)) for most in (5, 90, 100, 80))
    bits, half = data.draw(st.sampled_from([4, 8])), data.draw(st.booleans())
    calls, weights = zip(
        *(grouped_weight(outputs, inputs, bits, 64) for _ in range(experts)), strict=True
    )
    levels, scale, zero = (
        None if calls[0][name] is None else torch.cat([call[name] for call in calls])
        for name in ("weight", "weight_scale", "weight_zero")
    )
    stored = levels, scale.half() if half else scale, zero, [experts * outputs, inputs], 64, experts
    choices, x = torch.randint(experts, (rows,)), torch.randint(-127, 128, (rows, inputs)).float()
    choices = choices.sort().values if data.draw(st.booleans()) else choices
    x[:, ::32] = 127 if bits == 4 else 32767  # so that rounding changes nothing
    exact = (torch.stack(weights)[choices] @ x.double()[..., None])[..., 0]
    rounding = data.draw(st.sampled_from(["blocks", "none"]))
    assert_close(ops.quantized_experts(x, choices, *stored, rounding), exact)
    twin = ops.quantized_experts(x.requires_grad_(), choices, *stored, rounding)
    assert_close(twin.detach(), exact)
    assert_close(torch.autograd.grad(twin.sum(), x)[0], torch.stack(weights)[choices].sum(1))
    for wrong in (-1, experts):
        with pytest.raises(IndexError, match="there is no expert"):
            ops.quantized_experts(x.detach(), choices * 0 + wrong, *stored, rounding)
