"""A quantized layer stays its float class, keeps a subclass's code, and passes gradients on."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from quantizing import error, quantized
from torch import nn

import intel_ext
from intel_ext import quantize
from intel_ext.nn.quantized import QuantizedLayer
from intel_ext.quantization import Dynamic, SmoothQuant, Static, WeightOnly, load, save


class Scaled(nn.Linear):
    def forward(self, x, scale=None):
        y = super().forward(x)
        return y if scale is None else y * scale


class Switched(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self._steps = []

    def forward(self, x):
        y = F.linear(x, self.weight, self.bias)
        for step in self._steps:
            y = step(y)
        return y


class Helped(nn.Linear):
    negates = False

    def finish(self, y):
        return -y if self.negates else y

    def forward(self, x):
        return self.finish(super().forward(x))


class Shifted(nn.Linear):
    offset = 0

    def forward(self, x):
        return super().forward(x) + self.offset


class Inherited(Scaled):
    def forward(self, x):
        return super().forward(x)


class Transposing(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Colliding(Helped):
    factor = 3


USES = {
    Scaled: lambda layer, x: layer(x, scale=0.5),
    Switched: lambda layer, x: layer._steps.append(torch.tanh) or layer(x),
    Helped: lambda layer, x: setattr(layer, "negates", True) or layer(x),
    Shifted: lambda layer, x: setattr(layer, "offset", 2) or layer(x),
    Inherited: lambda layer, x: Scaled.forward(layer, x, 3),
    Transposing: lambda layer, x: layer(x),
    Colliding: lambda layer, x: layer(x) * layer.factor,
}


@pytest.mark.parametrize("config", [Dynamic(), WeightOnly(), Static()], ids=str)
@pytest.mark.parametrize("cls", USES)
def test_a_subclass_keeps_its_arguments_and_switches(cls, config, tmp_path, no_grad):
    model, x = nn.Sequential(cls(64, 16), nn.Linear(16, 16)), torch.randn(8, 64)
    small = quantized(model, config, x)
    is_quantized = cls is not Colliding and not isinstance(config, Static)
    assert isinstance(small[0], cls) and isinstance(small[0], QuantizedLayer) == is_quantized
    save(small, tmp_path / "file")
    twins = (
        small,
        copy.deepcopy(small),
        pickle.loads(pickle.dumps(small)),
        load(model, tmp_path / "file"),
    )
    expected = USES[cls](copy.deepcopy(model)[0], x)
    for twin in twins:
        twin[0](x)
        with torch.profiler.profile() as profile:
            assert error(USES[cls](twin[0], x), expected) < 0.03
        assert any("quantized_layer" in e.name for e in profile.events()) == is_quantized
    assert not getattr(model[0], "_steps", ())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.parametrize("config", [Dynamic(), WeightOnly(4)], ids=str)
def test_a_nested_input_gives_each_pieces_rows(config, layout, no_grad):
    small = quantize(nn.Sequential(nn.Linear(40, 40), nn.ReLU()), config)
    pieces = [torch.randn(n, 2, 40) for n in (3, 0, 5)]
    nested = torch.nested.nested_tensor(pieces, layout=layout)
    for result, piece in zip((small(nested) + nested).unbind(), pieces, strict=True):
        torch.testing.assert_close(result, small(piece) + piece)


@pytest.mark.parametrize("config", [Dynamic(), WeightOnly(4)], ids=str)
def test_an_assigned_weight_is_rounded_and_takes_effect(config, no_grad):
    first, second, x = nn.Linear(40, 9, False), nn.Linear(40, 9, False), torch.randn(3, 40)
    small = quantize(first, config)
    small(x), small(x)
    small.weight = second.weight
    assert torch.equal(small(x), quantize(second, config)(x))


class Block(nn.Module):
    def __init__(self, layer, norm):
        super().__init__()
        self.a, self.b, self.c, self.norm = layer(), layer(), layer(), norm

    def forward(self, x):
        h = self.norm(self.a(x)).tanh()
        return F.gelu(self.c(self.b(h).sigmoid()) + h)


@pytest.mark.parametrize("config", [Dynamic(), WeightOnly(), Static(), SmoothQuant()], ids=str)
@pytest.mark.parametrize("axes", [0, 2])
def test_gradients_pass_through_to_inputs_and_norms(config, axes):
    if axes:
        block, x = (
            Block(lambda: nn.Conv2d(16, 16, 3, 1, 1), nn.BatchNorm2d(16)),
            torch.randn(2, 16, 5, 16),
        )
    else:
        block, x = Block(lambda: nn.Linear(16, 16), nn.BatchNorm1d(16)), torch.randn(30, 16)
    model = nn.Sequential(block, nn.Linear(16, 16)).eval()
    small, found = quantized(model, config, x), []
    for m in (small, model):
        points = x.clone().requires_grad_(), m[0].norm.weight
        first = torch.autograd.grad(m(points[0]).square().sum(), points, create_graph=True)
        found.append((*first, *torch.autograd.grad(first[0].square().sum(), points[0])))
    assert all(error(*pair) < 0.06 for pair in zip(*found, strict=True))


@pytest.mark.parametrize("way", ["compile", "export", "lower"])
def test_captured_graphs_fuse_quantized_layers(way, no_grad):
    block = Block(lambda: nn.Conv2d(16, 16, 3, 1, 1), nn.BatchNorm2d(16))
    model, x = nn.Sequential(block, nn.Linear(5, 9), nn.ReLU()).eval(), torch.randn(2, 16, 6, 5)
    small = quantize(model, Static(), [x])
    if way == "compile":
        captured = torch.compile(small, backend="intel_ext", fullgraph=True)
    else:
        program = torch.export.export(small, (x,))
        captured = (
            intel_ext.lower(program).module() if way == "lower" else intel_ext.optimize(program)
        )
    captured(x)
    with torch.profiler.profile() as profile:
        result = captured(x)
    names = [e.name for e in profile.events()]
    assert not [
        n for n in names if any(s in n for s in ("norm", "tanh", "gelu", "relu", "sigmoid"))
    ]
    assert error(result, small(x)) < 0.01 and result.stride() == small(x).stride()
