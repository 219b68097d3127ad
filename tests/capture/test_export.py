"""torch.export in both directions, and ONNX."""

import copy

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from blocks import block, conv, image, net, ops_run, randomize, runs_our_kernels, steps
from graphs import agree, bert, resnet50
from paths import ROOT
from patterns import GROUPS, MODULES
from processes import run
from reference import assert_same
from torch import nn

import intel_ext

pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]
both_forms = pytest.mark.parametrize("core", [False, True], ids=["as exported", "core aten"])


def export(model, *inputs, core, **settings):
    program = torch.export.export(model, tuple(x.clone() for x in inputs), **settings)
    table = torch.export.default_decompositions()
    table.pop(torch.ops.aten.col2im.default)  # it is a Core ATen op, yet decomposed by default
    return program.run_decompositions(table) if core else program


@pytest.mark.parametrize("strict", [False, True])
def test_an_optimized_model_exports_stock_ops(strict):
    model, x = net(), image()
    program = export(intel_ext.optimize(model, sample_input=x), x, core=False, strict=strict)
    assert not [node for node in program.graph.nodes if "intel_ext" in str(node.target)]
    assert list(program.state_dict) == list(export(model, x, core=False, strict=strict).state_dict)
    agree(program.module(), model, x, calls=1)
    assert not runs_our_kernels(program.module(), x)


@pytest.mark.parametrize("strict", [False, True])
def test_an_optimized_program_exports_again(strict):
    model, x = net(), image()
    optimized = intel_ext.optimize(export(model, x, core=False))
    again = export(optimized, x, core=False, strict=strict)
    assert not [node for node in again.graph.nodes if "intel_ext" in str(node.target)]
    agree(again.module(), model, x, calls=1)
    assert runs_our_kernels(optimized, x)


@both_forms
def test_a_loaded_program_with_symbolic_sizes(tmp_path, core):
    model, free = net(), torch.export.Dim.DYNAMIC
    program = export(model, image(), core=core, dynamic_shapes=[{0: free, 2: free}])
    torch.export.save(program, tmp_path / "net.pt2")
    optimized = intel_ext.optimize(torch.export.load(tmp_path / "net.pt2"))
    assert steps(optimized) == [
        "conv2d+batch_norm+relu",
        "conv2d+batch_norm+add+leaky_relu",
        "linear",
    ]
    for x in (image(), image(5, 8, 11, 5)):
        agree(optimized, model, x, calls=2)
        assert runs_our_kernels(optimized, x)
    with pytest.raises((AssertionError, RuntimeError), match=r"(?i)guard|expected"):
        optimized(image(2, 8, 6, 9))


def test_a_program_stays_an_ordinary_module():
    model, other, x = net(), net(), image()
    program = export(model, x, core=False)
    optimized = intel_ext.optimize(program)
    assert intel_ext.explain(optimized, x).difference < 2e-5
    duplicate = copy.deepcopy(optimized)
    optimized.load_state_dict(other.state_dict())
    agree(optimized, other, x)
    for unchanged in (duplicate, program.module()):
        agree(unchanged, model, x)
    assert runs_our_kernels(duplicate, x)
    assert not runs_our_kernels(copy.deepcopy(intel_ext.restore(optimized)), x)


@both_forms
@pytest.mark.parametrize("make", [resnet50, bert])
def test_real_models(make, core):
    model, x, _ = make()
    optimized = intel_ext.optimize(export(model, x, core=core))
    agree(optimized, model, x, calls=1)
    assert not {"aten::convolution", "aten::batch_norm", "aten::gelu"} & set(ops_run(optimized, x))
    assert steps(optimized).count(
        "linear+add" if make is bert else "conv2d+batch_norm+add+relu"
    ) in (4, 16)


@both_forms
@pytest.mark.parametrize("forward", [forward for forward, _ in GROUPS])
def test_only_valid_groups_are_fused(forward, core):
    model, x = block(forward, other=nn.BatchNorm2d(8)), image()
    program = export(model, x, core=core)
    agree(intel_ext.optimize(program), program.module(), x, calls=1)


@pytest.mark.parametrize(("activation", "name"), MODULES[:-1])
def test_every_activation(activation, name):
    model, x = nn.Sequential(conv(), activation).eval(), image()
    optimized = intel_ext.optimize(export(model, x, core=False))
    assert steps(optimized) == [f"conv2d+{name}"]
    agree(optimized, model, x, calls=1)


aten = torch.ops.aten


@both_forms
@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: torch.addmm(s.fc.bias, x[0, 0], s.fc.weight.t(), beta=2, alpha=3),
        lambda s, x: torch.addmm(x[0, 0], x[0, 1], s.fc.weight.t()),
        lambda s, x: x[0, 0] @ s.fc.weight,
        lambda s, x: s.fc(x.reshape(-1, 5)).view(4, 24, 5),
        lambda s, x: aten.elu(s.a(x), 0.5, 2.0, 3.0),
        lambda s, x: F.max_pool2d(s.a(x), 2, return_indices=True),
        lambda s, x: F.max_pool2d(s.a(x), 3, 2, 1, ceil_mode=True),
        lambda s, x: F.avg_pool2d(s.a(x), 3, padding=1, count_include_pad=False),
        lambda s, x: s.a(x).mean(1, dtype=torch.double),
        lambda s, x: F.conv_transpose2d(x, s.a.weight, None, 2, 1, 1, 1, 2).relu(),
        lambda s, x: F.conv1d(x[0].transpose(0, 1), s.a.weight[..., 0], dilation=2).tanh(),
    ],
)
def test_an_op_that_is_taken_over_honours_all_its_arguments(forward, core):
    program = export(block(forward, fc=nn.Linear(5, 5)), image(), core=core)
    agree(intel_ext.optimize(program), program.module(), image(), calls=1)


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bag = conv(), nn.EmbeddingBag(10, 5)
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x, *, extra):
        y = self.conv(x).relu()
        self.total.add_(y.mean((0, 2, 3)))
        gradient = aten.convolution_backward(
            y, x, self.conv.weight, [8], [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [True] * 3
        )[0]
        return {
            "gradient": gradient + self.total[:, None, None],
            "bag": self.bag(extra["indices"]),
            "spectrum": torch.fft.rfft(y).abs(),
            "folded": F.fold(y.flatten(2), (7, 6), 2),
            "scattered": y.masked_scatter(x > 0, x),
        }


@both_forms
def test_other_ops_buffers_and_mutation_run_unchanged(core):
    x, keywords = image(), {"extra": {"indices": torch.randint(10, (3, 4))}}
    program = export(randomize(Unusual()), x, core=core, kwargs=keywords)
    optimized, stock = intel_ext.optimize(program), program.module()
    for _ in range(3):
        assert_same(optimized(x, **keywords), stock(x, **keywords))
    assert_same(optimized.total, stock.total)
    names = set(ops_run(optimized, x, **keywords))
    unusual = {"convolution_backward", "_fft_r2c", "col2im", "masked_scatter"}
    assert {"intel_ext::convolution", *(f"aten::{name}" for name in unusual)} <= names
    assert any(name.startswith("aten::_embedding_bag") for name in names)


def test_the_table_of_aten_ops_is_current():
    result = run(ROOT / "docs/make_aten_table.py")
    assert result.stdout == (ROOT / "docs/aten-ops.md").read_text(), "run `make docs`"


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.filterwarnings("ignore")
def test_onnx_has_standard_operators_and_the_same_answers(tmp_path, dynamo):
    model, x = net(), image()
    torch.onnx.export(
        intel_ext.optimize(model, sample_input=x), (x,), tmp_path / "net.onnx", dynamo=dynamo
    )
    nodes = onnx.load(tmp_path / "net.onnx").graph.node
    assert {node.domain for node in nodes} == {""}
    assert [node.op_type for node in nodes].count("Conv") == 2
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    (result,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_same(torch.from_numpy(result), model(x))
