"""Layers that a program joins with their neighbours give stock's answers, on every target."""

import pytest
import torch
import torch.nn.functional as F
from blocks import block, ops_run
from counts import HOSTS, counted
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_same
from torch import nn

from intel_ext import quantize
from intel_ext.quantization import WeightOnly

pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]


def nodes_run(host, model, *shapes):
    """Compares calls that plan, bind and repeat, and then calls of the other shapes."""
    fast = host(model, torch.randn(shapes[0]))
    inputs = [torch.randn(shape) for shape in (*[shapes[0]] * 4, *shapes[1:], shapes[0])]
    with counted() as counts:
        held = [fast(x) for x in inputs]
    assert_same(held, [model(x) for x in inputs])
    assert counts.calls == len(inputs)
    return ops_run(fast, inputs[0])


def three_layers(s, x):
    return s.q(x), s.k(x).relu(), s.v(x)


def gated_mlp(s, x):
    return F.silu(s.q(x)) * s.k(x)


def written_between(s, x):
    x = x * 2
    q = s.q(x)
    x.add_(1)
    return q, s.k(x)


@pytest.mark.parametrize("host", HOSTS)
@settings(max_examples=8)
@given(
    forward=st.sampled_from([three_layers, gated_mlp]),
    widths=st.lists(st.integers(256, 330), min_size=3, max_size=3),
    rows=st.lists(st.sampled_from([1, 2, 3, 7, 8, 9, 33, 70]), min_size=2, max_size=2),
)
def test_layers_on_one_input_are_one_stage(target, host, forward, widths, rows):
    inputs, first, last = widths
    layers = {"q": nn.Linear(inputs, first), "k": nn.Linear(inputs, first, bias=False)}
    model = block(forward, **layers, v=nn.Linear(inputs, last))
    assert "program::linear_stage" in nodes_run(host, model, *((1, n, inputs) for n in rows))


def gated_by_one_output(s, x):
    return s.one(x).sigmoid() * s.q(x), s.k(x)


@settings(max_examples=16)
@given(
    forward=st.sampled_from([three_layers, gated_mlp, gated_by_one_output]),
    widths=st.lists(st.integers(64, 330), min_size=3, max_size=3),
    rows=st.sampled_from([1, 2, 3, 7, 9, 70]),
    config=st.builds(WeightOnly, bits=st.sampled_from([4, 8]), round_inputs=st.booleans()),
    count=st.sampled_from([1, 2, 5]),
)
def test_weight_only_layers_in_a_stage_give_what_each_does_alone(
    target, threads, forward, widths, rows, config, count
):
    threads(count)
    inputs, first, last = widths
    layers = {"q": nn.Linear(inputs, first), "k": nn.Linear(inputs, first, bias=False)}
    model = block(forward, **layers, v=nn.Linear(inputs, last), one=nn.Linear(inputs, 1))
    small, x = quantize(model.eval(), config), torch.randn(1, rows, inputs)
    for _ in range(4):
        assert_same(small(x), forward(small, x))
    assert "program::linear_stage" in ops_run(small, x) or forward is gated_by_one_output


@pytest.mark.parametrize("host", HOSTS)
def test_a_layer_is_not_moved_ahead_of_a_write_to_its_input(host):
    model = block(written_between, q=nn.Linear(256, 256), k=nn.Linear(256, 256))
    assert "program::linear_stage" not in nodes_run(host, model, (3, 256))


def written_rms_norm(s, x):
    return s.norm.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


NORMS = {
    "layer norm": lambda s, x: s.norm(x),
    "rms norm": lambda s, x: F.rms_norm(x, s.norm.normalized_shape, s.norm.weight, 1e-6),
    "written rms norm": written_rms_norm,
}


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("name", NORMS)
@settings(max_examples=3)
@given(width=st.integers(5, 100), rows=st.integers(2, 90), broadcasts=st.booleans())
def test_a_norm_makes_the_sum_ahead_of_it(target, host, name, width, rows, broadcasts):
    def forward(s, x):
        total = s.layer(x).cos() + (x[:1] if broadcasts else x)
        return NORMS[name](s, total), total

    model = block(forward, layer=nn.Linear(width, width), norm=nn.LayerNorm(width))
    model.norm.weight.normal_()
    names = nodes_run(host, model, (rows, width), (1, width))
    assert ("aten::add" in names) == broadcasts


def excited(s, x):
    x = s.stem(x)
    return s.last(s.project(s.excite(x.mean((2, 3), keepdim=True)).sigmoid() * x) + s.other(x))


IMAGES = st.tuples(st.integers(1, 3), st.just(8), st.integers(2, 19), st.integers(2, 19))


@pytest.mark.parametrize("host", HOSTS)
@settings(max_examples=8)
@given(
    channels=st.integers(2, 70),
    outputs=st.integers(2, 70),
    kernel=st.sampled_from([1, 1, 1, 3]),
    shapes=st.lists(IMAGES, min_size=2, max_size=2),
)
def test_a_pointwise_layer_applies_the_gate(target, host, channels, outputs, kernel, shapes):
    model = block(
        excited,
        stem=nn.Conv2d(8, channels, 1),
        excite=nn.Conv2d(channels, channels, 1),
        project=nn.Conv2d(channels, outputs, kernel, padding=kernel // 2),
        other=nn.Conv2d(channels, outputs, 1),
        last=nn.Conv2d(outputs, 3, 1),
    )
    assert ("intel_ext::gate" in nodes_run(host, model, *shapes)) == (kernel == 3)


@pytest.mark.parametrize("host", HOSTS)
@settings(max_examples=8)
@given(
    channels=st.integers(2, 70),
    activation=st.sampled_from([nn.ReLU, nn.SiLU, nn.Hardswish, nn.Mish, nn.LeakyReLU]),
    in_place=st.booleans(),
    affine=st.booleans(),
    shapes=st.lists(IMAGES, min_size=2, max_size=2),
)
def test_a_norm_that_follows_no_layer_runs_on_our_kernel(
    target, host, channels, activation, in_place, affine, shapes
):
    model = block(
        lambda s, x: s.last(s.act(s.bn(F.max_pool2d(s.stem(x), 3, 1, 1)))),
        stem=nn.Conv2d(8, channels, 1),
        bn=nn.BatchNorm2d(channels, affine=affine),
        act=activation(inplace=in_place),
        last=nn.Conv2d(channels, 3, 1),
    )
    names = nodes_run(host, model, *shapes)
    assert "aten::native_batch_norm" not in names
    assert ("program::activated_norm" in names) == (activation is not nn.LeakyReLU)


def branches(s, x):
    x = s.a(x)
    pieces = s.dense(x).relu(), F.max_pool2d(x, 3, 1, 1), s.depthwise(x), F.silu(s.pointwise(x)), x
    return s.last(torch.cat(pieces, 1))


@pytest.mark.parametrize("host", HOSTS)
@settings(max_examples=8)
@given(
    widths=st.lists(st.integers(2, 70), min_size=2, max_size=2),
    multiplier=st.integers(1, 2),
    shapes=st.lists(IMAGES, min_size=2, max_size=2),
)
def test_convolutions_write_into_a_cat(target, host, widths, multiplier, shapes):
    model = block(
        branches,
        dense=nn.Conv2d(8, widths[0], 3, padding=1),
        depthwise=nn.Conv2d(8, 8 * multiplier, 3, padding=1, groups=8),
        pointwise=nn.Conv2d(8, widths[1], 1),
        last=nn.Conv2d(sum(widths) + 8 * multiplier + 16, 3, 1),
    )
    assert "aten::cat" not in nodes_run(host, model, *shapes)


@pytest.mark.parametrize("host", HOSTS)
def test_winograd_writes_into_a_cat(target, host):
    layers = {name: nn.Conv2d(64, 64, 3, padding=1) for name in "ab"}
    model = block(
        lambda s, x: s.c(torch.cat([s.a(x), s.b(x)], 1)), **layers, c=nn.Conv2d(128, 4, 1)
    )
    assert "aten::cat" not in nodes_run(host, model, (2, 64, 28, 27))


PIECES = {
    "the same": lambda y: y,
    "a promoted one": lambda y: y.double(),
    "an empty one": lambda y: y[:, :0].flatten(),
    "a strided one": lambda y: y.flip(0).transpose(2, 3),
    "one in channels-first": lambda y: y.contiguous(),
    "an expanded one": lambda y: y[:1].expand_as(y),
}


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("name", PIECES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_cat_on_any_axis_has_stocks_values_and_strides(host, name, layout):
    def forward(s, x):
        y = s.a(x)
        return [torch.cat([s.b(x), PIECES[name](y), y], axis) for axis in (0, 1, -3, 2, -1)]

    model = block(forward).to(memory_format=layout)
    nodes_run(host, model, (2, 8, 6, 6), (1, 8, 1, 1), (3, 8, 40, 40))


@pytest.mark.parametrize("host", HOSTS)
def test_a_norm_may_take_the_sum_for_its_weight(host):
    def forward(s, x):
        total = s.layer(x).cos() + x
        return F.layer_norm(total, (8,), total)

    nodes_run(host, block(forward, layer=nn.Linear(8, 8)), (8,))


JOINS = {
    "a gate first": lambda s, x: s.b((y := s.a(x)).mean((2, 3), keepdim=True)).sigmoid() * y,
    "a cat of both layouts": lambda s, x: torch.cat([s.a(x), s.b(x.contiguous())], 1),
}


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("name", JOINS)
def test_values_of_different_origins_meet_in_stocks_layout(host, name):
    model = block(JOINS[name])
    fast = host(model, torch.randn(2, 8, 6, 6))
    for layout in (torch.contiguous_format, torch.channels_last):
        x = torch.randn(2, 8, 6, 6).contiguous(memory_format=layout)
        assert_same(fast(x), model(x))
