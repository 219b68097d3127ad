"""Quantized models in transformers, PEFT, accelerate, sentence-transformers and ONNX."""

import copy
import json
import pickle

import accelerate
import peft
import pytest
import torch
import transformers
from processes import python, run
from quantizing import quantized, schemes
from safetensors.torch import load_file, save_file
from torch import nn

import intel_ext
from intel_ext import quantize
from intel_ext.nn.quantized import QuantizedModule, QuantizedStack
from intel_ext.quantization import Dynamic, SmoothQuant, Static, WeightOnly, load, save

pytestmark = pytest.mark.usefixtures("no_grad")

SIZES = dict(vocab_size=100, hidden_size=64, intermediate_size=72, num_hidden_layers=2)
SIZES.update(num_attention_heads=4, num_key_value_heads=2, head_dim=16, pad_token_id=0)
# Every expert is used, so that no rounding changes which ones are.
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 3}
CHANGES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {"tie_word_embeddings": False},
    "gemma": {},
    "gpt2": {"n_positions": 32},
    "mixtral": EXPERTS,
    "gpt_oss": EXPERTS,
}
TOKENS = torch.arange(1, 25).view(2, 12)


def model_of(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | CHANGES[kind] | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def error(actual, expected):
    actual, expected = (m(TOKENS)[0].float() for m in (actual, expected))
    return float(torch.dist(actual, expected) / expected.norm())


@pytest.mark.parametrize("config", [WeightOnly(4), Dynamic(), SmoothQuant()], ids=str)
@pytest.mark.parametrize("kind", CHANGES)
def test_save_pretrained_gives_the_same_model_back(kind, config, tmp_path):
    small = quantized(model_of(kind), config, TOKENS)
    pickle.loads(pickle.dumps(small)).save_pretrained(tmp_path, max_shard_size="40KB")
    again, report = type(small).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert schemes(again) == schemes(small) and error(again, small) == 0
    assert len(list(again.buffers())) == len(list(small.buffers()))
    again.tie_weights()
    assert error(again, small) == 0
    assert error(transformers.AutoModel.from_pretrained(tmp_path), small.base_model) == 0
    narrow = type(small).from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert narrow(TOKENS).logits.dtype == torch.bfloat16 and error(narrow, small) < 0.05


@pytest.mark.parametrize("config", [WeightOnly(4), Dynamic(skip=["*.0.mlp"])], ids=str)
@pytest.mark.parametrize("kind", CHANGES)
def test_from_pretrained_quantizes_as_quantize_does(kind, config, tmp_path, monkeypatch):
    model = model_of(kind)
    model.save_pretrained(tmp_path)
    expected, held = quantize(model, config), []

    def note(self, **keywords):
        held.append(sum(p.untyped_storage().nbytes() for p in self.parameters() if not p.is_meta))
        transformers.PreTrainedModel.tie_weights(self, **keywords)

    monkeypatch.setattr(type(model), "tie_weights", note)
    small = type(model).from_pretrained(tmp_path, quantization_config=config)
    assert schemes(small) == schemes(expected) and error(small, expected) == 0
    assert 0 < held[-1] < sum(p.nbytes for p in model.parameters()) * 0.6


def test_a_head_that_the_checkpoint_lacks_stays_in_floats(tmp_path):
    model_of("llama").save_pretrained(tmp_path)
    load_classifier = transformers.AutoModelForSequenceClassification.from_pretrained
    assert type(load_classifier(tmp_path, quantization_config=WeightOnly()).score) is nn.Linear
    with pytest.raises(ValueError, match="needs calibration"):
        load_classifier(tmp_path, quantization_config=Static())


def test_a_saved_model_needs_our_import_in_either_order(tmp_path):
    quantize(model_of("llama"), WeightOnly()).save_pretrained(tmp_path)
    script = f"""
from transformers import LlamaForCausalLM as Model
for keywords in ({{}}, dict(ignore_mismatched_sizes=True), dict(experts_implementation="eager")):
    try:
        Model.from_pretrained({str(tmp_path)!r}, **keywords)
        print("loaded")
    except (RuntimeError, ValueError) as error:
        print("import intel_ext" in str(error))
import intel_ext
print(Model.from_pretrained({str(tmp_path)!r}).lm_head.scheme)
"""
    assert python(script).splitlines() == ["True", "True", "False", "int8 weight"]
    first = "import sys, intel_ext\nassert 'transformers' not in sys.modules\n"
    assert run("-c", first + script).stdout.splitlines() == ["loaded"] * 3 + ["int8 weight"]


def test_a_folder_that_is_damaged_or_of_another_model_is_refused(tmp_path):
    small = quantize(model_of("llama"), WeightOnly())
    small.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"another model.*gate_proj"):
        type(small).from_pretrained(tmp_path, intermediate_size=80)
    file, state = tmp_path / "model.safetensors", load_file(tmp_path / "model.safetensors")
    state = {key: tensor.clone() for key, tensor in state.items()}
    state["model.layers.1.mlp.up_proj.weight"][999] += 1
    save_file(state, file)
    with pytest.raises(ValueError, match=r"1\.mlp\.up_proj.*checksum"):
        type(small).from_pretrained(tmp_path)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match="truncated"):
        type(small).from_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["version"] += 1
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="upgrade intel_ext"):
        type(small).from_pretrained(tmp_path)


@pytest.mark.parametrize("config", [WeightOnly(), Dynamic(), WeightOnly(skip=["lm_head"])], ids=str)
@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma"])
def test_the_vocabulary_can_grow(kind, config, tmp_path):
    small = quantize(model_of(kind, vocab_size=4100), config)
    before = small(TOKENS).logits
    small.resize_token_embeddings(4130)
    after = small(TOKENS).logits
    assert after.shape[-1] == 4130 and small(torch.tensor([[4129]])).logits.isfinite().all()
    assert torch.dist(after[..., :4100], before) < 0.02 * before.norm()
    small.save_pretrained(tmp_path)
    assert error(type(small).from_pretrained(tmp_path), small) == 0


def test_a_sentence_transformer_is_saved_unless_a_layer_would_be_lost(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    words = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b"])}
    transformers.BertTokenizer(words).save_pretrained(tmp_path / "float")
    transformers.BertModel(transformers.BertConfig(**SIZES)).save_pretrained(tmp_path / "float")
    model = SentenceTransformer(str(tmp_path / "float"))
    small = quantize(model, Dynamic())
    small.save(str(tmp_path / "small"))
    again = SentenceTransformer(str(tmp_path / "small"))
    assert schemes(again) == schemes(small)
    assert again.encode(["a b a"]) == pytest.approx(small.encode(["a b a"]), abs=1e-6)
    with pytest.raises(RuntimeError, match=r"use intel_ext\.quantization\.save"):
        quantize(model.append(Dense(64, 8)), Dynamic()).save(str(tmp_path / "other"))
    assert not (tmp_path / "other").exists()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("config", [WeightOnly(), Dynamic(), Static("minmax")], ids=str)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_lora_gets_the_float_models_gradients_and_is_saved(kind, config, tmp_path):
    model, targets = model_of(kind), ["c_attn"] if kind == "gpt2" else ["q_proj", "v_proj"]
    settings = peft.LoraConfig(target_modules=targets, init_lora_weights=False, lora_alpha=1)
    stock = peft.get_peft_model(copy.deepcopy(model), settings).eval()
    quantized(stock, config, TOKENS).save_pretrained(tmp_path)
    ours = peft.PeftModel.from_pretrained(
        quantized(model, config, TOKENS), tmp_path, is_trainable=True
    )
    gradients = []
    for adapted in (stock, ours.eval()):
        with torch.enable_grad():
            adapted(TOKENS, labels=TOKENS).loss.backward()
        found = [p.grad.flatten() for p in adapted.parameters() if p.requires_grad]
        gradients.append(torch.cat(found))
    assert torch.dist(*gradients) < 0.12 * gradients[0].norm()
    with pytest.raises(RuntimeError, match="cannot be written to"):
        ours.merge_and_unload()


def test_a_quantized_head_that_is_to_be_trained_is_refused():
    config = transformers.BertConfig(**SIZES)
    small = quantize(transformers.BertForSequenceClassification(config), WeightOnly())
    adapted = peft.get_peft_model(small, peft.LoraConfig(task_type="SEQ_CLS")).train()
    with torch.enable_grad(), pytest.raises(RuntimeError, match="cannot be trained"):
        adapted(TOKENS)


def test_accelerates_hooks_work_before_and_after(tmp_path):
    model, calls = model_of("llama"), []

    class Counting(accelerate.hooks.ModelHook):
        def pre_forward(self, module, *args):
            calls.append(type(module))
            return args, {}

    accelerate.hooks.add_hook_to_module(model.model.layers[0].mlp.up_proj, Counting())
    small = quantize(model, WeightOnly())
    expected = small(TOKENS).logits
    assert len(calls) == 1 and issubclass(calls[0], QuantizedModule)
    for offload in (
        lambda m: accelerate.cpu_offload(m, "cpu", offload_buffers=True),
        lambda m: accelerate.disk_offload(m, tmp_path, "cpu", offload_buffers=True),
        lambda m: accelerate.dispatch_model(m, {"": "cpu"}, force_hooks=True),
    ):
        hooked = offload(quantize(model, WeightOnly()))
        for _ in range(2):
            torch.testing.assert_close(hooked(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_experts_are_quantized_and_run_as_one_product(kind, inplace, tmp_path):
    model = model_of(kind)
    for name, parameter in model.named_parameters():
        parameter.normal_(0, 0.1) if "experts" in name else None
    small = quantize(copy.deepcopy(model), WeightOnly(), inplace=inplace)
    assert sum(isinstance(m, QuantizedStack) for m in small.modules()) == 4
    assert all(p.dim() < 3 for p in small.parameters())
    assert 0 < error(small, model) < 0.02
    with torch.profiler.profile() as profile:
        small(TOKENS)
    assert sum(e.name == "intel_ext::quantized_experts" for e in profile.events()) == 4
    save(small, tmp_path / "file")
    with torch.device("meta"):
        empty = model_of(kind)
    for twin in (load(empty, tmp_path / "file"), copy.deepcopy(small), intel_ext.restore(small)):
        assert error(twin, small) < 1e-4


@pytest.mark.parametrize("config", [Dynamic(), Static(), WeightOnly(4)], ids=str)
def test_onnx_gets_the_rounded_weights_in_floats(config, tmp_path):
    import onnxruntime

    model = nn.Sequential(nn.Conv1d(4, 20, 4, padding=(2,)), nn.ReLU(), nn.Linear(8, 9)).eval()
    x = torch.randn(3, 4, 7)
    small = quantized(model, config, x)
    torch.onnx.export(small, (x,), tmp_path / "model.onnx", input_names=["x"], verbose=False)
    onnxruntime.disable_telemetry_events()
    (result,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    assert torch.dist(torch.from_numpy(result), small(x)) < 0.02 * small(x).norm()


@pytest.mark.parametrize("config", [Dynamic(), WeightOnly()], ids=str)
def test_a_masked_language_model_can_be_tied_again(config):
    small = quantize(transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)), config)
    before = small(TOKENS).logits
    small.tie_weights()
    assert torch.equal(small(TOKENS).logits, before)


def test_a_part_of_a_saved_model_loads_under_its_own_class(tmp_path):
    sizes = {"text_config": SIZES, "vision_config": SIZES | {"image_size": 32}}
    small = quantize(transformers.CLIPModel(transformers.CLIPConfig(**sizes)), WeightOnly())
    small.save_pretrained(tmp_path / "clip")
    assert (
        error(transformers.CLIPTextModel.from_pretrained(tmp_path / "clip"), small.text_model)
        < 1e-5
    )

    sizes = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 100}
    small = quantize(
        transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes)), WeightOnly()
    )
    small.save_pretrained(tmp_path / "bart")
    head = transformers.BartForCausalLM.from_pretrained(tmp_path / "bart").lm_head
    assert torch.equal(head.weight_levels, small.lm_head.weight_levels)


def test_a_saved_folder_serves_as_a_config_and_a_state_dict_but_not_with_a_gap(tmp_path):
    small, other = (quantize(model_of("mixtral"), WeightOnly(4)) for _ in range(2))
    small.save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    assert transformers.AutoModelForCausalLM.from_config(config)(TOKENS).logits.isfinite().all()
    state = {k: t.clone() for k, t in load_file(tmp_path / "model.safetensors").items()}
    other.load_state_dict(state)
    assert error(other, small) == 0
    del state["model.layers.1.self_attn.q_proj.weight"]
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks .*1\.self_attn\.q_proj"):
        type(small).from_pretrained(tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (
            "llama",
            {"target_modules": ["q_proj"], "trainable_token_indices": [3]},
            "trainable tokens",
        ),
        ("mixtral", {"target_modules": "all-linear"}, "quantized experts"),
    ],
)
def test_an_adapter_that_would_load_in_part_is_refused(kind, settings, message, tmp_path):
    peft.get_peft_model(model_of(kind), peft.LoraConfig(**settings)).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match=message):
        peft.PeftModel.from_pretrained(quantize(model_of(kind), WeightOnly()), tmp_path)
