"""What is fused, what must not be, and that either way the answers are stock's."""

import pytest
import torch
import torch.nn.functional as F
from blocks import block, check, conv, image, ops_run, randomize, runs_our_kernels, steps
from patterns import GROUPS, MODULES, add_in_place
from torch import nn

import intel_ext


@pytest.mark.parametrize(("activation", "name"), MODULES)
def test_each_activation_module_fuses(activation, name):
    model = randomize(nn.Sequential(conv(), nn.BatchNorm2d(8), activation))
    assert steps(check(model, image())) == [f"conv2d+batch_norm+{name}"]
    model = randomize(nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), activation))
    assert steps(check(model, image(3, 5))) == [f"linear+batch_norm+{name}"]


@pytest.mark.parametrize(("activation", "name"), MODULES)
def test_fused_modules_can_be_built_by_hand(no_grad, activation, name):
    layer, norm = conv(), randomize(nn.BatchNorm2d(8))
    fused = intel_ext.nn.FusedConv(layer, norm, activation, after_op="mul")
    x, before, after = image(), image(), image()
    expected = activation(norm(layer(x)) + before) * after
    torch.testing.assert_close(fused(x, before, after), expected)
    assert runs_our_kernels(fused, x, before, after)
    assert steps(fused) == [f"convolution+batch_norm+{name}"]


def test_a_module_built_by_hand_follows_its_children(no_grad):
    layer, norm, x = nn.Linear(5, 8), nn.BatchNorm1d(8), image(6, 5)
    fused = intel_ext.nn.FusedLinear(layer, norm, nn.ReLU())
    torch.testing.assert_close(fused(x), norm(layer(x)).relu())
    fused.eval()
    layer.register_forward_hook(lambda module, args, result: result * 2)
    torch.testing.assert_close(fused(x), norm(layer(x)).relu())
    with pytest.raises(TypeError, match="layer must be one of Linear"):
        intel_ext.nn.FusedLinear(conv())
    with pytest.raises(TypeError, match="activation must be one of"):
        intel_ext.nn.FusedLinear(layer, activation="relu")


@pytest.mark.parametrize(("forward", "expected"), GROUPS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_only_valid_groups_are_fused(forward, expected, layout):
    model = block(forward, other=nn.BatchNorm2d(8))
    assert steps(check(model, image().to(memory_format=layout))) == expected


@pytest.mark.parametrize(
    "residual",
    [
        image(8, 1, 1),
        image(2, 1, 6, 5),
        image(3, 2, 8, 6, 5),
        torch.tensor(2.0, dtype=torch.double),
        image().double(),
        image().bfloat16(),
        image().long(),
        image(2, 8, 5, 6).mT,
        image().to(memory_format=torch.channels_last),
        3,
    ],
)
@pytest.mark.parametrize(
    "forward", [lambda s, x, r: F.relu(s.a(x) + r), lambda s, x, r: r * F.relu(s.a(x))]
)
def test_a_residual_of_any_shape_dtype_and_layout(forward, residual):
    check(block(forward), image(), residual)


def test_the_rank_of_a_sum_is_the_residuals_where_that_is_higher():
    def forward(self, x, residual):
        y = self.a(x) + residual
        self.volumes._check_input_dim(y)
        return F.relu(y)

    model, inputs = block(forward, volumes=nn.BatchNorm3d(2)), (image(), image(3, 2, 8, 6, 5))
    assert steps(check(model, *inputs)) == ["conv2d+add"]


@pytest.mark.parametrize("tail", [nn.BatchNorm1d(8), nn.PReLU(8)])
def test_a_tail_works_along_axis_one_of_a_3d_input(tail):
    nn.init.normal_(tail.weight)
    optimized = check(randomize(nn.Sequential(nn.Linear(8, 8), tail)), image(2, 8, 8))
    assert runs_our_kernels(optimized, image(2, 8, 8))


@pytest.mark.parametrize(
    "norm",
    [
        nn.BatchNorm2d(8, affine=False),
        nn.BatchNorm2d(8, track_running_stats=False),
        nn.BatchNorm2d(8, momentum=None),
        nn.InstanceNorm2d(8),
        nn.GroupNorm(2, 8),
        nn.SyncBatchNorm(8),
    ],
)
def test_every_kind_of_norm(norm):
    check(randomize(nn.Sequential(conv(), norm, nn.ReLU(), conv())), image())


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(1, 1, 1), (1, 1, 1, 1)),
        (nn.Conv2d(1, 4, 3), (2, 1, 5, 5)),
        (nn.Conv2d(4, 1, 3), (2, 4, 5, 5)),
        (nn.Conv2d(4, 6, 1), (2, 4, 1, 1)),
        (nn.Conv2d(4, 6, 2, padding=5), (2, 4, 3, 3)),
        (nn.Conv2d(4, 6, (2, 4), padding="same", dilation=(3, 1)), (2, 4, 7, 7)),
        (nn.Conv2d(4, 6, 3, padding="valid"), (2, 4, 7, 7)),
        (nn.Conv2d(4, 6, 3, padding=2, padding_mode="reflect"), (2, 4, 7, 7)),
        (nn.Conv2d(4, 6, 3, padding=1, padding_mode="circular"), (2, 4, 7, 7)),
        (nn.Conv2d(4, 6, 4, padding="same", padding_mode="replicate"), (2, 4, 7, 7)),
        (nn.Conv2d(9, 15, 3, groups=3, dilation=2), (2, 9, 7, 7)),
        (nn.Conv2d(4, 6, 3), (4, 7, 7)),
        (nn.Conv2d(4, 6, 3), (0, 4, 7, 7)),
        (nn.Conv1d(4, 6, 4, padding="same"), (2, 4, 9)),
        (nn.Conv1d(4, 6, 3, stride=2), (4, 9)),
        (nn.Conv3d(2, 3, 2), (2, 2, 4, 4, 4)),
        (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1), (2, 4, 5, 5)),
        (nn.ConvTranspose1d(4, 6, 3, 2), (2, 4, 5)),
        (nn.Linear(5, 3), (5,)),
        (nn.Linear(5, 3), (0, 5)),
        (nn.Linear(5, 3, bias=False), (2, 3, 4, 5)),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_awkward_shapes(layer, shape):
    model = nn.Sequential(layer, nn.ReLU()).eval()
    x = image(*shape)
    for variant in (x, torch.stack([x, x], -1)[..., 0], x[:1].expand(shape)):
        optimized = check(model, variant)
        with torch.no_grad():
            torch.testing.assert_close(optimized(variant), model(variant))
    assert [names.endswith("+relu") for names in steps(optimized)] == [True]


@pytest.mark.parametrize(
    ("switches", "expected"),
    [
        ({}, ["conv2d+batch_norm+relu", "linear+batch_norm+relu"]),
        ({"conv_bn_folding": False}, ["conv2d", "linear+batch_norm+relu"]),
        ({"linear_bn_folding": False}, ["conv2d+batch_norm+relu", "linear"]),
        ({"replace_dropout_with_identity": False}, ["conv2d+batch_norm+relu", "linear+batch_norm"]),
        ({"level": "O0"}, []),
        ({"level": "O0", "conv_bn_folding": True}, ["conv2d+batch_norm", "linear"]),
    ],
)
def test_each_switch_controls_its_rewrite(no_grad, switches, expected):
    layers = conv(), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(240, 4)
    model = randomize(nn.Sequential(*layers, nn.BatchNorm1d(4), nn.Dropout(), nn.ReLU()))
    optimized, x = intel_ext.optimize(model, **switches), image()
    assert steps(optimized) == expected
    assert repr(optimized) == repr(model)
    torch.testing.assert_close(optimized(x), model(x))


def test_auto_kernel_selection_can_pin_our_kernels():
    model = nn.Conv2d(30, 5, 3, groups=5)
    assert intel_ext.explain(intel_ext.optimize(model)).fused[0].kernel != "intel_ext"
    pinned = intel_ext.optimize(model, auto_kernel_selection=False)
    assert intel_ext.explain(pinned).fused[0].kernel == "intel_ext"


def test_a_fused_group_runs_no_stock_op(no_grad):
    optimized = intel_ext.optimize(block(add_in_place), auto_kernel_selection=False)
    assert set(ops_run(optimized, image())) == {"intel_ext::convolution", "intel_ext::match_layout"}


def test_a_layer_is_not_moved_past_a_norm_that_writes_to_its_statistics():
    def forward(self, x):
        y = self.bn(self.a(x))
        z = self.learning(x)
        return y + z

    model = block(forward, learning=nn.BatchNorm2d(8))
    model.learning.train().running_mean = model.bn.running_mean[:]
    check(model, image() + 3)
