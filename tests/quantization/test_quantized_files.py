"""Saving and loading quantized models, and IPEX's way to make them."""

import copy
import errno
import json
import os
import resource
import stat
import warnings
from collections import OrderedDict, defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from paths import DATA
from quantizing import quantized
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization import MinMaxObserver, PlaceholderObserver, QConfig, QConfigMapping

import intel_ext
from intel_ext import quantization, quantize
from intel_ext.quantization import Dynamic, SmoothQuant, Static, WeightOnly, load, save

pytestmark = pytest.mark.usefixtures("no_grad")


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


def skeleton(**sizes):
    with torch.device("meta"):
        return Net(**sizes)


@pytest.fixture
def path(tmp_path):
    save(quantize(Net(), Static(), [TOKENS]), tmp_path / "net.safetensors")
    return tmp_path / "net.safetensors"


@pytest.mark.parametrize("config", [Dynamic(), Static(), SmoothQuant(), WeightOnly(4)], ids=str)
def test_a_file_loads_without_the_float_weights(config, tmp_path):
    small = quantized(Net(), config, TOKENS)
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
        metadata = file.metadata()
    header = json.loads(metadata["intel_ext.quantized"])
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(header, tensors)
    save_file(tensors, path, metadata | {"intel_ext.quantized": json.dumps(header)})


@pytest.mark.parametrize("kept", [0, 5, 300, -1])
def test_a_truncated_file_is_refused(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match="truncated"):
        load(Net(), path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda h, t: h.update(version=4), "format version 4.*upgrade"),
        (lambda h, t: h.update(version="1"), "'version' is '1'"),
        (lambda h, t: t["mix.weight_scale"][-1].zero_(), "'mix'.*weight_scale is not positive"),
        (lambda h, t: t["mix.weight_levels"][-1].zero_(), "'mix'.*weight_levels is blank"),
        (lambda h, t: h.pop("layers"), "damaged"),
        (lambda h, t: t.pop("mix.weight_scale"), "damaged at layer 'mix'"),
        (lambda h, t: t.pop("conv.input_grid"), "damaged at layer 'conv'"),
        (lambda h, t: h["layers"]["mix"].update(shape=[20, 64]), "damaged at layer 'mix'"),
        (lambda h, t: t["mix.input_grid"].zero_(), "damaged at layer 'mix'"),
        (lambda h, t: t.pop("gain"), "another model: only this one has 'gain'"),
    ],
)
def test_a_newer_file_or_a_damaged_one_without_checksums_is_refused(path, edit, message):
    path.write_bytes((DATA / "quantized-1-smoothed.safetensors").read_bytes())
    rewrite(path, edit)
    with pytest.raises(ValueError, match=message):
        load(Net(), path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda h, t: t["norm.bias"].add_(1), "'norm.bias' fails its checksum"),
        (lambda h, t: t.update(gain=t["gain"].view(torch.int32)), "'gain' fails its checksum"),
        (lambda h, t: t.pop("mix.bias"), "'mix.bias' is missing"),
        (lambda h, t: h["layers"]["mix"].update(factor=2), "metadata .* fails its checksum"),
        (lambda h, t: h.update(version=1), "metadata .* fails its checksum"),
    ],
)
def test_a_changed_tensor_or_setting_is_named(path, edit, message):
    rewrite(path, edit)
    with pytest.raises(ValueError, match=message):
        load(Net(), path)


def test_no_flipped_bit_goes_unnoticed(path):
    whole, model = path.read_bytes(), skeleton()
    for place in range(0, len(whole), 53):
        changed = bytearray(whole)
        changed[place] ^= 1 << place % 8
        path.write_bytes(changed)
        with pytest.raises(ValueError, match="load: "):
            load(model, path)


def test_other_kinds_of_file_are_called_what_they_are(path):
    for zipped in (True, False):
        torch.save(Net().state_dict(), path, _use_new_zipfile_serialization=zipped)
        with pytest.raises(ValueError, match=r"read it with torch\.load"):
            load(Net(), path)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="Git LFS pointer"):
        load(Net(), path)


class Stateful(Net):
    def __init__(self, state=None):
        super().__init__()
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def every_kind_of_state():
    tensor = torch.arange(6.0).view(2, 3)
    return {
        "scalars": [None, True, 2**70, 0.1, -float("inf"), 1j, "é", b"\0\xff"],
        (1, "key"): OrderedDict(b={1}, a=frozenset()),
        3: (torch.Size([2]), torch.bfloat16, torch.device("cpu")),
        "tensors": [tensor, tensor.t(), nn.Parameter(tensor), torch.tensor(True), tensor[:0]],
        "numpy": [np.arange(3, dtype=np.int16)[::-1], np.float64(0.5), np.array(2)],
    }


def test_extra_state_comes_back_as_it_was(path):
    save(quantize(nn.Sequential(Stateful(every_kind_of_state())), Dynamic()), path)
    with torch.device("meta"):
        empty = nn.Sequential(Stateful(torch.ones(1)))
    assert repr(load(empty, path)[0].state) == repr(every_kind_of_state())
    assert empty[0].state.is_meta
    with pytest.raises(ValueError, match=r"only it has '0\._extra_state'"):
        load(nn.Sequential(Net()), path)


def test_extra_state_that_a_file_lacks_is_named(path):
    with pytest.raises(ValueError, match="only this one has '_extra_state'"):
        load(Stateful(), path)
    with pytest.warns(UserWarning, match="version 1.*keeps its own '_extra_state'"):
        assert load(Stateful(5), DATA / "quantized-1-int4.safetensors").state == 5


def test_state_that_no_file_can_hold_is_refused_by_its_key(path):
    earlier, cycle = path.read_bytes(), []
    cycle.append(cycle)
    small = quantize(Stateful(), Dynamic())
    for state, message in (
        ({"a": [1, Path()]}, r"_extra_state\['a'\]\[1\] is a PosixPath"),
        (defaultdict(list), "_extra_state is a defaultdict"),
        (cycle, "_extra_state contains itself"),
        (torch.eye(2).to_sparse(), "_extra_state.* is no plain dense tensor"),
        (torch.ones(1, dtype=torch.complex128), "_extra_state.* is torch.complex128"),
    ):
        small.state = state
        with pytest.raises((TypeError, ValueError), match=message):
            save(small, path)
    small.register_state_dict_post_hook(lambda module, state, *rest: state.update(steps=3))
    with pytest.raises(ValueError, match="'steps' is no parameter"):
        save(small, path)
    assert path.read_bytes() == earlier


def test_files_of_format_version_2_still_open():
    loaded = load(Stateful(), DATA / "quantized-2.safetensors")
    expected = loaded.state.pop("result")
    assert torch.dist(loaded(TOKENS), expected) < 2e-3 * expected.norm()
    assert repr(loaded.state) == repr(every_kind_of_state())


def test_a_file_for_another_model_is_refused(path):
    shared, reflecting = Net(), Net()
    shared.other, reflecting.conv.padding_mode = shared.mix, "reflect"
    for model, reason in (
        (shared, "shares 'other'"),
        (reflecting, "'conv' has another stride, padding"),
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
    with pytest.raises(ValueError, match="is on the meta device"):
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
        (
            quantization.get_weight_only_quant_qconfig_mapping(
                weight_dtype=torch.quint4x2, lowp_mode=quantization.WoqLowpMode.BF16
            ),
            WeightOnly(4, None, False),
        ),
        (torch_qconfig(PlaceholderObserver), WeightOnly(8, None, False)),
        (torch_qconfig(PlaceholderObserver.with_args(is_dynamic=True)), Dynamic()),
        (ao.per_channel_dynamic_qconfig, Dynamic()),
        (ao.get_default_qconfig("qnnpack"), Static()),
        (ao.default_qconfig, Static("minmax")),
        (QConfigMapping().set_global(Dynamic()).set_module_name("mix", None), Dynamic(skip="mix")),
        (
            QConfigMapping().set_global(torch_qconfig(MinMaxObserver)).set_module_name("mix", None),
            Static("minmax", skip=["mix"]),
        ),
    ],
)
def test_prepare_and_convert_do_what_quantize_does(theirs, ours, inplace):
    model = Net().eval()
    expected, exact = quantized(model, ours, TOKENS)(TOKENS), model(TOKENS)
    prepared = quantization.prepare(model, theirs, example_inputs=TOKENS, inplace=inplace)
    assert torch.equal(prepared(TOKENS), exact)
    converted = quantization.convert(prepared, inplace=inplace)
    assert torch.equal(converted(TOKENS), expected)
    assert (converted is model) == inplace
    assert not any(module._forward_pre_hooks for module in converted.modules())


def mapping():
    return QConfigMapping().set_global(ao.default_qconfig)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        (ao.float16_dynamic_qconfig, "activation asks for torch.float16"),
        (ao.float16_static_qconfig, "activation asks for torch.float16"),
        (ao.float_qparams_weight_only_qconfig, "for embeddings"),
        (ao.float_qparams_weight_only_qconfig_4bit, "weight asks for torch.quint4x2"),
        (ao.default_qat_qconfig, "is a FakeQuantize"),
        (ao.default_weight_only_qconfig, "activation is a Identity"),
        (QConfig(MinMaxObserver, None), "weight is a NoneType"),
        (QConfig(PlaceholderObserver, PlaceholderObserver), "weight asks for torch.float32"),
        (torch_qconfig(MinMaxObserver.with_args(dtype=torch.qint32)), "torch.qint32"),
        (torch_qconfig(MinMaxObserver.with_args(quant_min=0, quant_max=15)), "levels 0 to 15"),
        (torch_qconfig(ao.default_fixed_qparams_range_0to1_observer), "FixedQParams"),
        (torch_qconfig(ao.PerChannelMinMaxObserver), "one observed range"),
        (QConfigMapping(), "no global QConfig"),
        (mapping().set_object_type(nn.Linear, None), "rules by object_type"),
        (mapping().set_module_name_object_type_order("", nn.Linear, 0, None), "type_order"),
        (mapping().set_module_name("mix", ao.default_dynamic_qconfig), "'mix' has a qconfig"),
    ],
)
def test_a_qconfig_that_asks_for_something_else_is_refused(theirs, message):
    with pytest.raises(ValueError, match=message):
        quantization.prepare(Net(), theirs)


def test_ipexs_arguments_that_ask_for_other_widths_are_refused():
    with pytest.raises(ValueError, match="weight_dtype must be"):
        quantization.get_weight_only_quant_qconfig_mapping(weight_dtype=2)
    half = PlaceholderObserver(dtype=torch.float16)
    with pytest.raises(ValueError, match=r"act_observer asks for torch\.float16"):
        quantization.get_smooth_quant_qconfig_mapping(act_observer=half)
    smooth = quantization.get_smooth_quant_qconfig_mapping(wei_observer=MinMaxObserver)
    assert smooth == SmoothQuant()


def test_a_module_whose_qconfig_is_none_stays_in_floats():
    model = Net()
    model.mix.qconfig = None
    small = quantization.convert(quantization.prepare(model, ao.default_dynamic_qconfig))
    assert [q.name for q in intel_ext.explain(small).quantized] == ["other", "head"]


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


def prepared(depth=2, config=quantization.default_static_qconfig, width=8):
    layers = [nn.Linear(width, width) for _ in range(depth)]
    return quantization.prepare(nn.Sequential(*layers), config)


def calibrated(**settings):
    model = prepared(**settings)
    model(torch.randn(4, model[0].in_features))
    return model


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"depth": 1}, "another model.*lacks '1'"),
        ({"depth": 3}, "another model.*'2' is not calibrated here"),
        ({"width": 9}, "layer '0' has 9 'means', for 8"),
        ({"config": Static(skip="1")}, "another skip: it lacks '1'"),
        ({"config": Static("minmax")}, "another config.*minmax"),
        ({"config": SmoothQuant()}, "another config.*alpha"),
        ({"config": Dynamic()}, "another config"),
    ],
)
def test_the_calibration_of_another_model_or_config_is_refused(saved, message, tmp_path):
    calibrated(**saved).save_qconf_summary(tmp_path / "file")
    with pytest.raises(ValueError, match=message):
        prepared().load_qconf_summary(tmp_path / "file")


def test_a_layer_that_was_never_called_is_told_from_one_that_was_missing(tmp_path):
    model, file = Net(), tmp_path / "file"
    model.spare = nn.Linear(4, 4)
    first, second = (quantization.prepare(model, SmoothQuant()) for _ in range(2))
    first(TOKENS)
    first.save_qconf_summary(file)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        second.load_qconf_summary(file)
    assert type(quantization.convert(second).spare) is nn.Linear
    with pytest.warns(UserWarning, match="lacks 'spare', which will stay in floats"):
        second.load_qconf_summary(DATA / "calibration-1.json")
    with pytest.raises(ValueError, match="layer 'mix' has 'smoothing'"):
        quantization.prepare(Net(), Static()).load_qconf_summary(DATA / "calibration-1.json")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('calibration": 1', 'calibration": "1"', "must be the number 1, but is '1'"),
        ('"intel_ext.calibration"', '"version"', "no key 'intel_ext.calibration'"),
        ('"layers": {', '"layers": {,', "line 3 column 13"),
        ('"other": {', '"mix": {', "'mix' comes 2 times"),
        ('"means"', '"mean"', "keys of layer 'conv'.*'mean'"),
        ("138.0", '"138"', "item 1 of 'grid' of layer 'conv' must be a finite number"),
        ("138.0", "138.5", "'grid' of layer 'conv' must be"),
        ("0.023032594472169876", "1e-60", "'grid' of layer 'conv' must be a positive scale"),
        ("0.22218844294548035", "NaN", "item 0 of 'means' of layer 'conv'"),
        ('"smoothing": null', '"smoothing": []', "'smoothing' of layer 'conv' must be 20 positive"),
    ],
)
def test_an_edited_calibration_is_refused_by_line_or_key(old, new, message, tmp_path):
    (tmp_path / "file").write_text((DATA / "calibration-1.json").read_text().replace(old, new, 1))
    with pytest.raises(ValueError, match=message):
        quantization.prepare(Net(), SmoothQuant()).load_qconf_summary(tmp_path / "file")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_calibration_that_windows_saved_reads_the_same(encoding, tmp_path):
    clean, file, model = DATA / "calibration-1.json", tmp_path / "file", Net()
    file.write_text(clean.read_text(), encoding, newline="\r\n")
    results = []
    for source in (clean, file):
        twin = quantization.prepare(model, SmoothQuant())
        twin.load_qconf_summary(source)
        results.append(quantization.convert(twin)(TOKENS))
    assert torch.equal(*results)


@pytest.fixture(params=["model", "calibration"])
def write(request):
    """Writes one kind of file to a path."""
    model = calibrated()
    small = quantization.convert(model)
    umask = os.umask(0o022)
    yield (lambda path: save(small, path)) if request.param == "model" else model.save_qconf_summary
    os.umask(umask)


def test_a_full_disk_leaves_the_earlier_file(write, tmp_path):
    file, limits = tmp_path / "file", resource.getrlimit(resource.RLIMIT_FSIZE)
    file.write_text("earlier")
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError) as failure:
            write(file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (failure.value.errno, failure.value.filename) == (errno.EFBIG, str(file))
    assert file.read_text() == "earlier" and list(tmp_path.iterdir()) == [file]


def test_a_save_keeps_links_and_permissions(write, tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    link.symlink_to("file")
    write(link)
    assert stat.S_IMODE(file.stat().st_mode) == 0o644
    file.write_text("earlier")
    file.chmod(0o660)
    owner = (1234, 4321) if os.geteuid() == 0 else (os.geteuid(), file.stat().st_gid)
    os.chown(file, *owner)
    write(link)
    after = file.stat()
    assert link.is_symlink() and after.st_size > 100
    assert (stat.S_IMODE(after.st_mode), after.st_uid, after.st_gid) == (0o660, *owner)


def test_what_is_no_regular_file_is_never_replaced(write, tmp_path):
    pipe, file = tmp_path / "pipe", tmp_path / "file"
    os.mkfifo(pipe)
    with pytest.raises(IsADirectoryError):
        write(tmp_path)
    with pytest.raises(OSError, match="pipe"):
        write(pipe)  # which nobody reads
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(pipe), write(file)
        assert len(reader.read()) == file.stat().st_size
    assert pipe.is_fifo()


def layer(inputs=128, outputs=16):
    return nn.Sequential(nn.Linear(inputs, outputs, bias=False))


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ((layer(), WeightOnly(8, 96)), (layer(), WeightOnly(8, 64)), "group_size=96, but.* 64"),
        ((layer(), WeightOnly(8, 32, False)), (layer(), WeightOnly()), "rounding='none'"),
        ((layer(100), Dynamic()), (layer(), Dynamic()), r"weight_shape=\[16, 100\]"),
        ((layer(128, 9), WeightOnly()), (layer(), WeightOnly()), r"weight_shape=\[9, 128\]"),
        ((layer(), SmoothQuant()), (layer(), Static()), "scheme='smoothed int8'"),
    ],
)
def test_a_state_dict_of_other_settings_is_refused(source, target, message, tmp_path):
    source, target = (
        quantized(model, config, torch.randn(4, 128)) for model, config in (source, target)
    )
    before = copy.deepcopy(target.state_dict())
    save_file(source.state_dict(), tmp_path / "file")
    with pytest.raises(RuntimeError, match=rf"0\._extra_state has {message}"):
        target.load_state_dict(load_file(tmp_path / "file"), strict=False)
    torch.testing.assert_close(target.state_dict(), before, rtol=0, atol=0)


def test_a_float_or_cast_state_dict_is_refused():
    model = layer()
    small = quantize(model, Dynamic())
    state = small.state_dict()
    for other, message in (
        (model.state_dict(), "0.weight is for a float layer"),
        (state | {"0.weight_scale": state["0.weight_scale"].half()}, "cast to torch.float16"),
        (state | {"0._extra_state": state["0._extra_state"] * 0}, "0._extra_state is damaged"),
    ):
        with pytest.raises(RuntimeError, match=message):
            small.load_state_dict(other, strict=False)


def test_a_state_dict_brings_its_error_and_with_assign_its_dtype():
    source, target = quantize(layer().bfloat16(), Dynamic()), quantize(layer(), Dynamic())
    target.load_state_dict(source.state_dict(), assign=True)
    x = torch.randn(4, 128).bfloat16()
    torch.testing.assert_close(target(x), source(x), rtol=0, atol=0)
    assert intel_ext.explain(target).quantized == intel_ext.explain(source).quantized


@pytest.mark.parametrize(
    ("name", "config"), [("dynamic", Dynamic()), ("grouped", WeightOnly(8, 96))]
)
def test_state_dicts_without_settings_still_load(name, config, recwarn):
    stored = torch.load(DATA / "quantized-state-0.1.0.pt")[name]
    small = quantize(nn.Sequential(nn.Linear(128, 8)), config)
    small.load_state_dict(stored["state"])
    result = small(torch.linspace(-1, 1, 256).view(2, 128))
    assert torch.dist(result, stored["result"]) < 2e-3 * result.norm()
    assert any("several group sizes" in str(w.message) for w in recwarn) == (name == "grouped")


def bert():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    return transformers.BertModel(
        transformers.BertConfig(vocab_size=30, num_hidden_layers=1, **sizes)
    )


def test_a_model_of_which_only_a_part_was_quantized_keeps_its_saved_weights(tmp_path):
    model = bert()
    model.save_pretrained(tmp_path)
    earlier = (tmp_path / "model.safetensors").read_bytes()
    quantize(model.encoder, Dynamic(), inplace=True)
    with pytest.raises(RuntimeError, match="a quantized model cannot be written"):
        model.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == earlier


def test_only_the_methods_that_publish_a_quantized_layer_refuse():
    class Published(nn.Sequential):
        def save_pretrained(self):
            return "written"

        save = push_to_hub = save_pretrained

    class Plain(nn.Sequential):
        def save(self):
            return "written"

    model = Plain(Published(nn.Linear(8, 8)), Published(nn.Linear(8, 8)))
    small = quantize(model, Dynamic(skip="1"))
    assert small.save() == small[1].save_pretrained() == "written"
    for method in (small[0].save, small[0].save_pretrained, small[0].push_to_hub):
        with pytest.raises(RuntimeError, match="a quantized model cannot be written"):
            method()


def test_a_state_dicts_shapes_do_not_depend_on_the_weights():
    """Or it could not be filled in place, as torch.distributed.checkpoint does."""
    models = [intel_ext.quantize(nn.Linear(64, 16), WeightOnly(4)) for _ in range(12)]
    assert len({model.state_dict()["_extra_state"].shape for model in models}) == 1
