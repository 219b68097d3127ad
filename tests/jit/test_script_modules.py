"""A script module stays the same model through `optimize` and `restore`."""

import copy
import gc
import inspect
import weakref

import pytest
import torch
from blocks import runs_our_kernels
from graphs import reloaded
from reference import assert_same
from torch import Tensor, nn

import intel_ext

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def halve(module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (inputs[0] / 2,)


def shift(module, inputs: tuple[Tensor], result: Tensor) -> Tensor:
    return result + module.scale


class Stack(nn.Module):
    offsets: list[Tensor]

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
        self.layers[1].weight = self.layers[0].weight
        self.heads = nn.ModuleDict({"main": nn.Linear(8, 8)})
        self.drop = nn.Dropout()
        self.scale, self.offsets = 2.0, [torch.ones(8)]
        self.register_buffer("calls", torch.zeros(()))
        self.register_forward_pre_hook(halve)
        self.register_forward_hook(shift)

    def forward(self, x):
        self.calls = self.calls + 1
        for layer in self.layers:
            x = layer(x).relu()
        return self.drop(self.heads["main"](x)) * self.scale + self.offsets[0]

    @torch.jit.export
    def embed(self, tokens):
        return self.layers[0](tokens)

    @torch.jit.ignore
    def describe(self):
        return self.scale


def stack():
    torch.manual_seed(0)
    return Stack().eval()


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)).eval()


X = torch.linspace(-1, 1, 32).view(4, 8)
FORMS = {
    "scripted": lambda: torch.jit.script(stack()),
    "loaded": lambda: reloaded(torch.jit.script(stack())),
    "traced": lambda: torch.jit.trace(mlp(), X),
    "frozen": lambda: torch.jit.freeze(torch.jit.script(mlp())),
    "child": lambda: nn.Sequential(torch.jit.script(stack()), nn.Linear(8, 8)),
}


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_it_keeps_its_class_hooks_and_python_attributes(form, inplace):
    stock, model = FORMS[form](), FORMS[form]()
    model.labels = ["cat"]
    optimized = intel_ext.optimize(model, inplace=inplace)
    assert runs_our_kernels(optimized, X)
    assert runs_our_kernels(model, X) == inplace
    assert (optimized.labels is model.labels) == inplace
    twin = copy.deepcopy(optimized)
    assert runs_our_kernels(twin, X)
    for step in (intel_ext.optimize, intel_ext.restore):
        assert list(map(type, optimized.modules())) == list(map(type, stock.modules()))
        assert optimized.labels == ["cat"]
        assert_same((optimized(X), twin(X)), (stock(X), stock(X)))
        optimized, twin = step(optimized), step(twin)
    assert_same((optimized(X), twin(X)), (stock(X), stock(X)))
    assert not runs_our_kernels(optimized, X)
    assert not runs_our_kernels(twin, X)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("form", ["scripted", "loaded"])
def test_later_edits_take_effect_and_outlast_restore(form, inplace):
    stock, model = FORMS[form](), intel_ext.optimize(FORMS[form](), inplace=inplace)
    for script in (stock, model):
        script(X)
        script.scale, script.offsets = 3.0, [torch.zeros(8)]
        script.heads.main.bias = nn.Parameter(torch.ones(8))
        script.train()
    for step in (reloaded, lambda script: script, intel_ext.restore):
        results = []
        for script in (step(stock), step(model)):
            torch.manual_seed(1)
            results.append((script(X), script.embed(X), script.calls))
        assert_same(*results)


def test_children_that_the_user_holds_stay_its_children():
    script = torch.jit.script(stack())
    children, drop = list(script.modules()), script.drop
    for step in (
        lambda: intel_ext.optimize(script, inplace=True),
        lambda: intel_ext.restore(script),
    ):
        step()
        assert all(a is b for a, b in zip(script.modules(), children, strict=True))
        drop.train()
        assert not torch.equal(script(X), script(X))
        drop.eval()
        assert torch.equal(script(X), script(X))


@pytest.mark.parametrize("inplace", [False, True])
def test_containers_and_methods_work_as_before(inplace):
    script = torch.jit.script(stack())
    optimized = intel_ext.optimize(script, inplace=inplace)
    weight = next(optimized.parameters())
    assert optimized.layers[0].weight is weight
    assert optimized.layers[1].weight is weight
    assert (weight is script.layers[0].weight) == inplace
    assert optimized.heads["main"].bias is optimized.heads.main.bias
    assert len(optimized.layers) == 2
    assert list(inspect.signature(optimized.embed).parameters) == ["tokens"]
    optimized.scale = 5.0
    assert optimized.describe() == 5.0


def test_a_method_that_is_defined_later_outlasts_restore():
    script = torch.jit.script(stack())
    optimized = intel_ext.optimize(script)
    optimized.define("def twice(self, x):\n  return self.embed(self.embed(x))\n")
    assert_same(intel_ext.restore(optimized).twice(X), script.embed(script.embed(X)))


def test_a_copy_shares_nothing_that_can_change():
    script = torch.jit.script(stack())
    script.heads.main.weight.data = script.layers[0].weight.data.t()
    script(X).sum().backward()
    expected = script(X)
    optimized = intel_ext.optimize(script)
    assert_same(optimized.heads.main.bias.grad, script.heads.main.bias.grad)
    optimized.layers[0].weight.data.zero_()
    assert not optimized.heads.main.weight.any()
    optimized.offsets[0].zero_()
    optimized.train()(X)
    assert_same(script(X), expected)
    assert script.calls == optimized.calls == 3


def test_a_python_hook_on_a_trace_still_runs():
    traced = FORMS["traced"]()
    traced.register_forward_hook(lambda module, inputs, result: -result)
    assert_same(intel_ext.optimize(traced)(X), -mlp()(X))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("form", ["scripted", "loaded", "traced", "child"])
def test_its_optimizer_goes_on_training_it(form, inplace):
    states = []
    for optimized in (False, True):
        model = FORMS[form]()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        for step in range(3):
            if optimized and step == 1:
                model, optimizer = intel_ext.optimize(model, optimizer, inplace=inplace)
            optimizer.zero_grad()
            model(X).square().mean().backward()
            optimizer.step()
        states.append(dict(model.state_dict()))
    torch.testing.assert_close(*states)


def test_an_optimized_script_can_be_frozen_or_go_into_another():
    script, expected = intel_ext.optimize(torch.jit.script(mlp())), mlp()(X)
    parent = nn.Sequential(script).eval()
    for outer in (torch.jit.freeze(script), torch.jit.script(parent), torch.jit.trace(parent, X)):
        assert_same(reloaded(outer)(X), expected)
        assert runs_our_kernels(outer, X)


def test_a_copy_does_not_keep_the_model_that_was_scripted_alive():
    model = stack()
    weight = weakref.ref(model.heads["main"].weight)
    optimized = intel_ext.optimize(torch.jit.script(model))
    del model
    gc.collect()
    assert weight() is None
    assert optimized.heads["main"].weight.shape == (8, 8)


class Watched(nn.Module):
    """Its norm only gathers statistics. Each pass over dead code takes one more step from it."""

    def __init__(self):
        super().__init__()
        self.norm, self.conv = nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        self.norm(self.conv(x.transpose(1, 2).reshape(x.shape)))[0].mul_(2)
        return x


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_norm_whose_result_is_unused_counts_as_in_stock():
    torch.manual_seed(0)
    x = torch.randn(2, 4, 3, 3)
    stock = torch.jit.trace(Watched(), x, check_trace=False)
    optimized = intel_ext.optimize(stock)
    before = stock.norm.running_mean.clone()
    assert_same(optimized(x + 1), stock(x + 1))
    assert not torch.equal(stock.norm.running_mean, before)
    assert_same(optimized.norm.running_mean, stock.norm.running_mean)
