"""Our kernels in place of stock ops: right, and only where they were asked for."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from blocks import block, image, ops_run
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import DTYPES, assert_close, assert_same, assert_same_strides
from strategies import fenced, size, tensor
from torch import nn

import intel_ext
from intel_ext.capture.context import overrides

aten, ops = torch.ops.aten, torch.ops.intel_ext
dtypes = st.sampled_from(DTYPES)


def live(function, *args, **kwargs):
    with overrides(True):
        return function(*args, **kwargs)


def check(function, *args, **kwargs):
    """Stock's dtype and layout, and the values of float64."""
    ours, stock = live(function, *args, **kwargs), function(*args, **kwargs)
    exact = function(*(a.double() if torch.is_tensor(a) else a for a in args), **kwargs)
    assert ours.dtype == stock.dtype
    assert_same_strides(ours, stock)
    # What we decline is stock's, which rounds more often than we do.
    if not torch.equal(ours, stock):
        assert_close(ours, exact)


@st.composite
def matrices(draw, shape, dtype):
    layout = draw(st.sampled_from(["contiguous", "sliced", "expanded", "reversed", "fenced"]))
    turned = draw(st.booleans())
    shape = [*shape[:-2], shape[-1], shape[-2]] if turned else shape
    values = tensor(shape, layout, dtype)
    values = fenced(values, draw(st.booleans())) if layout == "fenced" else values
    return values.mT if turned else values


@settings(max_examples=100)
@given(data=st.data(), dtype=dtypes, count=st.sampled_from([1, 2, 5]))
def test_matrix_products(target, threads, data, dtype, count):
    threads(count)
    torch.manual_seed(0)
    rows, inner, columns = (data.draw(size((1, 12), (13, 70), (71, 560))) for _ in range(3))
    batch = data.draw(st.sampled_from([[], [], [1], [3]]))
    left = data.draw(matrices([*batch, rows, inner], dtype))
    right = data.draw(matrices([*batch, inner, columns], dtype))
    shape = data.draw(st.sampled_from([None, [columns], [rows, 1], [rows, columns], []]))
    if batch or shape is None:
        check(torch.bmm if batch else torch.mm, left, right)
    else:
        check(torch.addmm, torch.randn(shape).to(dtype), left, right)


@pytest.mark.parametrize("settings", [{"beta": 0}, {"alpha": 2}, {"use_gelu": True}, {}])
def test_products_honour_their_other_arguments(settings):
    check(
        aten._addmm_activation,
        torch.randn(50),
        torch.randn(40, 60),
        torch.randn(60, 50),
        **settings,
    )


@settings(max_examples=100)
@given(data=st.data(), dtype=dtypes)
def test_layer_norm(target, data, dtype):
    torch.manual_seed(0)
    shape = data.draw(st.one_of(st.tuples(size((2, 40), (41, 3000))), st.just((5, 7))))
    x = tensor(
        [data.draw(size((1, 40))), *shape],
        data.draw(st.sampled_from(["contiguous", "reversed"])),
        dtype,
    )
    kind = data.draw(st.sampled_from([dtype, torch.float32]))
    weight, bias = (
        tensor(shape, dtype=kind) if data.draw(st.booleans()) else None for _ in range(2)
    )
    arguments = fenced(x + 3, True), shape, weight, bias, 1e-5
    ours, stock = live(aten.native_layer_norm, *arguments), aten.native_layer_norm(*arguments)
    exact = aten.native_layer_norm(*(a.double() if torch.is_tensor(a) else a for a in arguments))
    for mine, theirs, truth in zip(ours, stock, exact, strict=True):
        assert (mine.dtype, mine.stride()) == (theirs.dtype, theirs.stride())
        assert_close(mine, truth)


@st.composite
def images(draw):
    torch.manual_seed(0)
    shape = [
        draw(size((1, 3))),
        draw(size((1, 40), (41, 600))),
        draw(size((1, 12))),
        draw(size((1, 12))),
    ]
    return fenced(tensor(shape, "channels_last", draw(dtypes)), draw(st.booleans()))


@settings(max_examples=100)
@given(x=images(), data=st.data())
def test_max_pooling(target, x, data):
    pairs = [
        data.draw(st.lists(size(span), min_size=1, max_size=2))
        for span in ((1, 4), (1, 3), (0, 1), (1, 2))
    ]
    x[torch.rand(x.shape) < 0.1] = data.draw(st.sampled_from([0, torch.nan, -torch.inf]))
    arguments = x, *pairs, data.draw(st.booleans())
    try:
        stock = torch.max_pool2d(*arguments)
    except RuntimeError:
        with pytest.raises(RuntimeError):
            ops.max_pool2d(*arguments)
    else:
        torch.testing.assert_close(
            ops.max_pool2d(*arguments), stock, rtol=0, atol=0, equal_nan=True, check_stride=True
        )


@settings(max_examples=60)
@given(x=images(), axes=st.sampled_from([(2, 3), (-1, -2), (1, 2)]), keep=st.booleans())
def test_global_pooling_and_gating(target, x, axes, keep):
    check(torch.mean, x, axes, keep)
    check(F.adaptive_avg_pool2d, x, 1)
    gate = torch.rand(*x.shape[:2], 1, 1).to(x.dtype)
    check(torch.mul, x, gate)
    check(torch.mul, gate, x)


def test_the_mean_of_a_large_image_is_accurate(target):
    check(torch.mean, tensor([1, 8, 1000, 1000], "channels_last") + 100, (2, 3))


def test_the_mean_of_a_large_even_image_is_accurate(target):
    x = (torch.rand(1, 8, 1, 1) + 1).expand(1, 8, 768, 768)
    check(torch.mean, x.contiguous(memory_format=torch.channels_last), (2, 3))


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_override_takes_ordinary_operands(target, dtype):
    """`check` alone would pass if they all declined."""
    x, gate = tensor([2, 16, 9, 9], "channels_last", dtype), torch.rand(2, 16, 1, 1).to(dtype)
    left, right, bias = (torch.randn(shape).to(dtype) for shape in ((40, 50), (50, 60), (60,)))
    for kernel, function, *arguments in [
        ("product", torch.mm, left, right),
        ("product", torch.bmm, left[None], right[None]),
        ("product", torch.addmm, bias, left, right),
        ("product", aten._addmm_activation, bias, left, right),
        ("row_norm", F.layer_norm, left, [50]),
        ("row_softmax", torch.softmax, left, -1),
        ("group_norm", F.group_norm, x.contiguous(), 4),
        ("pool", torch.mean, x, (2, 3)),
        ("pool", F.adaptive_avg_pool2d, x, 1),
        ("gate", torch.mul, x, gate),
        ("gate", torch.mul, gate, x),
    ]:
        assert f"intel_ext::{kernel}" in ops_run(live, function, *arguments), function
    assert "intel_ext::bernoulli" in ops_run(live, left.clone().bernoulli_, 0.5)


def cases():
    x, heads = tensor([2, 16, 9, 9], "channels_last"), torch.randn(1, 2, 40, 8)
    left, right = torch.randn(40, 50), torch.randn(50, 60)
    return {
        "mm": ("product", left, right),
        "matmul": ("product", left[None], right),
        "bmm": ("product", left[None], right[None]),
        "addmm": ("product", torch.randn(60), left, right),
        "layer_norm": ("row_norm", left, [50]),
        "mean": ("pool", x, [2, 3]),
        "adaptive_avg_pool2d": ("pool", x, [1, 1]),
        "max_pool2d": ("pool", x, [2, 2]),
        "scaled_dot_product_attention": ("attention", heads, heads * 2, heads + 1),
    }


@pytest.mark.parametrize("name", cases())
def test_namesakes_are_their_stock_ops_on_our_kernels(route, name):
    route("intel_ext")
    kernel, *arguments = cases()[name]
    ours, stock = getattr(ops, name), getattr(aten, name)
    assert f"intel_ext::{kernel}" in ops_run(ours, *arguments)
    assert f"intel_ext::{kernel}" not in ops_run(stock, *arguments)
    assert_same(ours(*arguments), stock(*arguments))
    first = arguments[0].requires_grad_()
    upstream = torch.randn_like(stock(*arguments))
    assert_same(*(torch.autograd.grad(op(*arguments), first, upstream) for op in (ours, stock)))
    torch.library.opcheck(getattr(ours, ours.overloads()[0]), tuple(arguments))


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.mm(torch.ones(50, 60), torch.ones(50, 60)),
        lambda: torch.mm(torch.ones(50, 60), torch.ones(60, 60).half()),
        lambda: torch.bmm(torch.ones(2, 50, 60), torch.ones(3, 60, 60)),
        lambda: torch.addmm(torch.ones(7), torch.ones(50, 60), torch.ones(60, 60)),
        lambda: F.layer_norm(torch.ones(5, 6), [5]),
        lambda: F.layer_norm(torch.ones(5, 6), [6], torch.ones(7)),
        lambda: tensor([2, 4, 3, 3], "channels_last").mean((3, -1)),
    ],
)
def test_bad_arguments_get_stock_errors(call):
    with pytest.raises(RuntimeError) as stock:
        call()
    with pytest.raises(RuntimeError) as ours:
        live(call)
    assert str(ours.value) == str(stock.value)


def multiplies(self, x):
    with torch.no_grad():
        if self.elsewhere:
            return self.elsewhere(x)
        return F.layer_norm(x @ self.matrix, [90])


def test_they_are_live_only_inside_an_optimized_call(route):
    route("intel_ext")
    model, x = block(multiplies, matrix=torch.randn(300, 90), elsewhere=None), image(70, 300)
    stock, optimized = model(x), intel_ext.optimize(model)
    assert "intel_ext::product" in ops_run(optimized, x)
    assert not torch.equal(optimized(x), stock)
    assert torch.equal(intel_ext.optimize(model, aten_overrides=False)(x), stock)
    with pytest.raises(RuntimeError):
        optimized(x.T)
    assert torch.equal(model(x), stock)
    with ThreadPoolExecutor(1) as pool:
        optimized.elsewhere = lambda x: pool.submit(model, x).result()
        assert torch.equal(optimized(x), stock)


@pytest.mark.parametrize("way", ["trace", "pass", "compile"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_captured_graphs_keep_them(no_grad, route, way):
    route("intel_ext")

    def forward(self, x):
        y = self.norm(F.max_pool2d(self.a(x), 2))
        return F.scaled_dot_product_attention(y, y, y) + 1

    model, x = block(forward, norm=nn.LayerNorm(20)), image(1, 8, 40, 40)
    captured = {
        "trace": lambda: torch.jit.freeze(torch.jit.trace(intel_ext.optimize(model), x)),
        "pass": lambda: intel_ext.optimize(torch.jit.trace(model, x)),
        "compile": lambda: torch.compile(model, backend="intel_ext"),
    }[way]()
    for _ in range(3):
        assert_same(captured(x), model(x))
    assert {f"intel_ext::{name}" for name in ("pool", "row_norm", "attention")} <= set(
        ops_run(captured, x)
    )


def writes_through_a_view(self, x):
    y = F.layer_norm(self.a(x), x.shape[-1:])
    y[:, :2].relu_()
    return y


@pytest.mark.parametrize(
    "forward",
    [
        writes_through_a_view,
        lambda self, x: F.max_pool2d(self.a(x), x.size()[2:]),
        lambda self, x: F.max_pool2d(self.a(x), x.size(3)),
        lambda self, x: F.adaptive_avg_pool2d(self.a(x), (x.size(2) // 2, 1)),
        lambda self, x: self.a(x).mean(1, dtype=torch.double),
        lambda self, x: torch.addmm(x[0, 0, 0], self.a(x)[0, 0], x[0, 0].T @ x[0, 1], beta=0.5),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_trace_with_namesakes_keeps_sizes_and_writes(no_grad, forward):
    model, x = block(forward), image(2, 8, 9, 9)
    traced = torch.jit.trace(intel_ext.optimize(model), image(), check_trace=False)
    assert_same(traced(x), torch.jit.trace(model, image(), check_trace=False)(x))


@settings(max_examples=40)
@given(count=size((256, 700), (2000, 9000)), earlier=size((0, 3), (620, 630)), dtype=dtypes)
def test_dropout_draws_what_stock_draws(target, count, earlier, dtype):
    def run():
        torch.manual_seed(count)
        torch.rand(earlier)
        x = torch.ones(count, 2, dtype=dtype).T
        masks = [x.clone().bernoulli_(p) for p in (0, 1e-3, 0.5, 1)]
        return F.dropout(x, 0.1), *masks, torch.get_rng_state(), torch.rand(5)

    assert all(map(torch.equal, live(run), run()))


@settings(max_examples=60)
@given(data=st.data(), dtype=dtypes)
def test_softmax_and_group_norm(target, data, dtype):
    torch.manual_seed(0)
    groups, each = data.draw(size((1, 4))), data.draw(size((1, 5)))
    x = tensor([2, groups * each, data.draw(size((1, 9))), data.draw(size((1, 90)))], dtype=dtype)
    check(torch.softmax, x * 4, -1)
    parameters = torch.randn(2, groups * each).to(dtype)[: data.draw(size((0, 2)))]
    check(F.group_norm, x + 3, groups, *parameters)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("peaks", [1, 3])
def test_softmax_reaches_zero_where_stocks_does(target, dtype, peaks):
    x = torch.cat([torch.zeros(peaks), -torch.linspace(12, 120, 1001)]).to(dtype)
    ours, stock = live(torch.softmax, x, 0), x.softmax(0)
    assert torch.equal(ours == 0, stock == 0)
    info = torch.finfo(dtype)
    torch.testing.assert_close(ours, stock, rtol=max(2e-5, info.eps), atol=info.tiny * info.eps)


@settings(max_examples=40)
@given(
    value=st.sampled_from([0.7, -1000.1, 1e-20, 3.3e8, 1e30, 3e38]),
    columns=size((16, 70), (700, 5000)),
    eps=st.sampled_from([1e-5, 1e-12]),
)
def test_norms_of_a_constant_give_their_bias(target, value, columns, eps):
    x, weight, bias = torch.full((2, 3, columns), value), torch.randn(columns), torch.randn(columns)
    assert torch.equal(live(F.layer_norm, x, [columns], weight, bias, eps), bias.expand_as(x))
    grouped = live(F.group_norm, x, 1, weight[:3], bias[:3], eps)
    assert torch.equal(grouped, bias[:3, None].expand_as(x))


@pytest.mark.parametrize("offset", [3, 100, 1e4])
def test_a_norms_mean_is_rounded_only_once_beside_a_small_spread(target, offset):
    x = torch.randn(50, 3000) / 8 + offset
    mean = live(torch.native_layer_norm, x, [3000], None, None, 1e-5)[1]
    assert (mean - x.double().mean(1, True)).abs().max() <= offset * 2**-23


def test_the_gradients_of_layer_norm_of_a_constant(target):
    x, weight = (
        torch.full((2, 768), 1000.1, requires_grad=True),
        torch.ones(768, requires_grad=True),
    )
    upstream = torch.randn(2, 768)
    results = live(F.layer_norm, x, [768], weight), F.layer_norm(x, [768], weight)
    ours, stock = (torch.autograd.grad(y, [x, weight], upstream) for y in results)
    assert_same(ours[0], stock[0])
    assert not ours[1].any()  # stock's is rounding error


def test_softmax_of_what_is_not_finite(target):
    x = torch.randn(4, 37)
    x[0, 36], x[1, 3], x[2], x[3, :20] = torch.nan, torch.inf, -torch.inf, -torch.inf
    torch.testing.assert_close(live(torch.softmax, x, 1), x.softmax(1), equal_nan=True)


@settings(max_examples=80)
@given(data=st.data(), dtype=dtypes, flags=st.lists(st.booleans(), min_size=2, max_size=2))
def test_average_pooling_and_sums(target, data, dtype, flags):
    torch.manual_seed(0)
    shape = [2, data.draw(size((2, 70))), *(data.draw(size((4, 12))) for _ in range(2))]
    x = tensor(shape, data.draw(st.sampled_from(["contiguous", "channels_last"])), dtype)
    kernel, stride = ([data.draw(size((1, 4))) for _ in range(2)] for _ in range(2))
    padding = [data.draw(size((0, k // 2))) for k in kernel]
    check(F.avg_pool2d, x, kernel, stride, padding, *flags, data.draw(st.sampled_from([None, 3])))
    ours, stock = (
        pool(x, kernel, stride, padding, 1, flags[0]) for pool in (ops.max_pool2d, torch.max_pool2d)
    )
    assert ours.dtype == stock.dtype and torch.equal(ours, stock)
    assert_same_strides(ours, stock)
    check(torch.sum, x, (2, 3), flags[1])


def test_they_are_live_in_a_block_or_a_process_on_request():
    def is_live():
        return "intel_ext::product" in ops_run(torch.mm, x, x)

    x = torch.randn(700, 700)
    stock = x @ x
    with ThreadPoolExecutor(1) as other:
        with intel_ext.overrides():
            assert is_live() and not other.submit(is_live).result()
        assert not is_live()
        intel_ext.enable_overrides(True)
        try:
            assert is_live() and other.submit(is_live).result()
        finally:
            intel_ext.enable_overrides(False)
        assert not is_live()
        assert torch.equal(x @ x, stock)
