"""Channels-last is used inside a block, and nothing outside can tell."""

import pytest
import torch
import torch.nn.functional as F
from blocks import block, check, conv, image, ops_run
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import random_block, sources
from reference import assert_same
from torch import nn

import intel_ext


def write_through_flatten(self, x):
    y = self.a(x)
    y.flatten(1)[:, :7] = 0
    return self.b(y)


def write_after_view(self, x):
    y = self.a(x)
    flat = y.view(2, -1)
    F.relu(y, inplace=True)
    return flat


def untraceable(self, x):
    y = self.b(self.a(x))
    return y.view(2, -1) if y.sum() > -1e9 else y


@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: F.max_pool2d(s.a(x), 2).view(2, -1),
        lambda s, x: s.a(x).as_strided((4, 4), (7, 1)),
        lambda s, x: s.a(x).stride(),
        lambda s, x: F.dropout(s.a(x), 0.5, True),
        lambda s, x: F.interpolate(F.adaptive_avg_pool2d(s.a(x), 1), size=(3, 3)),
        lambda s, x: F.layer_norm(s.a(x).permute(0, 2, 3, 1), (8,)).permute(0, 3, 1, 2),
        write_through_flatten,
        write_after_view,
        untraceable,
    ],
)
def test_code_that_reads_strides_sees_stock_layout(forward):
    check(block(forward), image())


@pytest.mark.parametrize("last", [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize(
    "join",
    [
        lambda y, z: torch.cat([y, z], 1),
        lambda y, z: F.adaptive_avg_pool2d(y, 1) - z,
        lambda y, z: y - z,
    ],
)
def test_joining_two_layouts_gives_stocks_layout_and_dropout_mask(join, last):
    layouts = [torch.channels_last if is_last else torch.contiguous_format for is_last in last]
    model = block(lambda s, x, y: F.dropout(join(s.a(x), s.b(y))))
    check(model, *(image().contiguous(memory_format=layout) for layout in layouts))


@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: s.gain * s.a(x),
        lambda s, x: x.mean() + s.a(x),
        lambda s, x: s.b(F.pad(s.a(x), (1, 1, 1, 1), mode="circular")),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_only_operands_that_have_a_layout_decide_the_result(forward, layout):
    check(block(forward, gain=nn.Parameter(image(8, 1, 1))), image().to(memory_format=layout))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("gradients", [False, True])
def test_results_are_not_views(layout, gradients):
    model = intel_ext.optimize(block(lambda s, x: (s.a(x), F.adaptive_avg_pool2d(s.b(x), 1))))
    with torch.set_grad_enabled(gradients):
        assert [y._base for y in model(image().to(memory_format=layout))] == [None, None]


@pytest.mark.parametrize("last", [(True, False), (False, True)])
def test_the_later_of_two_leading_residuals_decides_the_layout(last):
    layouts = [torch.channels_last if is_last else torch.contiguous_format for is_last in last]
    model = block(lambda s, x, before, after: after * (before + s.a(x)).relu())
    check(model, image(), *(image().contiguous(memory_format=layout) for layout in layouts))


def test_a_transposed_sequence_keeps_its_layout():
    def forward(self, x):
        x = x.transpose(1, 2)
        return (x + self.a(x)).transpose(1, 2).view(-1, 8), (x - self.a(x)).mT.view(-1, 8)

    check(block(forward, a=nn.Conv1d(8, 8, 3, padding=1)), image(2, 5, 8))


@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: s.bn(x),
        lambda s, x: s.bn(x).relu() + x,
        lambda s, x: x + s.bn(x),
        lambda s, x: s.bn(x) + x[:, :, :1],
        lambda s, x: x[:1] * s.bn(x),
    ],
)
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_a_norm_in_training_mode_lays_its_result_out_as_stock_does(forward, axes):
    model = block(forward, bn=getattr(nn, f"BatchNorm{axes}d")(8)).train()
    check(model, image(2, *[3] * axes, 8).movedim(-1, 1))


def test_a_sequence_stays_channels_last_through_a_norm_in_training_mode():
    model = nn.Sequential(nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8), nn.ReLU(), nn.Conv1d(8, 8, 3))
    optimized = check(model, image(2, 8, 9))
    assert ops_run(optimized, image(2, 8, 9)).count("intel_ext::match_layout") == 1


# Where both layouts are the same bytes, some of stock's ops keep the strides and others reset them.
@pytest.mark.parametrize(
    "tail",
    [
        lambda s, y: y,
        lambda s, y: s.bn(y),
        lambda s, y: s.bn(y).relu_(),
        lambda s, y: y.relu(),
        lambda s, y: y.relu_(),
        lambda s, y: F.relu6(y),
        lambda s, y: y - y.sigmoid(),
    ],
)
@pytest.mark.parametrize(("channels", "side"), [(1, 5), (8, 3)], ids=["one channel", "one pixel"])
@pytest.mark.parametrize("reader", ["caller", "layer"])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("switch", [False, True])
def test_strides_are_stock_s_where_both_layouts_fit(tail, channels, side, reader, training, switch):
    def forward(self, x):
        y = tail(self, self.a(x))
        return self.b(y) if reader == "layer" else y

    a, b = nn.Conv2d(8, channels, 3), nn.Conv2d(channels, 8, 3, padding=2)
    model = block(forward, a=a, b=b, bn=nn.BatchNorm2d(channels)).train(training)
    optimized = intel_ext.optimize(model, channels_last=switch)
    x = image(4, 8, side, side).to(memory_format=torch.channels_last)
    for gradients in (False, False, False, True):
        with torch.set_grad_enabled(gradients):
            assert optimized(x).stride() == model(x).stride()


def test_a_view_of_one_channel_may_be_added_to_its_base():
    def forward(self, x):
        y = self.bn(self.a(x))
        return y.flatten(2).view_as(y).add_(y)

    model = block(forward, a=nn.Conv2d(8, 1, 1), bn=nn.BatchNorm2d(1))
    check(model, image().to(memory_format=torch.channels_last))


def test_hooks_see_stock_layout(no_grad):
    model = intel_ext.optimize(nn.Sequential(conv(), nn.ReLU(), conv(), conv()))
    seen = []
    model[2].register_forward_hook(lambda module, args, y: seen.extend([*args, y]))
    model(image())
    assert [tensor.is_contiguous() for tensor in seen] == [True, True]


@pytest.mark.parametrize("switch", [True, False])
def test_channels_last_is_used_between_convolutions(no_grad, switch):
    model = nn.Sequential(conv(), nn.MaxPool2d(1), conv())
    optimized = intel_ext.optimize(model, channels_last=switch)
    with torch.profiler.profile(record_shapes=True) as profile:
        optimized(image())
    pool = next(event for event in profile.events() if event.name == "aten::max_pool2d")
    assert (pool.structured_input_strides[0][1] == 1) == switch


@settings(max_examples=400)
@given(source=sources(), channels_last=st.booleans())
def test_random_blocks_match_stock(source, channels_last):
    model, x = random_block(source, channels_last)
    optimized = intel_ext.optimize(model)
    lowered = intel_ext.optimize(model, dtype=torch.bfloat16)
    with torch.no_grad():
        ours, theirs = x.clone(), x.clone()
        assert_same((optimized(ours), ours), (model(theirs), theirs))
        results = lowered(x.clone())
    assert {y.dtype for y in (results if isinstance(results, tuple) else [results])} == {x.dtype}


def test_a_result_that_a_linear_layer_read_may_be_overwritten():
    def forward(self, x):
        y = self.a(x)
        z = self.linear(y.permute(0, 2, 3, 1))
        y += x
        return z

    model, x = block(forward, linear=nn.Linear(8, 8)), image()
    optimized = intel_ext.optimize(model)
    for contender in (optimized, model):
        contender(x).square().sum().backward()
    assert_same(optimized.linear.weight.grad, model.linear.weight.grad)


def test_one_pixel_has_stock_s_strides_when_gradients_are_recorded():
    model = block(lambda s, x: F.interpolate(s.a(x), size=x.shape[2:]), a=conv(stride=2))
    check(model, image(2, 8, 2, 2))


def test_an_input_that_stock_s_linear_copies_may_be_overwritten():
    def forward(self, x):
        y = self.a(x.permute(0, 2, 3, 1))
        x.zero_()
        return y

    model, x = block(forward, a=nn.Linear(8, 8)), image()
    optimized = intel_ext.optimize(model)
    for contender in (model, optimized):
        contender(x.clone()).sum().backward()
    assert_same(optimized.a.weight.grad, model.a.weight.grad)
