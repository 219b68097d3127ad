"""Volumes, transposed and dilated layers, long filters, and the norms and pools between them."""

import copy

import pytest
import reference
import torch
import torch.nn.functional as F
from counts import counted
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import DTYPES, assert_close
from strategies import tails, tensor
from torch import nn

import intel_ext
from intel_ext import _C
from intel_ext.quantization import Static

ops = torch.ops.intel_ext

# The input's sides, the kernel, and the dilation.
WINOGRAD = [
    ([5, 12, 16], [3, 3, 3], [1]),
    ([6, 11, 12], [2, 3, 3], [2, 1, 1]),
    ([24, 23], [3, 3], [2, 3]),
    ([700], [7], [1]),
    ([650], [11], [5]),
    ([2, 300], [1, 18], [1, 2]),
]


def names_of(run):
    with torch.profiler.profile() as profile:
        result = run()
    return result, {event.name.removeprefix("intel_ext::") for event in profile.events()}


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def window(data, sides, kernel, dilation, inputs, outputs):
    dilation = dilation * (len(sides) // len(dilation))
    reach = [(k - 1) * d for k, d in zip(kernel, dilation, strict=True)]
    padding = [r // 2 + data.draw(st.sampled_from([0, 0, 1])) for r in reach]
    batch, length = data.draw(st.integers(1, 2)), inputs * torch.Size(kernel).numel()
    result = [s + 2 * p - r for s, p, r in zip(sides, padding, reach, strict=True)]
    return {
        "input": tensor(
            [batch, inputs, *sides], data.draw(st.sampled_from(["contiguous", "channels_last"]))
        ),
        "weight": tensor([outputs, inputs, *kernel], scale=length**-0.5),
        "padding": padding,
        "dilation": dilation,
        **data.draw(tails([batch, outputs, *result], 1)),
    }


@pytest.mark.parametrize("form", WINOGRAD, ids=str)
@settings(max_examples=4)
@given(data=st.data(), count=st.sampled_from([1, 2, 5]))
def test_winograd_takes_layers_of_taps(target, threads, form, data, count):
    threads(count)
    call = window(data, *form, *(data.draw(st.integers(90, 110)) for _ in range(2)))
    result = ops.convolution(**call)
    assert_close(result, reference.convolution(**call))
    bare = {name: call[name] for name in ("input", "weight", "padding", "dilation")}
    assert not torch.equal(ops.convolution(**bare), ops.convolution(**bare, winograd=False))


@pytest.mark.parametrize("form", WINOGRAD, ids=str)
@pytest.mark.parametrize("spot", [1e6, torch.nan])
def test_a_large_or_bad_value_stays_in_its_windows(target, form, spot):
    sides, kernel, dilation = form
    x, weight = torch.randn(1, 96, *sides), torch.randn(96, 96, *kernel)
    x[(0, 3, *(side // 2 for side in sides))] = spot
    call = {"input": x, "weight": weight, "dilation": dilation}
    actual, exact = ops.convolution(**call), reference.convolution(**call)
    terms = reference.convolution(**call | {"input": x.abs(), "weight": torch.ones_like(weight)})
    assert torch.equal(actual.isnan(), exact.isnan())
    assert not ((actual - exact).abs() > 1e-4 * terms).any()


@pytest.mark.parametrize(
    "form",
    [
        ([13, 15], [3, 3], [12]),
        ([9, 9], [3, 3], [11]),
        ([2, 3, 3], [3, 3, 3], [1]),
        ([40], [3], [30]),
    ],
    ids=str,
)
@settings(max_examples=5)
@given(data=st.data(), dtype=st.sampled_from(DTYPES))
def test_taps_on_padding_are_left_out(target, form, data, dtype):
    call = window(data, *form, data.draw(st.sampled_from([64, 75, 900])), 30) | {"dtype": dtype}
    assert_close(ops.convolution(**call), reference.convolution(**call))
    # A corner's first tap is padding, which an infinite weight then never meets.
    call["weight"].view(30, -1)[:, 0] = torch.inf
    bare = {name: call[name] for name in ("input", "weight", "padding", "dilation")}
    assert ops.convolution(**bare, winograd=False)[0].flatten(1)[:, 0].isfinite().all()


@pytest.mark.parametrize(
    ("layer", "sides"),
    [
        (nn.Conv3d(32, 40, 3, 1, 1), [4, 16, 12]),
        (nn.Conv3d(3, 20, (3, 5, 5), (1, 2, 2), (1, 2, 2)), [4, 9, 9]),
        (nn.Conv2d(48, 48, 3, 1, 2, 2), [24, 24]),
        (nn.ConvTranspose3d(20, 9, 3, 2, 1, 1), [3, 4, 5]),
        (nn.ConvTranspose2d(20, 30, 2, 2), [7, 9]),
        (nn.ConvTranspose2d(20, 30, 1, 3, output_padding=2), [4, 5]),
        (nn.ConvTranspose1d(20, 30, 16, 8, 4), [21]),
    ],
    ids=str,
)
def test_neither_pass_needs_a_stock_convolution(target, layer, sides):
    x, ours = torch.randn(2, layer.in_channels, *sides), intel_ext.optimize(layer)

    def passes(model, x):
        y = model(x.requires_grad_())
        return y, *torch.autograd.grad(y.sin().sum(), (x, model.weight, model.bias))

    found, names = names_of(lambda: passes(ours, x))
    assert not {"aten::convolution", "aten::convolution_backward"} & names
    for actual, exact in zip(found, passes(copy.deepcopy(layer).double(), x.double()), strict=True):
        assert_close(actual, exact)
    with torch.no_grad():
        for _ in range(3):
            ours(x)
        assert_close(ours(x), found[0])
    assert _C.kept_bytes(ours.weight) > 0


ACTIVATIONS = {"none": lambda y, _: y, "silu": lambda y, _: F.silu(y), "prelu": F.prelu}


@settings(max_examples=40)
@given(data=st.data(), activation=st.sampled_from(list(ACTIVATIONS)))
def test_sample_norm_matches_stock_in_both_passes(target, data, activation):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    groups, size, is_instance = pick(2, 5, 16), pick(1, 3, 8), pick(False, True)
    channels, shape = groups * size, pick([2100], [50, 43], [11, 15, 13])
    x = channels_last(torch.randn(pick(1, 3), channels, *shape) * 2 + pick(0, 9))
    affine = [torch.randn(channels), torch.randn(channels)] if pick(False, True) else [None, None]
    slope = torch.rand(pick(1, channels)) if activation == "prelu" else None
    upstream = torch.randn(x.shape)

    def passes(norm, dtype):
        tensors = [
            t if t is None else t.to(dtype, copy=True).requires_grad_() for t in (x, *affine, slope)
        ]
        y = norm(*tensors)
        return y, *torch.autograd.grad(y, [t for t in tensors if t is not None], upstream.to(dtype))

    def stock(x, weight, bias, slope):
        y = (
            F.instance_norm(x, None, None, weight, bias)
            if is_instance
            else F.group_norm(x, groups, weight, bias)
        )
        return ACTIVATIONS[activation](y, slope)

    def ours(x, weight, bias, slope):
        return ops.sample_norm(
            x, 0 if is_instance else groups, weight, bias, 1e-5, activation, [], slope
        )

    found, names = names_of(lambda: passes(ours, torch.float32))
    assert {"normalize_samples", "sample_norm_gradient"} <= names
    exact = passes(stock, torch.float64)
    assert_close(found[0], exact[0])
    for actual, expected in zip(found[1:], exact[1:], strict=True):
        # An input within rounding of PReLU's corner may take the other slope.
        assert torch.dist(actual.double(), expected) < (5e-3 if slope is not None else 1e-4) * max(
            expected.norm(), upstream.norm()
        )


def test_sample_norm_has_second_gradients_and_takes_a_weight_of_zero():
    x, weight = channels_last(torch.randn(1, 8, 5, 6)), torch.tensor([0.0, 1] * 4)
    found = []
    for norm in (ops.sample_norm, F.group_norm):
        point = x.clone().requires_grad_()
        loss = norm(point, 2, weight).sin().sum()
        (plain,) = torch.autograd.grad(loss, point, retain_graph=True)
        (first,) = torch.autograd.grad(loss, point, create_graph=True)
        found.append((plain, *torch.autograd.grad(first.square().sum(), point)))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


class Level(nn.Module):
    """One of a U-Net, with a split as in YOLO."""

    def __init__(self, axes, norm):
        super().__init__()
        layer, up = getattr(nn, f"Conv{axes}d"), getattr(nn, f"ConvTranspose{axes}d")
        self.first = nn.Sequential(layer(3, 32, 3, padding=1), norm, nn.LeakyReLU(0.1, True))
        self.pool, self.half_ = getattr(nn, f"MaxPool{axes}d")(2), layer(16, 16, 3, padding=1)
        self.up, self.last = up(32, 16, 2, 2), layer(80, 4, 1)

    def forward(self, x):
        skip = self.first(x)
        a, b = self.pool(skip).chunk(2, 1)
        low = torch.cat([a, b + self.half_(b)], 1)
        wide = F.interpolate(low, scale_factor=(2.0,) * (x.dim() - 2))
        return self.last(torch.cat([skip, self.up(low), wide], 1))


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("axes", [2, 3])
@pytest.mark.parametrize("is_instance", [False, True])
def test_a_level_of_a_u_net_changes_its_layout_only_at_the_ends(axes, is_instance, layout, no_grad):
    norm = (
        getattr(nn, f"InstanceNorm{axes}d")(32, affine=True) if is_instance else nn.GroupNorm(4, 32)
    )
    model, x = (
        Level(axes, norm).eval(),
        layout(torch.randn(2, 3, *[20 if axes == 3 else 48] * axes)),
    )
    ours = intel_ext.optimize(model)
    ours(x)
    with torch.profiler.profile() as profile, counted() as counts:
        result = ours(x)
    names = [event.name.removeprefix("intel_ext::") for event in profile.events()]
    assert counts.calls == 1 and names.count("match_layout") == 1
    assert {"normalize_samples", "pool", "copy_runs"} <= set(names)
    assert_close(result, model(x))
    assert result.stride() == model(x).stride()
    assert_close(torch.jit.freeze(torch.jit.trace(ours, x))(x), result)


@given(data=st.data())
def test_max_pool3d_matches_stock(target, data):
    def per_axis(*values):
        return tuple(data.draw(st.sampled_from(values)) for _ in range(3))

    settings = per_axis(2, 3), per_axis(1, 2, 3), per_axis(0, 1), per_axis(1, 2)
    pool = nn.MaxPool3d(*settings, ceil_mode=data.draw(st.booleans()))
    model = nn.Sequential(nn.Conv3d(2, data.draw(st.integers(2, 40)), 1), pool).eval()
    x = torch.randn(2, 2, *per_axis(5, 6, 9))
    with torch.no_grad():
        result, names = names_of(lambda: intel_ext.optimize(model)(x))
        assert "pool" in names and result.stride() == model(x).stride()
        assert_close(result, model(x))


def test_a_static_layer_takes_winograd_where_bytes_are_slow(no_grad, target):
    model = nn.Sequential(nn.Conv2d(64, 64, 3, 1, 1), nn.ReLU(), nn.Conv2d(64, 64, 3, 1, 1)).eval()
    x = torch.randn(1, 64, 32, 32)
    small = intel_ext.quantize(model, Static(), [x])
    expected = small(x)
    _C.select_target("portable")
    assert "winograd_sums" in names_of(lambda: small(x))[1]
    for _ in range(4):
        result = small(x)
        assert torch.dist(result, expected) < 2e-3 * expected.norm()
    assert torch.dist(result, model(x)) < 0.04 * expected.norm()


def test_a_block_that_fills_a_cache_once_is_traced_on_its_second_call(no_grad):
    class Cached(nn.Module):
        offset = None

        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            if self.offset is None:
                self.offset = torch.arange(8.0)
            return self.second(self.first(x) + self.offset)

    model, x = intel_ext.optimize(Cached()), torch.randn(2, 8)
    expected = model(x)
    with counted() as counts:
        assert_close(model(x), expected)
    assert counts.calls == 1


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ((nn.Conv2d(4, 16, 1), nn.MaxPool3d((2, 1, 1))), (2, 4, 8, 8)),
        ((nn.Conv3d(4, 8, 1), nn.PixelShuffle(2)), (1, 4, 4, 6, 6)),
    ],
)
def test_an_op_of_another_rank_gets_stocks_layout(layers, shape):
    model, x = nn.Sequential(*layers), torch.randn(shape)
    reference.assert_same(intel_ext.optimize(model)(x), model(x))


class Normed(nn.Module):
    def __init__(self, adds):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(16, 16, 1), nn.InstanceNorm2d(16, affine=True)
        self.activation, self.adds = nn.PReLU(), adds

    def forward(self, x):
        y = self.conv(x)
        return y.add_(self.norm(y)) if self.adds else self.activation(self.norm(x)) + y


@pytest.mark.parametrize("adds", [False, True])
def test_instance_norm_allows_the_writes_that_stock_does(adds):
    def gradient(model):
        y = model(x)
        with torch.no_grad():
            model.norm.weight.add_(1)
        return torch.autograd.grad(y.square().sum(), x)[0]

    model, x = Normed(adds), channels_last(torch.randn(1, 16, 9, 9)).requires_grad_()
    assert_close(gradient(intel_ext.optimize(model)), gradient(model))


def test_prelu_after_a_norm_has_autocasts_dtype(no_grad):
    model, x = Normed(False), channels_last(torch.randn(1, 16, 9, 9))
    fast = intel_ext.optimize(model)
    assert fast(x).dtype == torch.float32
    with torch.autocast("cpu"):
        assert fast(x).dtype == model(x).dtype == torch.bfloat16


def test_an_infinite_input_reaches_the_weights_that_it_does_in_stock():
    model, x = nn.ConvTranspose2d(8, 8, 4, 2, 1), torch.ones(1, 8, 6, 6)
    x[0, 0, 0, 0] = torch.inf
    ours, stock = (
        torch.autograd.grad(m(x).sum(), m.weight)[0] for m in (intel_ext.optimize(model), model)
    )
    assert torch.equal(ours.isfinite(), stock.isfinite())


def test_a_tied_autoencoder_packs_its_weight_once(no_grad):
    model = nn.Sequential(nn.Conv2d(32, 32, 4, 2, 1), nn.ConvTranspose2d(32, 32, 4, 2, 1))
    model[1].weight = model[0].weight
    fast, x = intel_ext.optimize(model), torch.randn(1, 32, 8, 8)
    assert "aten::flip" in names_of(lambda: fast(x))[1]
    y, names = names_of(lambda: fast(x))
    assert "aten::flip" not in names
    assert_close(y, model(x))
