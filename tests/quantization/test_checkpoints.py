"""GPTQ and AWQ checkpoints.

AutoGPTQ 0.7.1 and AutoAWQ 0.2.9 wrote the folders. Beside each are the float32 logits of a model
with the weights that the tool's own layers give.
"""

import copy
import json
import shutil

import pytest
import torch
from paths import DATA
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import intel_ext
from intel_ext.nn.quantized import QuantizedLayer
from intel_ext.quantization import WeightOnly, load, save

pytestmark = pytest.mark.usefixtures("no_grad")

FOLDERS = DATA / "checkpoints"
NAMES = ["gptq", "gptq-act-order", "gptq-8", "awq"]
TOKENS = torch.arange(24)[None]


def error(model, name):
    expected = load_file(FOLDERS / name / "logits.safetensors")["logits"]
    return float(torch.dist(model(TOKENS).logits.float(), expected) / expected.norm())


def float_model(name):
    config = AutoConfig.from_pretrained(FOLDERS / name)
    del config.quantization_config
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def state_of(name):
    return load_file(FOLDERS / name / "model.safetensors")


@pytest.mark.parametrize("name", NAMES)
def test_from_pretrained_reads_a_checkpoint_and_saves_it_as_ours(name, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(FOLDERS / name, dtype=torch.float32)
    assert sum(isinstance(m, QuantizedLayer) for m in model.modules()) == 7
    assert error(model, name) < (1e-3 if name == "gptq-8" else 0.03)
    model.save_pretrained(tmp_path)
    save(model, tmp_path / "file")
    for again in (
        type(model).from_pretrained(tmp_path),
        load(float_model(name), tmp_path / "file"),
    ):
        assert torch.equal(again(TOKENS).logits, model(TOKENS).logits)
    assert error(AutoModelForCausalLM.from_pretrained(FOLDERS / name), name) < 0.03


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_ipexs_argument_keeps_every_level_and_scale(name, inplace, target):
    settings = json.loads((FOLDERS / name / "config.json").read_text())["quantization_config"]
    exact = WeightOnly(4, round_inputs=False)
    for checkpoint in (state_of(name), (state_of(name), settings)):
        model = intel_ext.llm.optimize(
            float_model(name),
            quantization_config=exact,
            inplace=inplace,
            low_precision_checkpoint=checkpoint,
        )
        assert error(model, name) < 2e-5
    layer, x = model.model.layers[0].mlp.down_proj, torch.randn(3, 96)
    torch.testing.assert_close(layer(x), x @ (layer.weight + 0).T)
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(layer(x.requires_grad_()).sum(), x)
    torch.testing.assert_close(gradient[0], layer.weight.sum(0))


LAYER = "model.layers.0.mlp.up_proj"
FAULTS = [
    ("gptq", {"bits": 3}, {}, "GPTQ with 3 bits"),
    ("gptq", {"checkpoint_format": "marlin"}, {}, "'marlin' layout"),
    ("awq", {"version": "gemv"}, {}, "'gemv' layout"),
    ("awq", {}, {"model.layers.0.mlp.act.scales": lambda _: torch.ones(96)}, "scaled activation"),
    ("gptq", {}, {f"{LAYER}.qweight": lambda t: t[:, :48]}, "up_proj.*are not 64 inputs by 96"),
    ("gptq", {}, {f"{LAYER}.qzeros": None}, "up_proj.*lacks 'qzeros'"),
    ("gptq", {}, {f"{LAYER}.scales": lambda t: t / 0}, "up_proj.*not finite"),
    ("gptq", {}, {f"{LAYER}.g_idx": lambda t: t * 9}, "up_proj.*g_idx"),
    ("gptq-act-order", {}, {f"{LAYER}.g_idx": None}, "lacks 'g_idx'"),
    ("awq", {}, {"model.layers.0.input_layernorm.weight": None}, "lacks.*input_layernorm"),
    ("gptq-8", {}, {f"{LAYER}.qzeros": lambda t: t - 1}, "asymmetric"),
]


@pytest.mark.parametrize(("name", "changes", "edits", "message"), FAULTS)
def test_a_form_that_cannot_be_read_is_named(name, changes, edits, message, tmp_path):
    state, config = state_of(name), json.loads((FOLDERS / name / "config.json").read_text())
    config["quantization_config"] |= changes
    for key, edit in edits.items():
        old = state.pop(key, None)
        state |= {key: edit(old).contiguous()} if edit else {}
    save_file(state, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(tmp_path)

    model = float_model(name)
    before = copy.deepcopy(model.state_dict())
    checkpoint = state, config["quantization_config"]
    with pytest.raises(ValueError, match=message):
        intel_ext.llm.optimize(model, inplace=True, low_precision_checkpoint=checkpoint)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_file_that_is_cut_short_or_of_floats_is_refused(tmp_path):
    folder = shutil.copytree(FOLDERS / "awq", tmp_path / "awq")
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match="truncated"):
        AutoModelForCausalLM.from_pretrained(folder)
    model = float_model("awq")
    with pytest.raises(ValueError, match="no 'qweight'"):
        intel_ext.llm.optimize(model, low_precision_checkpoint=model.state_dict())
