"""A program gives what its host would, and repeats only what still holds."""

import contextlib
import copy
import math
import re
import signal
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from blocks import block, calibrate, check, conv, image, net, runs_our_kernels
from counts import HOSTS, counted, in_script
from reference import assert_same
from torch import nn
from torch.autograd import forward_ad

import intel_ext

pytestmark = pytest.mark.usefixtures("no_grad", "our_kernels")


def repeats(model, *inputs):
    with counted() as counts:
        model(*inputs)
    return counts.repeated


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
def test_real_models_are_repeated_bit_for_bit(make, autocast):
    model, sample = make()
    calibrate(model, torch.cat([sample(), sample()]))
    with torch.autocast("cpu", enabled=autocast):
        optimized = warm(model, sample())
        inputs = [sample() for _ in range(3)]
        with counted() as counts:
            results = [optimized(x)[0] for x in inputs]
        assert counts.repeated >= 3 * 4
        for x, result in zip(inputs, results, strict=True):
            assert torch.equal(result, copy.deepcopy(optimized)(x)[0])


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
    assert repeats(optimized, x)
    edit(model), edit(optimized)
    for _ in range(4):
        assert_same(optimized(x), model(x))


def test_inputs_may_move_change_layout_and_stop_sharing_memory():
    model = block(lambda self, x, y: (self.b(self.a(x)) + y[1], None))
    pair = image(2, 2, 8, 6, 5)
    optimized = warm(model, pair[0], pair)
    for x in (image(), image(3, 8, 6, 5)[1:], image().to(memory_format=torch.channels_last)):
        with counted() as counts:
            for y in torch.randn(5, *pair.shape):
                assert_same(optimized(x, y), model(x, y))
        assert counts.calls == 5 and counts.repeated > 0


def test_a_weight_that_is_an_input_is_read_afresh():
    def forward(x, weight):
        return F.conv2d(F.conv2d(x, weight), weight)

    compiled, x = torch.compile(forward, backend="intel_ext"), image()
    for weight in [nn.Parameter(image(8, 8, 1, 1)) for _ in range(2)] * 2:
        for _ in range(5):
            assert_same(compiled(x, weight), forward(x, weight))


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


def test_threads_repeat_steps_while_the_weights_are_touched():
    model = net()
    inputs = [image(1 + i % 2, 8, 30, 30) for i in range(600)]
    optimized = intel_ext.optimize(model)

    def work(index):
        if index % 100 == 50:
            optimized.body.conv.weight.detach().numpy()
        with torch.no_grad():
            return optimized(inputs[index])

    with counted() as counts, ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(work, range(600))), [model(x) for x in inputs])
    assert counts.calls == 600 and counts.repeated > 0


def test_a_layer_on_onednn_is_called_anew_each_time(route):
    route("onednn")
    check(nn.Sequential(conv(), conv()), image())


def test_a_signal_is_served_between_nodes():
    def handle(number, frame):
        raise TimeoutError

    x = torch.randn(1024, 512)
    optimized = warm(nn.Sequential(*[nn.Linear(512, 512), nn.ReLU()] * 60), x)
    earlier = signal.signal(signal.SIGVTALRM, handle)
    try:
        with counted() as counts, pytest.raises(TimeoutError):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
            optimized(x)
    finally:
        signal.signal(signal.SIGVTALRM, earlier)
    assert counts.calls == 0
    optimized(x)
    assert repeats(optimized, x) >= 50


def test_the_shared_check_repeats_steps():
    with counted() as counts:
        check(net(), image())
    assert counts.repeated >= 2


@pytest.mark.parametrize("host", HOSTS)
def test_stock_ops_are_nodes_and_run_on_every_call(host):
    model = block(lambda s, x: s.b(s.a(s.b(s.a(s.b(s.a(x).cos() - x).sort(1)[0])))))
    optimized = host(model, image())
    with counted() as counts:
        for x in torch.randn(6, 2, 8, 6, 5):
            assert_same(optimized(x), model(x))
    assert counts.calls == 6 and counts.repeated > 0


@pytest.mark.parametrize("host", HOSTS)
def test_a_new_shape_binds_only_the_nodes_that_it_reaches(host):
    model = block(lambda self, x, y: self.a(self.a(self.b(self.a(x)))).mean() + self.b(y))
    x = image()
    optimized = host(model, x, x)
    for _ in range(3):
        optimized(x, x)
    with counted() as counts:
        assert_same(optimized(x, y := image(1, 8, 3, 3)), model(x, y))
    assert counts.calls == 1 and counts.repeated >= 4 and counts.bound >= 1


@pytest.mark.parametrize("host", HOSTS)
def test_what_cannot_be_taken_back_splits_a_program_and_happens_once(host):
    def forward(self, x, total):
        y = self.b(self.a(x))
        total.add_(y.mean() + torch.rand(()))
        return self.b(self.a(y)).unflatten(2, (2, -1))

    model = block(forward)
    optimized = host(model, image(), torch.zeros(()))
    for height in (6, 6, 6, 5, 6):
        x, results = image(2, 8, height, 5), []
        with counted() as counts:
            for contender in (optimized, model):
                torch.manual_seed(height)
                results.append([total := torch.zeros(())])
                with pytest.raises(RuntimeError) if height % 2 else contextlib.nullcontext():
                    results[-1].append(contender(x, total))
        assert_same(*results)
        assert counts.calls == 2 - height % 2


@pytest.mark.parametrize("host", HOSTS)
def test_an_error_names_the_users_line(host):
    def forward(self, x):
        y = self.b(self.a(x))
        return y.unflatten(2, (2, -1))  # the line

    optimized = host(block(forward), image())
    for _ in range(3):
        optimized(image())
    with pytest.raises(RuntimeError) as caught:
        optimized(image(2, 8, 5, 5))
    line = forward.__code__.co_firstlineno + 2
    text = "".join(traceback.format_exception(caught.value))
    assert re.search(rf"test_programs.py(\", line |\(){line}\b", text)


def test_a_frozen_backbone_is_planned_while_gradients_are_on():
    model = net().requires_grad_(False)
    optimized, x = warm(model, image()), image()
    with torch.enable_grad():
        warm_up = [optimized(x) for _ in range(3)]
        assert repeats(optimized, x) > 0
        assert_same(warm_up[-1], model(x))
        x.requires_grad_()
        assert_same(*(torch.autograd.grad(m(x).sum(), x) for m in (optimized, model)))


def test_an_output_that_is_a_view_of_an_input_stays_one():
    model = block(lambda self, x: (self.b(self.a(x)), x[:, 2:], x, x.shape[1:], x.size(0) * 2))
    optimized, x = warm(model, image()), image()
    with counted() as counts:
        results = optimized(x)
    assert_same(results, model(x))
    assert counts.calls == 1 and results[1]._base is x and results[2] is x


def test_a_saved_archive_holds_no_program(tmp_path):
    script, x = in_script(net(), image()), image()
    with counted() as counts:
        expected = script(x)
    script.save(tmp_path / "model.pt")
    loaded = torch.jit.load(tmp_path / "model.pt")
    assert counts.calls == 1 and "intel_ext::program" not in str(loaded.graph)
    assert_same(loaded(x), expected)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("use", ["read", "written", "returned"])
def test_what_follows_from_sizes_is_made_once_unless_it_may_change(host, use):
    def forward(s, x):
        steps = torch.arange(x.shape[3]).cos()
        y = s.a(x) * (steps.mul_(2) if use == "written" else steps)
        return (y, steps[1:]) if use == "returned" else (y,)

    model = block(forward)
    fast = host(model, image())
    for width in (5, 5, 5, 5, 6, 5, 5, 7, 7):
        x = image(2, 8, 6, width)
        assert_same(results := fast(x), model(x))
        results[-1].zero_()


ARITHMETIC = [
    *("8 % n", "8 // n", "-7 // (n + 2)", "-7 % (n + 2)", "7 % (-n - 2)", "8 / n", "3.0 // n"),
    *("3.0 % n", "int((n + 7) // 0.8)", "math.sqrt(n - 1)", "n ** -0.5", "(n - 2) ** 2.0"),
    "n * 6364136223846793005 % 7",
]


@pytest.mark.parametrize("formula", ARITHMETIC)
def test_arithmetic_on_sizes_is_pythons(formula):
    compute = eval(f"lambda n: {formula}", {"math": math})
    model = block(lambda s, x: s.b(s.a(x).sin() * compute(x.size(0))))
    fast = intel_ext.optimize(model)
    for batch in (3, 3, 1, 0, 2):
        x = image(batch, 8, 6, 5)
        try:
            expected = model(x)
        except (ZeroDivisionError, ValueError) as error:
            with pytest.raises(type(error)):
                fast(x)
        else:
            assert_same(fast(x), expected)


class Box:
    def __init__(self, weights: torch.Tensor):
        self.weights = weights


class ReadsObjects(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = conv(), conv()

    def forward(self, x, named: dict[str, torch.Tensor]):
        boxes = [Box(named["gain"]) for _ in range(x.size(0))]
        return self.b(self.a(x).sin() * boxes[0].weights).cos() + named["gain"]


def test_objects_in_a_script_split_its_programs():
    model, call = ReadsObjects().eval(), (image(), {"gain": torch.randn(5)})
    fast = intel_ext.optimize(torch.jit.script(model))
    for _ in range(4):
        with counted() as counts:
            assert_same(fast(*call), model(*call))
    assert counts.calls > 0 == counts.failed
