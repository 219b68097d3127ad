"""The arguments of optimize(), low precision, the optimizer, and restore()."""

import copy
import inspect
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from blocks import block, conv, image, net, ops_run, runs_our_kernels
from reference import assert_same, rms_error
from torch import nn

import intel_ext
from intel_ext import optimize

BF16 = torch.bfloat16
low_precision = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@pytest.mark.parametrize(
    "call",
    [
        lambda m, o: optimize(m, o, BF16),
        lambda m, o: optimize(m, BF16, o),
        lambda m, o: optimize(m, BF16, o, "O1", False),
        lambda m, o: optimize(m, BF16, optimizer=o),
        lambda m, o: optimize(m, o, dtype=BF16),
        lambda m, o: optimize(model=m, dtype=BF16, optimizer=o),
    ],
)
def test_optimizer_and_dtype_come_in_either_order(call):
    model = net()
    optimized, optimizer = call(model, torch.optim.SGD(model.parameters(), 0.1))
    assert intel_ext.explain(optimized).dtype == "bfloat16"
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(
        map(id, optimized.parameters())
    )


def test_without_an_optimizer_the_model_alone_is_returned():
    model = net()
    assert intel_ext.explain(optimize(model, BF16)).dtype == "bfloat16"
    assert optimize(model, inplace=True) is model
    assert list(inspect.signature(optimize).parameters)[:5] == [
        "model", "optimizer", "dtype", "level", "inplace",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("args", "keywords", "error", "message"),
    [
        (("bf16",), {}, TypeError, "Optimizer, a torch.dtype or None, but got 'bf16'"),
        ((BF16, BF16), {}, TypeError, "Optimizer"),
        ((), {"dtype": "bfloat16"}, TypeError, "dtype must be a torch.dtype"),
        ((), {"dtype": torch.int8}, ValueError, "but got torch.int8"),
        ((), {"dtype": torch.float64}, ValueError, "but got torch.float64"),
        ((), {"level": "O2"}, ValueError, "level must be 'O0' or 'O1'"),
        ((), {"level": 1}, ValueError, "level must be"),
        ((), {"weights_prepack": "no"}, TypeError, "weights_prepack must be True"),
        ((), {"weight_prepack": False}, TypeError, "optimize: .*'weight_prepack'"),
        ((), {"sample_input": torch.ones(3)}, ValueError, "failed on sample_input"),
        ((torch.optim.SGD(conv().parameters(), 0.1),), {}, ValueError, "none of the model's"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(no_grad, args, keywords, error, message):
    model, x = net(), image()
    expected = model(x)
    with pytest.raises(error, match=message):
        optimize(model, *args, **keywords, inplace=True)
    assert torch.equal(model(x), expected)
    assert not intel_ext.explain(model).optimized


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "form",
    [lambda model, x: model, lambda model, x: torch.export.export(model, (x,)), torch.jit.trace],
)
def test_a_bad_sample_leaves_an_optimized_model_as_it_was(no_grad, form):
    x = image()
    model = copy.deepcopy(optimize(form(net(), x), dtype=BF16, conv_bn_folding=False))
    expected = model(x)
    with pytest.raises(ValueError, match="failed on sample_input"):
        optimize(model, inplace=True, sample_input=torch.ones(3))
    assert torch.equal(model(x), expected)
    assert intel_ext.explain(model).optimized


@pytest.mark.parametrize("function", [optimize, intel_ext.restore, intel_ext.explain])
def test_the_model_must_be_a_module(function):
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, but got dict"):
        function({})


def test_a_model_that_cannot_be_copied_points_to_inplace():
    model = net()
    model.lock = threading.Lock()
    with pytest.raises(TypeError, match="inplace=True"):
        optimize(model)
    assert runs_our_kernels(optimize(model, inplace=True), image())


@pytest.mark.parametrize(
    ("input", "error", "message"),
    [
        (image(2, 7, 6, 5), RuntimeError, "expected 8 input channels"),
        (image(5), (RuntimeError, ValueError), "dimensions|4D"),
        (image().double(), RuntimeError, "same dtype"),
        (image().long(), RuntimeError, "type"),
        ("a picture", TypeError, "conv2d"),
    ],
)
def test_after_bad_input_the_model_still_works(no_grad, input, error, message):
    model, x = net(), image()
    optimized = optimize(model)
    with pytest.raises(error, match=message):
        optimized(input)
    assert_same(optimized(x), model(x))


@pytest.mark.parametrize("form", [lambda x: x, lambda x: (x,), lambda x: {"x": x}])
def test_sample_input_packs_weights_and_changes_nothing(form):
    model, x = net().train(), image()
    random_state = torch.get_rng_state()
    optimized = optimize(model, sample_input=form(x))
    assert intel_ext.explain(optimized).bytes_added > 0
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(optimized.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_restore_undoes_everything(no_grad):
    model, x = net(), image()
    optimized = optimize(model, dtype=BF16, sample_input=x)
    assert intel_ext.restore(optimized) is optimized
    assert [set(vars(m)) for m in optimized.modules()] == [set(vars(m)) for m in model.modules()]
    assert torch.equal(optimized(x), model(x))
    assert intel_ext.explain(optimized).bytes_added == 0


@pytest.mark.parametrize("undo", [intel_ext.restore, lambda child: optimize(child, inplace=True)])
def test_a_child_keeps_its_own_settings(no_grad, undo):
    model, x = nn.Sequential(conv(), nn.ReLU()), image()
    optimized = optimize(model, dtype=BF16, sample_input=x)
    undo(optimized[0])
    assert_same(optimized(x), model(x))


@low_precision
@pytest.mark.parametrize(
    "between",
    [
        lambda y: F.interpolate(y, size=(4, 4), mode="bilinear", antialias=True),
        lambda y: (y * 2).clamp(-1e9, 1e9),
        lambda y: (y * 300) * (y * 300) / 1e5,
        lambda y: y.sin().add(100).sub(100),
    ],
)
def test_without_autocast_other_ops_compute_as_before(no_grad, dtype, between):
    model, x = block(lambda s, x: s.b(between(s.a(x)))), image()
    torch.testing.assert_close(optimize(model, dtype=dtype)(x), model(x), rtol=0, atol=0.02)


def test_optimizing_again_replaces_the_settings(no_grad):
    model, x = net(), image()
    assert_same(optimize(optimize(model, dtype=BF16))(x), model(x))


def mixed(self, x):
    y = F.max_pool2d(F.relu(self.bn(self.a(x))), 3, 1, 1)
    z = self.b(y)
    z += x
    return z, self.prelu(self.a(y) + x), x * self.b(y).sigmoid(), self.a(y).dtype


@low_precision
@pytest.mark.parametrize("make", [net, lambda: block(mixed, prelu=nn.PReLU(8))])
def test_low_precision_with_and_without_autocast(no_grad, target, dtype, make):
    model, x = make(), image(16, 8, 9, 9)

    def outputs(contender):
        result = contender(x)
        return result if isinstance(result, tuple) else (result,)

    exact, alone = outputs(model), outputs(optimize(model, dtype=dtype))
    with torch.autocast("cpu", dtype):
        autocast = outputs(model)
        inside = [outputs(optimize(model, dtype=asked)) for asked in (dtype, None)]
    for ours, like in ((alone, exact), *((result, autocast) for result in inside)):
        for mine, stock, truth, theirs in zip(ours, like, exact, autocast, strict=True):
            if not torch.is_tensor(mine):
                assert mine == stock
                continue
            assert (mine.dtype, mine.stride()) == (stock.dtype, stock.stride())
            assert 1e-6 < rms_error(mine, truth) <= 1.25 * rms_error(theirs, truth)


@low_precision
def test_low_precision_keeps_float32_parameters_and_gradients(dtype):
    model, x = net(), image()
    optimized = optimize(model, dtype=dtype)
    for contender in (model, optimized):
        contender(x).square().sum().backward()
    for ours, stock in zip(optimized.parameters(), model.parameters(), strict=True):
        assert ours.dtype == ours.grad.dtype == torch.float32
        assert rms_error(ours.grad, stock.grad) < 0.1 * rms_error(stock.grad, 0 * stock.grad)


def test_only_results_that_nobody_sees_stay_in_low_precision(no_grad):
    optimized = optimize(nn.Sequential(conv(), nn.MaxPool2d(1), conv()), dtype=BF16)
    with torch.profiler.profile(record_shapes=True) as profile:
        assert optimized(image()).dtype == torch.float32
    pool = next(event for event in profile.events() if event.name == "aten::max_pool2d")
    assert pool.input_dtypes[0] == "c10::BFloat16"


def test_a_double_model_is_not_lowered(no_grad):
    model, x = net().double(), image().double()
    torch.testing.assert_close(optimize(model, dtype=BF16)(x), model(x))


@pytest.mark.parametrize("inplace", [False, None])
def test_the_returned_optimizer_trains_the_returned_model(inplace):
    x, histories = image(), []
    for optimized in (False, True):
        torch.manual_seed(0)
        model, outside = net(), nn.Parameter(torch.ones(()))
        optimizer = torch.optim.AdamW([*model.parameters(), outside], lr=0.01)
        optimizer.note, history = "kept", []
        optimizer.register_step_post_hook(lambda *_, history=history: history.append(0.0))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        if optimized:
            model, optimizer = optimize(model, optimizer, inplace=inplace)
        for _ in range(3):
            optimizer.zero_grad()
            loss = (model(x) * outside).square().sum()
            loss.backward()
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                optimizer.step()
                scheduler.step()
            history += [loss.item(), outside.item(), optimizer.param_groups[0]["lr"]]
        assert (type(optimizer), optimizer.note) == (torch.optim.AdamW, "kept")
        histories.append(history)
    assert histories[1] == pytest.approx(histories[0], rel=1e-4)


def test_the_profiler_sees_our_ops(no_grad):
    names = ops_run(optimize(net()), image())
    assert (names.count("intel_ext::convolution"), names.count("intel_ext::linear")) == (2, 1)
