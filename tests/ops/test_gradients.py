"""The ops' backward passes, against float64."""

import devices
import pytest
import reference
import torch
import torch.nn.functional as F
from blocks import ops_run
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import ACTIVATIONS, DTYPES, assert_close, assert_same, rms_error
from strategies import convolution_calls, linear_calls, size, tails, tensor
from torch import nn

import intel_ext

ops = torch.ops.intel_ext
device = devices.fixture("cpu", "simulated cuda")
FIXED = ("norm_mean", "norm_var")
POLICY = ("prepack", "channels_last")


def leaves(call, dtype=None, frozen=()):
    """The call, with new leaves that have its tensors' strides."""
    return {
        k: v.detach().to(dtype or v.dtype).requires_grad_(k not in (*FIXED, *frozen))
        if torch.is_tensor(v)
        else v
        for k, v in call.items()
    }


def gradients(function, call, upstream=None, **settings):
    result = function(**call)
    if upstream is None:
        upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    wanted = {k: v for k, v in call.items() if torch.is_tensor(v) and v.requires_grad}
    found = torch.autograd.grad(result, wanted.values(), upstream.to(result.dtype), **settings)
    return {"result": result, **dict(zip(wanted, found, strict=True))}


def norm_reference(input, training, norm_eps=1e-5, norm_mean=None, norm_var=None, **tail):
    if training:
        axes = [0, *range(2, input.dim())]
        norm_var, norm_mean = torch.var_mean(input, axes, correction=0)
    statistics = {"norm_mean": norm_mean, "norm_var": norm_var, "norm_eps": norm_eps}
    return reference.epilogue(input, input.dim() - 2, tail | statistics)


def norm(input, training, norm_eps=1e-5, norm_weight=None, norm_bias=None, **tail):
    running = [None if (t := tail.pop(name, None)) is None else t.clone() for name in FIXED]
    return ops.batch_norm(input, *running, norm_weight, norm_bias, training, 0.1, norm_eps, **tail)


FUNCTIONS = {
    "linear": (ops.linear, reference.linear),
    "convolution": (ops.convolution, reference.convolution),
    "batch_norm": (norm, norm_reference),
}


def near_a_kink(exact, call):
    """The outputs where rounding may put the activation's input on the other side of a kink."""
    plain = {k: v for k, v in call.items() if not k.startswith(("activation", "after", "slope"))}
    z = exact(**plain).detach()
    kinks = torch.tensor([0, 6, -3, 3, *call.get("activation_args", [])])
    return ((z[..., None] - kinks).abs() < 0.02 * (1 + z[..., None].abs())).any(-1)


def check(op, call, frozen=()):
    ours, exact = FUNCTIONS[op]
    plain = {k: v for k, v in call.items() if k not in (*POLICY, "dtype")}
    for name in ("input", "weight")[: 1 + (op != "batch_norm")]:
        plain[name] = plain[name].to(call.get("dtype") or plain[name].dtype)
    plain = leaves(plain, torch.float64, frozen)
    hidden = near_a_kink(exact, plain)
    upstream = torch.randn(hidden.shape).bfloat16().half().masked_fill(hidden, 0)
    actual = gradients(ours, leaves(call, frozen=frozen), upstream)
    expected = gradients(exact, plain, upstream)
    dtypes = [call.get("dtype"), *(v.dtype for v in call.values() if torch.is_tensor(v))]
    low = [torch.finfo(dtype).eps for dtype in dtypes if dtype not in (None, torch.float32)]
    for name, value in expected.items():
        # The terms of a sum may cancel, so its error is relative to theirs.
        terms = (upstream.numel() / value.numel()) ** 0.5
        scale = max(value.abs().max().item(), terms, 1)
        assert (actual[name] - value).abs().max() <= (4 * max(low) if low else 2e-5) * scale, name


def in_float32(call):
    call = {k: v.float() if torch.is_tensor(v) else v for k, v in call.items()}
    return call | {"dtype": None}


freezes = st.sampled_from([(), (), ("input",), ("weight",), ("input", "bias", "norm_weight")])
counts = st.sampled_from([1, 2, 5])


@settings(max_examples=80)
@given(call=linear_calls(), plain=st.booleans(), frozen=freezes, count=counts)
def test_linear(target, threads, call, plain, frozen, count):
    threads(count)
    check("linear", in_float32(call) if plain else call, frozen)


@settings(max_examples=120)
@given(call=convolution_calls(), plain=st.booleans(), frozen=freezes, count=counts)
def test_convolution(target, threads, call, plain, frozen, count):
    threads(count)
    check("convolution", in_float32(call) if plain else call, frozen)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "kernel", "stride"),
    [
        ((3, 5, 51, 47), 1, 1),
        ((5, 3, 70, 71), 7, 2),
        ((3, 40, 41, 38), 3, 1),
        ((9, 70, 7, 9), 3, 1),
    ],
)
def test_long_sums_over_pixels(target, threads, shape, kernel, stride, dtype):
    threads(3)
    weight = tensor([50, shape[1], kernel, kernel], dtype=dtype, scale=0.1)
    geometry = {"stride": [stride], "padding": [kernel // 2]}
    check(
        "convolution",
        {"input": tensor(shape, "channels_last", dtype), "weight": weight, **geometry},
    )


@pytest.mark.parametrize("axis", [0, 1])
def test_a_stride_and_a_dilation_along_one_axis(target, axis):
    call = {"input": tensor([2, 5, 11, 12], "channels_last"), "weight": tensor([6, 5, 3, 3])}
    steps = [1 + (axis == 0), 1 + (axis == 1)]
    check("convolution", call | {"stride": steps, "dilation": steps, "padding": [1]})


@pytest.mark.parametrize("name", FIXED)
@pytest.mark.parametrize("op", ["linear", "convolution"])
def test_a_norms_statistic_that_asks_for_a_gradient_is_refused_as_in_stock(op, name):
    call = leaves(small_call(op, "silu", "norm"))
    call[name].requires_grad_()
    with pytest.raises(RuntimeError, match="not differentiable with respect to argument 'running_"):
        FUNCTIONS[op][0](**call)


@pytest.mark.parametrize("dtype", DTYPES)
def test_large_linear_layers(target, dtype):
    call = {"input": tensor([259, 515]), "weight": tensor([523, 515], scale=0.05), "dtype": dtype}
    check("linear", call)


@pytest.mark.parametrize("name", ["onednn", "stock"])
@settings(max_examples=30)
@given(call=st.one_of(linear_calls(), convolution_calls(axes=(1, 2, 3))), frozen=freezes)
def test_the_other_routes(route, name, call, frozen):
    route(name)
    check("convolution" if "stride" in call else "linear", call, frozen)


@pytest.mark.parametrize("frozen", [(), ("input",), ("weight",)])
def test_transposed_convolution(frozen):
    call = {"input": tensor([2, 6, 5, 4]), "weight": tensor([6, 4, 3, 3]), "bias": tensor([8])}
    call.update(stride=[2], padding=[1], output_padding=[1], groups=2, transposed=True)
    check("convolution", call | {"activation": "gelu"}, frozen)


@settings(max_examples=100)
@given(data=st.data(), dtype=st.sampled_from([torch.float32, *DTYPES]), count=counts)
def test_batch_norm(target, threads, data, dtype, count):
    threads(count)
    torch.manual_seed(0)
    sides = data.draw(st.lists(size((1, 4), (5, 12)), max_size=3))
    shape = [data.draw(size((6, 9))), data.draw(size((1, 20), (21, 70))), *sides]
    tail = data.draw(tails(shape, 1))
    tail.pop("bias", None)
    for name, value in tail.items():
        if torch.is_tensor(value):
            tail[name] = value.to(dtype if name in ("before", "after") else torch.float32)
    training = "norm_mean" not in tail or data.draw(st.booleans())
    input = tensor(shape, data.draw(st.sampled_from(["channels_last"] * 4 + ["sliced"])), dtype)
    check("batch_norm", {"input": input, "training": training, **tail})


@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize("shape", [(2, 3), (37, 21, 5), (4, 9, 120, 130)])
def test_running_statistics_are_stocks_and_the_variance_is_stable(target, shape, offset):
    x = tensor(shape, "channels_last") + offset
    ours = [torch.randn(shape[1]), torch.rand(shape[1])]
    exact = [t.double() for t in ours]
    assert "aten::batch_norm" not in ops_run(ops.batch_norm, x, *ours, training=True, momentum=0.3)
    F.batch_norm(x.double(), *exact, training=True, momentum=0.3)
    for actual, expected in zip(ours, exact, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("value", [0.7, -1000.1, 1e30])
def test_batch_norm_of_a_constant_channel_is_its_bias(target, value, dtype):
    x = tensor([4, 5, 7, 9], "channels_last", dtype)
    x[:, 2] = value
    call = {"input": x, "training": True, "norm_weight": tensor([5]), "norm_bias": tensor([5])}
    assert "aten::batch_norm" not in ops_run(norm, **call)
    result = norm(**call, norm_eps=1e-12)
    assert result.stride() == x.stride()
    assert (result[:, 2] == call["norm_bias"][2].to(dtype)).all()
    check("batch_norm", call)


def test_batch_norm_is_finite_where_only_its_squares_overflow(target):
    x = tensor([4, 5, 7, 9], "channels_last") * 1e20
    stock = F.batch_norm(x, None, None, training=True)
    assert torch.equal(norm(x, True).isfinite(), stock.isfinite())


@pytest.mark.parametrize("op", ["convolution", "batch_norm"])
def test_a_bias_s_gradient_is_accurate_where_all_terms_are_equal(target, threads, op):
    threads(1)
    x, bias = tensor([1, 64, 128, 128], "channels_last"), torch.zeros(64, requires_grad=True)
    if op == "convolution":
        y = ops.convolution(x, tensor([64, 1, 1, 1]), bias, groups=64)
    else:
        y = ops.batch_norm(x, None, None, None, bias, training=True)
    term = torch.rand(64) + 1
    y.backward(term[:, None, None].expand_as(y))
    assert_close(bias.grad, term.double() * 128 * 128)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_derivatives_at_kinks_and_far_out(target, name):
    args = ACTIVATIONS[name][0]
    points = [0, 6, -3, 3, 1e-20, -1e-20, 30, -30, 100, -100, 1e4, -1e4, 3.4, 3.6, *args]
    x = torch.tensor(points).repeat(32, 1).T.contiguous()
    call = {"input": x, "weight": torch.eye(32), "activation": name, "activation_args": args}
    if name == "prelu":
        call["slope"] = torch.randn(32)
    actual = gradients(ops.linear, leaves(call))["input"]
    assert_close(actual, gradients(reference.linear, leaves(call, torch.float64))["input"])


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("op", FUNCTIONS)
def test_a_gradient_that_is_not_finite_stays_so(op, value):
    call = small_call(op, "silu", "before")
    upstream = torch.randn(call["before"].shape)
    upstream[(1,) * upstream.dim()] = value
    actual, stock = (gradients(f, leaves(call), upstream) for f in FUNCTIONS[op])
    for name, expected in stock.items():
        assert not (actual[name].isfinite() & ~expected.isfinite()).any(), name


def small_call(op, activation, *extras):
    layout = "channels_last"
    shape = [6, 3] if op == "linear" else [2, 3, 4, 3]
    call = {"input": tensor(shape, layout), "activation": activation}
    call["activation_args"] = ACTIVATIONS[activation][0]
    if op == "batch_norm":
        call.update(training=True, norm_weight=tensor([3]), norm_bias=tensor([3]))
    else:
        call.update(weight=tensor([3, 3] + [3, 3] * (op != "linear"), scale=0.4), bias=tensor([3]))
    if op == "convolution":
        call["padding"] = [1]
    if activation == "prelu":
        call["slope"] = tensor([3])
    if "norm" in extras:
        call.update(norm_mean=tensor([3]), norm_var=torch.rand(3) + 0.5, norm_eps=1e-3)
        call.update(norm_weight=tensor([3]), norm_bias=tensor([3]))
    call.update({name: tensor(shape, layout) for name in ("before", "after") if name in extras})
    return call | {"after_op": "mul"} if "mul" in extras else call


TAILS = [(), ("before",), ("after",), ("norm", "before"), ("norm", "before", "after", "mul")]


@pytest.mark.parametrize("extras", TAILS)
@pytest.mark.parametrize("op", FUNCTIONS)
def test_second_derivatives(op, extras):
    def penalty_gradients(function, call):
        first = gradients(lambda **c: function(**c).square(), call, create_graph=True)
        penalty = sum(g.square().sum() for g in first.values())
        wanted = [v for v in call.values() if torch.is_tensor(v) and v.requires_grad]
        return torch.cat([g.flatten() for g in torch.autograd.grad(penalty, wanted)])

    # Stock has no second derivative for hardsigmoid.
    for name in [name for name in ACTIVATIONS if name != "hardsigmoid"]:
        call = small_call(op, name, *extras)
        assert_close(
            penalty_gradients(FUNCTIONS[op][0], leaves(call)),
            penalty_gradients(FUNCTIONS[op][1], leaves(call, torch.float64)),
        )


@pytest.mark.parametrize("op", FUNCTIONS)
def test_gradcheck_and_gradgradcheck(op):
    call = leaves(small_call(op, "silu", "norm", "before", "after", "mul"), torch.float64)
    names = [k for k, v in call.items() if torch.is_tensor(v) and v.requires_grad]

    def function(*values):
        return FUNCTIONS[op][0](**call | dict(zip(names, values, strict=True)))

    values = [call[name] for name in names]
    assert torch.autograd.gradcheck(function, values, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, values, fast_mode=True)


@pytest.mark.parametrize("extras", TAILS)
@pytest.mark.parametrize("op", FUNCTIONS)
def test_batched_gradients(op, extras):
    call = small_call(op, "gelu", *extras)
    upstream = torch.randn(3, *call["input"].shape)
    actual = gradients(FUNCTIONS[op][0], leaves(call), upstream, is_grads_batched=True)
    exact = gradients(
        FUNCTIONS[op][1], leaves(call, torch.float64), upstream, is_grads_batched=True
    )
    for name, value in exact.items():
        assert rms_error(actual[name], value) < 2e-5, name


class LeaveOut(torch.autograd.Function):
    """Hands back no gradient, as DDP does for a result that the loss did not use."""

    forward = staticmethod(lambda context, y: y.clone())
    backward = staticmethod(lambda context, gradient: None)


def assert_no_gradients(result, inputs):
    found = torch.autograd.grad(LeaveOut.apply(result).sum(), inputs, allow_unused=True)
    assert all(gradient is None for gradient in found)


@pytest.mark.parametrize("extras", TAILS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("op", FUNCTIONS)
def test_an_unused_result_gives_none_for_gradients(device, op, layout, extras):
    for activation in ("relu", "gelu"):
        call = small_call(op, activation, *extras)
        if op != "linear":
            call["input"] = call["input"].contiguous(memory_format=layout)
        call = leaves(call)
        wanted = [v for v in call.values() if torch.is_tensor(v) and v.requires_grad]
        assert_no_gradients(ops.match_layout(FUNCTIONS[op][0](**call)), wanted)


def test_the_other_ops_give_none_for_gradients_too():
    x, image = torch.randn(3, 4, requires_grad=True), torch.randn(1, 2, 5, 5, requires_grad=True)
    assert_no_gradients(ops.interaction([x, x]), x)
    assert_no_gradients(ops.roi_align(image, torch.tensor([[0.0, 1, 1, 3, 3]]), 1, 2, 2), image)
    bags = ops.merged_embedding_bag([x], [torch.tensor([0, 2])], [torch.tensor([0])], [0])
    assert_no_gradients(bags[0], x)


@settings(max_examples=60)
@given(data=st.data(), create_graph=st.booleans(), last=st.booleans())
def test_weights_gradients_have_stocks_strides(device, data, create_graph, last):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    axes, groups, kernel = pick(1, 2, 2, 3), pick(1, 2, 8), pick(1, 2, 3)
    window = pick(("Conv", {}), ("Conv", {"padding": "same"}), ("ConvTranspose", {"stride": 2}))
    layer = getattr(nn, f"{window[0]}{axes}d")(8, 8, kernel, groups=groups, **window[1])
    plain, dtype = getattr(nn, f"Conv{axes}d"), pick(torch.float32, torch.float32, torch.float64)
    stock = nn.Sequential(plain(8, 8, 1), nn.GELU(), layer, nn.ReLU(), plain(8, 4, 1)).to(dtype)
    if last and axes == 2:
        stock.to(memory_format=torch.channels_last)
    x = torch.randn(2, 8, *[4] * axes, dtype=dtype)
    ours, theirs = (
        torch.autograd.grad(m(x).square().sum(), list(m.parameters()), create_graph=create_graph)
        for m in (intel_ext.optimize(stock), stock)
    )
    for actual, expected, weight in zip(ours, theirs, stock.parameters(), strict=True):
        assert_same(actual, expected)
        assert last or actual.stride() == weight.stride()


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("shape", [(5, 7), (520, 530)])
def test_a_transposed_weight_gets_a_transposed_gradient(shape, create_graph):
    call = leaves({"input": tensor([6, shape[0]]), "weight": tensor(shape).t()})
    ours, stock = (
        gradients(f, call, create_graph=create_graph)
        for f in (ops.linear, lambda input, weight: F.linear(input, weight))
    )
    assert_same(ours, stock)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("op", ["convolution", "batch_norm"])
def test_a_residuals_gradient_has_its_layout(op, create_graph):
    call = small_call(op, "gelu", "norm", "before", "after", "mul")
    call |= {name: call[name].contiguous() for name in ("before", "after")}
    found = gradients(FUNCTIONS[op][0], leaves(call), create_graph=create_graph)
    assert found["before"].is_contiguous()
    assert found["after"].is_contiguous()


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_passes_opcheck(training, gradient):
    x, before = (tensor([3, 4, 5, 2], "channels_last").requires_grad_(gradient) for _ in range(2))
    statistics = torch.zeros(4), torch.ones(4), torch.randn(4, requires_grad=gradient)
    keywords = {"training": training, "before": before, "activation": "relu"}
    torch.library.opcheck(ops.batch_norm.default, (x, *statistics), keywords)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": torch.randn(4)}, "expected a dense input"),
        ({"activation": "swish"}, "expected an activation among"),
        ({"before": torch.randn(7)}, "to broadcast"),
        ({"weight": torch.randn(5)}, "weight should contain 4 elements"),
        ({"training": False}, "running_mean must be defined"),
    ],
)
def test_batch_norm_names_a_bad_argument(changes, message):
    call = {"input": torch.randn(3, 4), "running_mean": None, "running_var": None, "training": True}
    with pytest.raises((RuntimeError, ValueError), match=message):
        ops.batch_norm(**call | changes)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("batch", [(), (1,), (1, 1), (3,)])
def test_a_transposed_inputs_gradient_has_stocks_strides(batch, bias):
    """Stock's batch norm misreads a row-major one that is viewed as a single image."""
    torch.manual_seed(0)
    stock = nn.Sequential(nn.Linear(4, 5, bias=bias), nn.ReLU())
    optimized = intel_ext.optimize(stock)
    image = torch.randn(*batch, 4, 28, requires_grad=True)
    x = image.transpose(-1, -2)
    assert any("linear" in op and "intel_ext" in op for op in ops_run(lambda: optimized(x)))
    ours, theirs = (torch.autograd.grad(m(x).square().sum(), image)[0] for m in (optimized, stock))
    assert_same(ours, theirs)
    assert ours.is_contiguous() == theirs.is_contiguous()


@settings(max_examples=40)
@given(
    channels=st.one_of(
        st.tuples(size((2, 40), (41, 600)), st.just(1), st.just(1)),
        st.tuples(size((2, 9)), size((1, 2)), st.just(2)),
        st.tuples(size((2, 5)), size((1, 5)), st.sampled_from([16, 32])),
    ),
    image=st.tuples(size((1, 3)), size((5, 50)), size((5, 50))),
    kernel=st.sampled_from([3, 5, 7]),
    stride=st.integers(1, 3),
    dtype=st.sampled_from(DTYPES),
    count=counts,
)
def test_grouped_layers_have_our_own_gradients(
    target, threads, channels, image, kernel, stride, dtype, count
):
    threads(count)
    groups, inputs, outputs = channels
    call = {
        "input": tensor([image[0], groups * inputs, *image[1:]], "channels_last", dtype),
        "weight": tensor([groups * outputs, inputs, kernel, kernel], dtype=dtype, scale=1 / kernel),
        **{"stride": [stride], "padding": [kernel // 2], "groups": groups},
    }
    check("convolution", call)
    names = ops_run(gradients, ops.convolution, leaves(call))
    assert "intel_ext::grouped_weight_gradient" in names
    assert ("intel_ext::depthwise_input_gradient" in names) == (outputs == 1 and stride > 1)


@pytest.mark.parametrize("poison", [None, "input", "weight"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_that_the_loss_does_not_read_are_left_out(target, poison, dtype):
    call = {"input": tensor([3, 20, 130], dtype=dtype), "weight": tensor([140, 130], dtype=dtype)}
    upstream = torch.randn(3, 20, 140).bfloat16() * (torch.arange(20) < 9)[:, None]
    upstream[0, 15, -1] = 1
    if poison:
        call[poison].view(-1)[-1] = torch.inf
    found = gradients(ops.linear, leaves(call), upstream)
    exact = gradients(reference.linear, leaves(call, torch.float64), upstream)
    for name in ("input", "weight"):
        assert torch.equal(found[name].isfinite(), exact[name].isfinite())
        assert_close(found[name].nan_to_num(0, 0, 0), exact[name].nan_to_num(0, 0, 0))
    names = ops_run(gradients, ops.linear, leaves(call), upstream)
    assert ("intel_ext::without_idle_rows" in names) == (poison != "input")
