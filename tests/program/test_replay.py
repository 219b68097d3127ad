"""A block's recorded kernel calls give what the block itself would."""

import copy
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from blocks import block, calibrate, check, conv, image, net, runs_our_kernels
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import random_block, sources
from reference import assert_same
from torch import nn
from torch.autograd import forward_ad

import intel_ext
from intel_ext.capture import runner

pytestmark = pytest.mark.usefixtures("no_grad", "our_kernels")


@pytest.fixture
def our_kernels(route):
    route("intel_ext")


def replays(model):
    runners = filter(None, map(runner.runner_of, model.modules()))
    return sum(p.replays.replayed for r in runners for p in r.variants if p.replays)


def warm(model, *inputs, **settings):
    optimized = intel_ext.optimize(model, **settings)
    for _ in range(5):
        optimized(*inputs)
    return optimized


def bert():
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 99}
    return transformers.BertModel(transformers.BertConfig(**sizes)), lambda: torch.randint(
        99, (2, 20)
    )


def vision(name):
    return lambda: (torchvision.models.get_model(name), lambda: image(1, 3, 64, 64))


@pytest.mark.parametrize(
    "make", [bert, *map(vision, ["resnet18", "mobilenet_v3_small", "efficientnet_b0"])]
)
@pytest.mark.parametrize("autocast", [False, True])
def test_real_models_are_replayed_bit_for_bit(make, autocast):
    model, sample = make()
    calibrate(model, torch.cat([sample(), sample()]))
    with torch.autocast("cpu", enabled=autocast):
        optimized = warm(model, sample())
        before, inputs = replays(optimized), [sample() for _ in range(3)]
        results = [optimized(x)[0] for x in inputs]
        assert replays(optimized) >= before + 3
        for x, result in zip(inputs, results, strict=True):
            assert torch.equal(result, copy.deepcopy(optimized)(x)[0])


@settings(max_examples=150)
@given(source=sources(), channels_last=st.booleans())
def test_random_blocks_match_stock(source, channels_last):
    model, x = random_block(source, channels_last)
    optimized = intel_ext.optimize(model)
    for _ in range(5):
        x = torch.randn_like(x)
        inputs = x.clone(), x.clone()
        assert_same((optimized(inputs[0]), inputs[0]), (model(inputs[1]), inputs[1]))


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m.body.conv.weight.data.mul_(2),
        lambda m: m.body.bn.running_mean.add_(1),
        lambda m: m.head.bias.data.add_(1),
        lambda m: setattr(m.head.bias, "data", torch.ones(4)),
        lambda m: setattr(m.body.conv.weight, "data", m.body.conv.weight.data.transpose(0, 1)),
        lambda m: setattr(m.body.conv, "weight", m.stem[0].weight),
        lambda m: setattr(m.body.bn, "running_var", torch.ones(8) * 3),
        lambda m: setattr(m.body.act, "negative_slope", 0.9),
        lambda m: m.body.bn.register_forward_hook(lambda *a: -a[2]),
        lambda m: setattr(m.body.act, "__class__", nn.ReLU),
        lambda m: m.to(memory_format=torch.channels_last),
        lambda m: m.share_memory().body.conv.weight.mul_(2),
        lambda m: m.body.bn.train(),
    ],
)
def test_later_edits_take_effect(edit):
    model, x = net(), image()
    optimized = warm(model, x)
    assert replays(optimized)
    edit(model), edit(optimized)
    for _ in range(4):
        assert_same(optimized(x), model(x))


def test_inputs_may_move_change_layout_and_stop_sharing_memory():
    model = block(lambda self, x, y: (self.b(self.a(x)) + y[1], None))
    pair = image(2, 2, 8, 6, 5)
    optimized = warm(model, pair[0], pair)
    for x in (image(), image(3, 8, 6, 5)[1:], image().to(memory_format=torch.channels_last)):
        before = replays(optimized)
        for y in torch.randn(5, *pair.shape):
            assert_same(optimized(x, y), model(x, y))
        assert replays(optimized) > before


def test_a_weight_that_is_an_input_is_read_afresh():
    def forward(x, weight):
        return F.conv2d(F.conv2d(x, weight), weight)

    compiled, x = torch.compile(forward, backend="intel_ext"), image()
    for weight in [nn.Parameter(image(8, 8, 1, 1)) for _ in range(2)] * 2:
        for _ in range(5):
            assert_same(compiled(x, weight), forward(x, weight))


def test_stock_work_is_never_skipped():
    model = block(lambda self, x: self.b(self.a(x) - x))
    optimized, x = warm(model, image()), image()
    assert_same(optimized(x), model(x))
    assert not replays(optimized)


def test_autograd_and_the_profiler_still_see_each_op():
    model, x = net(), image()
    optimized = warm(model, x)
    assert runs_our_kernels(optimized, x)
    with torch.enable_grad():
        assert_same(*(torch.autograd.grad(m(x).sum(), m.head.weight) for m in (optimized, model)))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, image())
        assert_same(*(forward_ad.unpack_dual(m(dual)).tangent for m in (optimized, model)))


def test_attention_that_is_not_finite_is_left_to_stock():
    model, _ = bert()
    x = image(2, 20, 64)
    optimized = warm(model.eval().encoder, x)
    x[1, 3, 0] = torch.inf
    torch.testing.assert_close(optimized(x)[0], model.encoder(x)[0], equal_nan=True)


def test_threads_replay_while_the_weights_are_touched():
    model = net()
    inputs = [image(1 + i % 2, 8, 30, 30) for i in range(600)]
    optimized = intel_ext.optimize(model)

    def work(index):
        if index % 100 == 50:
            optimized.body.conv.weight.detach().numpy()
        with torch.no_grad():
            return optimized(inputs[index])

    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(work, range(600))), [model(x) for x in inputs])
    assert replays(optimized) > 100


def test_a_layer_on_onednn_does_not_upset_the_recorder(route):
    route("onednn")
    check(nn.Sequential(conv(), conv()), image())


def test_a_signal_is_served_between_the_steps_of_a_long_replay():
    def handle(number, frame):
        raise TimeoutError

    x = torch.randn(1024, 512)
    optimized = warm(nn.Sequential(*[nn.Linear(512, 512), nn.ReLU()] * 60), x[:1])
    for _ in range(3):
        optimized(x)
    finished, earlier = replays(optimized), signal.signal(signal.SIGVTALRM, handle)
    try:
        with pytest.raises(TimeoutError):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
            optimized(x)
    finally:
        signal.signal(signal.SIGVTALRM, earlier)
    assert replays(optimized) == finished > 0


def test_the_shared_check_reaches_a_replay():
    assert replays(check(net(), image())) >= 2
