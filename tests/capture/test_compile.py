"""torch.compile, with our backend and with the default one, and graph_mode."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from blocks import block, conv, image, net, ops_run, runs_our_kernels
from graphs import agree, bert, resnet50
from patterns import GROUPS
from processes import python
from reference import assert_same, rms_error
from torch import nn

import intel_ext

pytestmark = pytest.mark.usefixtures("no_grad")

WAYS = {
    "backend": lambda model: torch.compile(model, backend="intel_ext", fullgraph=True),
    "dynamic": lambda model: torch.compile(model, backend="intel_ext", dynamic=True),
    "optimized": lambda model: torch.compile(
        intel_ext.optimize(model), backend="intel_ext", fullgraph=True
    ),
    "graph_mode": lambda model: intel_ext.optimize(model, graph_mode=True),
}


def is_wholly_fused(compiled, x):
    compiled(x)  # compiling runs stock ops, on fake tensors
    names = set(ops_run(compiled, x))
    return "intel_ext::convolution" in names and not names & {
        "aten::batch_norm",
        "aten::add_",
        "aten::relu",
    }


@pytest.mark.parametrize("way", WAYS)
def test_whole_graphs_are_fused_for_any_shape(way):
    model = net()
    compiled = WAYS[way](model)
    for x in (image(), image(3, 8, 9, 7), image(4, 8, 11, 12)):
        agree(compiled, model, x, calls=2)
        assert is_wholly_fused(compiled, x)


@pytest.mark.parametrize("make", [resnet50, bert])
@pytest.mark.parametrize("way", ["backend", "graph_mode"])
def test_real_models(make, way):
    model, x, _ = make()
    compiled = WAYS[way](model)
    agree(compiled, model, x, calls=1)
    assert runs_our_kernels(compiled, x)


@pytest.mark.parametrize("forward", [forward for forward, _ in GROUPS])
def test_only_valid_groups_are_fused(forward):
    model = block(forward, other=nn.BatchNorm2d(8))
    agree(WAYS["backend"](model), model, image(), calls=1)


def with_a_break(self, x):
    y = F.relu(self.bn(self.a(x)))
    if y.sum().item() > 0:
        y = y.view(2, 8, 6, 5)
    return F.relu(self.b(y) + x)


@pytest.mark.parametrize("optimized", [False, True])
def test_graph_breaks(optimized):
    model = block(with_a_break)
    start = intel_ext.optimize(model) if optimized else model
    for compiled in (torch.compile(start, backend="intel_ext"), WAYS["graph_mode"](model)):
        agree(compiled, model, image())
        assert is_wholly_fused(compiled, image())


@pytest.mark.parametrize("way", ["backend", "graph_mode"])
def test_edits_and_gradients(way):
    model, x = net(), image()
    compiled = WAYS[way](pickle.loads(pickle.dumps(model)))
    compiled(x)
    for contender in (model, compiled):
        contender.body.conv.weight.data.mul_(2)
        contender.body.act.negative_slope = 0.7
    agree(compiled, model, x, calls=1)
    with torch.enable_grad():
        assert_same(
            *(torch.autograd.grad(m(x).sum(), m.body.conv.weight) for m in (compiled, model))
        )


def test_graph_mode_survives_pickling_and_is_explained():
    optimized = pickle.loads(pickle.dumps(WAYS["graph_mode"](net())))
    assert is_wholly_fused(optimized, image())
    assert len(intel_ext.explain(optimized, image()).fused) == 3


@pytest.mark.parametrize("backend", ["intel_ext", "inductor"])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_an_optimized_model_keeps_its_kernels_and_dtype(backend, dtype):
    model, x = net(), image(16, 8, 9, 9)
    compiled = torch.compile(
        intel_ext.optimize(model, dtype=dtype), backend=backend, fullgraph=True
    )
    result = compiled(x)
    assert runs_our_kernels(compiled, x)
    if dtype is None:
        assert_same(result, model(x))
    else:
        with torch.autocast("cpu", dtype):
            autocast = model(x)
        assert result.dtype == torch.float32
        assert 1e-6 < rms_error(result, model(x)) < 1.25 * rms_error(autocast, model(x))


def test_a_bare_sequential_keeps_its_kernels_under_another_backend():
    model, x = nn.Sequential(conv(), nn.ReLU(), conv()), image()
    compiled = torch.compile(intel_ext.optimize(model), backend="aot_eager", fullgraph=True)
    agree(compiled, model, x, calls=1)
    assert runs_our_kernels(compiled, x)


def test_the_backend_needs_no_import():
    script = """
import sys, torch
compiled = torch.compile(torch.nn.Linear(3, 3), backend="intel_ext")
print(list(compiled(torch.ones(2, 3)).shape), "intel_ext" in sys.modules)
"""
    assert python(script).strip() == "[2, 3] True"


def test_the_backend_refuses_settings_that_it_would_ignore():
    with pytest.raises(Exception, match="takes no mode"):
        torch.compile(net(), backend="intel_ext", mode="max-autotune")(image())


@pytest.mark.parametrize("path", ["", "stem", "body.bn"])
def test_graph_mode_notices_hooks(path):
    model, x = net(), image()
    compiled = WAYS["graph_mode"](model)
    agree(compiled, model, x, calls=1)
    for register, hook in (
        (nn.Module.register_forward_hook, lambda module, inputs, result: -result),
        (nn.Module.register_forward_pre_hook, lambda module, inputs: 2 * inputs[0]),
    ):
        handles = [register(m.get_submodule(path), hook) for m in (model, compiled)]
        agree(compiled, model, x, calls=1)
        for handle in handles:
            handle.remove()
        agree(compiled, model, x, calls=1)
