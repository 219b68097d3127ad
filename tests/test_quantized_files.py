"""Saving and loading quantized models, and IPEX's way to make them."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.ao.quantization import MinMaxObserver, PlaceholderObserver, QConfig, QConfigMapping

import intel_ext
from intel_ext import quantization, quantize
from intel_ext.quantization import Dynamic, SmoothQuant, Static, WeightOnly, load, save

pytestmark = pytest.mark.usefixtures("no_grad")
DATA = Path(__file__).parent / "data"


class Net(nn.Module):
    def __init__(self, width=20, stride=1):
        super().__init__()
        self.table = nn.Embedding(30, width)
        self.conv, self.norm = nn.Conv1d(width, 20, 3, stride), nn.BatchNorm1d(20)
        self.mix, self.other = nn.Linear(20, width), nn.Linear(width, width)
        self.head = nn.Linear(width, 30, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("gain", torch.rand(width) + 1, persistent=False)

    def forward(self, tokens):
        x = self.norm(self.conv(self.table(tokens).mT)).relu().mT
        return self.head(self.other(self.mix(x).relu()) * self.gain)


TOKENS = torch.arange(60).view(4, 15) % 30


def calibration(config):
    return [TOKENS] if isinstance(config, Static | SmoothQuant) else None


def skeleton(**sizes):
    with torch.device("meta"):
        return Net(**sizes)


@pytest.fixture
def path(tmp_path):
    save(quantize(Net(), Static(), [TOKENS]), tmp_path / "net.safetensors")
    return tmp_path / "net.safetensors"


@pytest.mark.parametrize("config", [Dynamic(), Static(), SmoothQuant(), WeightOnly(4)], ids=str)
def test_a_file_loads_without_the_float_weights(config, tmp_path):
    small = quantize(Net(), config, calibration(config))
    save(small, tmp_path / "net.safetensors")
    for model in (skeleton(), Net(), quantize(Net(), Dynamic(skip=["*i*", "head"]))):
        loaded = load(model, tmp_path / "net.safetensors")
        assert torch.equal(loaded(TOKENS), small(TOKENS))
        assert intel_ext.explain(loaded).quantized == intel_ext.explain(small).quantized
        assert len(list(loaded.buffers())) == len(list(small.buffers()))  # ties are kept
    assert [file.name for file in tmp_path.iterdir()] == ["net.safetensors"]


@pytest.mark.parametrize("name", ["smoothed", "int4"])
def test_files_of_format_version_1_still_open(name):
    loaded = load(skeleton(), DATA / f"quantized-1-{name}.safetensors")
    expected = load_file(DATA / "quantized-1-results.safetensors")[name]
    # A rounding may fall the other way on another CPU.
    assert torch.dist(loaded(TOKENS), expected) < 2e-3 * expected.norm()


def rewrite(path, edit):
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["intel_ext.quantized"])
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(header, tensors)
    save_file(tensors, path, {"intel_ext.quantized": json.dumps(header)})


@pytest.mark.parametrize("kept", [0, 5, 300, -1])
def test_a_truncated_file_is_refused(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match="truncated"):
        load(Net(), path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda h, t: h.update(version=2), "format version 2.*upgrade"),
        (lambda h, t: h.pop("layers"), "damaged"),
        (lambda h, t: t.pop("mix.weight_scale"), "damaged at layer 'mix'"),
        (lambda h, t: t.pop("conv.input_grid"), "damaged at layer 'conv'"),
        (lambda h, t: h["layers"]["mix"].update(shape=[20, 64]), "damaged at layer 'mix'"),
        (lambda h, t: t["mix.input_grid"].zero_(), "damaged at layer 'mix'"),
        (lambda h, t: t.pop("gain"), "another model: only this one has 'gain'"),
    ],
)
def test_a_newer_or_damaged_file_is_refused(path, edit, message):
    rewrite(path, edit)
    with pytest.raises(ValueError, match=message):
        load(Net(), path)


def test_a_file_for_another_model_is_refused(path):
    for model, reason in (
        (Net(width=24), r"'conv' has a weight of shape \[20, 24, 3\]"),
        (Net(stride=2), "'conv' has another stride"),
        (nn.Linear(2, 2), "no layer 'conv'"),
    ):
        before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        with pytest.raises(ValueError, match=f"for another model.*{reason}"):
            load(model, path)
        assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    save_file({"weight": torch.ones(2)}, path)
    with pytest.raises(ValueError, match="was not written by"):
        load(Net(), path)
    with pytest.raises(FileNotFoundError):
        load(Net(), path.with_name("missing"))


def test_a_tensor_that_no_file_can_hold_is_named(path):
    model = skeleton()
    model.norm.extra = torch.ones(2, device="meta")
    with pytest.raises(ValueError, match=r"'norm\.extra' is on the meta device"):
        load(model, path)


def test_a_failed_save_keeps_the_earlier_file(path):
    earlier = path.read_bytes()
    with pytest.raises(ValueError, match="not quantized"):
        save(Net(), path)
    with pytest.raises(NotImplementedError):
        save(load(Net(), path).to("meta"), path)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        save(load(Net(), path), path.parent / "nowhere" / "net")
    assert path.read_bytes() == earlier and list(path.parent.iterdir()) == [path]


def torch_qconfig(observer):
    return QConfig(activation=observer, weight=MinMaxObserver)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (quantization.default_static_qconfig, Static()),
        (quantization.default_static_qconfig_mapping, Static()),
        (quantization.default_dynamic_qconfig, Dynamic()),
        (quantization.default_dynamic_qconfig_mapping, Dynamic()),
        (quantization.get_smooth_quant_qconfig_mapping(alpha=0.7), SmoothQuant(0.7)),
        (quantization.get_weight_only_quant_qconfig_mapping(), WeightOnly(8, None, False)),
        (
            quantization.get_weight_only_quant_qconfig_mapping(
                weight_dtype=quantization.WoqWeightDtype.INT4,
                lowp_mode=quantization.WoqLowpMode.INT8,
                group_size=64,
            ),
            WeightOnly(4, 64),
        ),
        (torch_qconfig(PlaceholderObserver), Dynamic()),
        (
            QConfigMapping().set_global(torch_qconfig(MinMaxObserver)).set_module_name("mix", None),
            Static("minmax", skip=["mix"]),
        ),
    ],
)
def test_prepare_and_convert_do_what_quantize_does(theirs, ours, inplace):
    model = Net().eval()
    expected, exact = quantize(model, ours, calibration(ours))(TOKENS), model(TOKENS)
    prepared = quantization.prepare(model, theirs, example_inputs=TOKENS, inplace=inplace)
    assert torch.equal(prepared(TOKENS), exact)
    converted = quantization.convert(prepared, inplace=inplace)
    assert torch.equal(converted(TOKENS), expected)
    assert (converted is model) == inplace
    assert not any(module._forward_pre_hooks for module in converted.modules())


def test_a_calibration_can_be_kept(tmp_path):
    model, file = Net(), tmp_path / "summary.json"
    first, second = (quantization.prepare(model, SmoothQuant()) for _ in range(2))
    with pytest.raises(ValueError, match="no calibration"):
        quantization.convert(second)
    first(TOKENS)
    first.save_qconf_summary(qconf_summary=file)
    second.load_qconf_summary(qconf_summary=file)
    assert torch.equal(*(quantization.convert(prepared)(TOKENS) for prepared in (first, second)))

    text = file.read_text()
    for changed, message in (
        (text[:100], "damaged"),
        (text.replace('calibration": 1', 'calibration": 2'), "format version 2"),
        (text.replace('"mix"', '"max"'), "another model"),
    ):
        file.write_text(changed)
        with pytest.raises(ValueError, match=message):
            second.load_qconf_summary(file)
    with pytest.raises(TypeError, match="that prepare"):
        quantization.convert(model)


def test_calibrations_of_format_version_1_still_open():
    prepared = quantization.prepare(Net(), SmoothQuant())
    prepared.load_qconf_summary(DATA / "calibration-1.json")
    stored = load_file(DATA / "quantized-1-smoothed.safetensors")
    mix = quantization.convert(prepared).mix
    assert torch.equal(mix.input_grid, stored["mix.input_grid"])
    assert torch.equal(mix.smoothing, stored["mix.smoothing"])
