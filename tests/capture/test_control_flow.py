"""Errors, signals and recomputation pass through a traced block as through stock's."""

import signal
import sys
import traceback

import pytest
import torch
from blocks import block, conv, image, net, ops_run
from reference import assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import intel_ext
from intel_ext.capture.tracer import examples, recording


def counts_then_checks(self, x):
    self.calls.add_(1)
    if x.shape[0] != 2:
        raise ValueError("a batch of two, please")
    return self.a(x)


def counts_then_unpacks(self, x):
    self.calls.add_(1)
    first, second = x.unbind()
    return self.a(first + second)


def counts_then_normalizes(self, x):
    self.calls.add_(1)
    return self.bn(self.a(x.squeeze()))


@pytest.mark.parametrize(
    "forward", [counts_then_checks, counts_then_unpacks, counts_then_normalizes]
)
def test_an_error_repeats_nothing_that_came_before_it(forward):
    model, errors = block(forward, calls=torch.zeros(())), []
    for contender in (intel_ext.optimize(model), model):
        contender(image())
        with pytest.raises(ValueError) as error:
            contender(image(1, 8, 6, 5))
        errors.append((str(error.value), contender.calls))
    assert_same(*errors)


def reshapes(y):
    return y.view(2, 240)


def fails_in_a_helper(self, x):
    y = self.a(x)
    return reshapes(y.relu())


@pytest.mark.parametrize("x", [image(3, 8, 6, 5), image(2, 7, 6, 5)], ids=["op", "fused layer"])
def test_a_traceback_has_the_models_own_lines(x):
    model, found = nn.Sequential(block(fails_in_a_helper)), []
    for contender in (intel_ext.optimize(model, sample_input=image()), model):
        with pytest.raises(RuntimeError) as error:
            contender(x)
        frames = traceback.extract_tb(error.tb)
        found.append([(f.name, f.lineno, f.line) for f in frames if f.filename == __file__][1:])
        assert "self.a(x)" in str(error.getrepr())  # so that pytest can show it too
    assert found[0] == found[1] != []


@pytest.mark.parametrize("error", [TimeoutError, KeyboardInterrupt])
@pytest.mark.parametrize(
    ("owner", "name"),
    [(recording.Recording, "record"), (examples.LowerLayers, "__torch_function__")],
    ids=["in the traced code", "in an example"],
)
def test_a_signal_handlers_error_during_a_trace_reaches_the_caller(monkeypatch, owner, name, error):
    def handle(number, frame):
        raise error

    usual, pending = getattr(owner, name), [signal.SIGUSR1]

    def interrupted_once(*args):
        if pending:
            signal.raise_signal(pending.pop())
        return usual(*args)

    model, x = nn.Sequential(block(lambda s, x: s.a(x).relu() * s.a(x).dim())), image()
    optimized, earlier = intel_ext.optimize(model), signal.signal(signal.SIGUSR1, handle)
    monkeypatch.setattr(owner, name, interrupted_once)
    try:
        with pytest.raises(error):
            optimized(x)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert_same(optimized(x), model(x))
    assert not intel_ext.explain(optimized, x).untraced


def loops(self, x):
    for _ in range(self.steps):
        x = self.step(self, x)
    return x


@pytest.mark.parametrize(
    "step",
    [
        lambda s, x: s.fc(s.a(x).permute(0, 2, 3, 1)),
        lambda s, x: (x + s.a(x)).relu(),
        lambda s, x: s.bn(s.a(x)) + s.b(x),
        lambda s, x: s.a(x) if x.size(0) > 1 else x,
    ],
)
@pytest.mark.parametrize("training", [False, True])
def test_the_work_of_a_first_call_is_linear_in_the_length_of_a_loop(no_grad, step, training):
    def python_calls(steps):
        model = block(loops, steps=steps, step=step, fc=nn.Linear(8, 8)).train(training)
        optimized, calls = intel_ext.optimize(model), []
        sys.setprofile(lambda *event: calls.append(None))
        try:
            optimized(image(2, 8, 8, 8))
        finally:
            sys.setprofile(None)
        return len(calls)

    _, short, middle, long = map(python_calls, (1, 10, 20, 60))
    assert long - middle < 1.05 * 4 * (middle - short)


def with_a_hook(model):
    return model[0].register_forward_hook(lambda *_: None)


def branches(self, x):
    y = self.a(x).tanh()
    return self.b(y).tanh() if y.size(0) == 2 else self.a(y * y).sin()


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize(
    "watch",
    [
        with_a_hook,
        lambda model: model.register_forward_pre_hook(lambda *_: None),
        lambda model: nn.modules.module.register_module_forward_hook(lambda *_: None),
        lambda model: torch.device("cpu"),
    ],
)
def test_checkpointing_gives_stocks_gradients_whatever_watches_one_pass(watch, phase):
    model, results = nn.Sequential(conv(), nn.GELU(), block(branches), nn.SiLU()), []
    inputs = [image(), image(3, 8, 6, 5), image()]
    for contender in (intel_ext.optimize(model), model):
        for x in inputs:  # the second makes a check fail
            with watch(contender) if phase == "forward" else torch.enable_grad():
                y = checkpoint(lambda x, m=contender: m(m(x)), x, use_reentrant=False)
            with watch(contender) if phase == "backward" else torch.enable_grad():
                for keep in (True, False):
                    y.square().sum().backward(retain_graph=keep)
        results.append([p.grad for p in contender.parameters() if p.grad is not None])
    assert_same(*results)


def test_a_checkpointed_block_stays_fused_in_both_passes_unless_its_ops_were_watched():
    optimized, x = intel_ext.optimize(net()), image()
    y = checkpoint(optimized, x, use_reentrant=False)
    names = ops_run(y.sum().backward)
    assert "intel_ext::convolution" in names and "aten::conv2d" not in names
    expected = optimized.stem[0].weight.grad
    optimized.zero_grad()
    with FlopCounterMode(display=False):
        y = checkpoint(optimized, x, use_reentrant=False)
    y.sum().backward()
    assert_same(optimized.stem[0].weight.grad, expected)
