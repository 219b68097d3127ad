"""`llm.optimize`: transformers' own `generate` gives the text that it gave before."""

import copy
import functools
import pickle

import pytest
import torch
import transformers
from blocks import ops_run
from language_models import PROMPTS, assert_same_text, build, generate
from processes import python
from reference import assert_close

import intel_ext
from intel_ext import llm
from intel_ext.llm.cache import GrowingLayer
from intel_ext.quantization import Dynamic, Static, WeightOnly

pytestmark = pytest.mark.usefixtures("no_grad")


def ops_of_one_step(model):
    cache = generate(model, PROMPTS[:1], 3).cache
    return ops_run(model, PROMPTS[:1, :1], cache=cache)


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "top_k": 20, "num_return_sequences": 2},
        {"num_beams": 3},
        {"tokens": 80},  # which outgrows the cache's first room
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
        {"prompts": PROMPTS[:1].repeat(1, 3), "prompt_lookup_num_tokens": 3},  # which crops it
        {"output_hidden_states": True},
    ],
    ids=lambda settings: list(settings)[-1],
)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral"])
def test_every_way_to_generate_is_stocks(kind, settings):
    model = build(kind)
    assert_same_text(generate(llm.optimize(model), **settings), generate(model, **settings))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_cache_holds_what_stocks_does(dtype):
    ours, stock = GrowingLayer(), transformers.DynamicLayer()
    for count in (3, 1, 1, 70, 2, 0, 1):
        keys, values = torch.randn(2, count, 3, 10).to(dtype), torch.randn(2, 3, 5, count).to(dtype)
        with intel_ext.overrides():  # as during the model's call
            held = [layer.update(keys.transpose(1, 2), values.mT) for layer in (ours, stock)]
        assert all(map(torch.equal, *held))
        assert held[0][0].is_contiguous() == (dtype == torch.float64 or count == 0)
        held = held if count == 2 else None
        for layer in (ours, stock):
            layer.reorder_cache(torch.tensor([1, count % 2]))
        assert held is None or all(map(torch.equal, *held))
    assert len(pickle.dumps(ours)) < 1.1 * len(pickle.dumps(stock))


def test_a_caches_tensors_are_its_readers_own_and_edits_to_them_take_effect():
    def edited(model):
        cache = generate(model, tokens=4).cache
        kept = cache.layers[0].keys
        assert kept.is_contiguous() and kept.untyped_storage().nbytes() == kept.nbytes
        cache.layers[1].values[:, :, -1] = 0
        cache.reorder_cache(torch.tensor([1, 0]))
        return torch.cat([model(PROMPTS[:, -1:], cache=cache).logits for _ in range(3)]), kept

    model = build("llama")
    for ours, stock in zip(edited(llm.optimize(model)), edited(model), strict=True):
        assert_close(ours, stock)


@pytest.mark.parametrize("way", ["register", "patch"])
def test_an_attention_function_that_came_before_us_is_called(way):
    script = f"""
import torch, transformers, intel_ext
from transformers.integrations import sdpa_attention as home
stock = home.sdpa_attention_forward
def steered(module, query, key, value, mask, **settings):
    return stock(module, query, key, 3 * value, mask, **settings)
transformers.AttentionInterface.register("sdpa", steered)
if {way == "patch"}:
    home.sdpa_attention_forward = steered
model = transformers.LlamaForCausalLM(
    transformers.LlamaConfig(vocab_size=120, hidden_size=64, num_hidden_layers=2)
).eval()
with torch.no_grad():
    logits = [m(torch.tensor([[4, 5, 6]])).logits for m in (intel_ext.llm.optimize(model), model)]
print(torch.allclose(*logits, atol=1e-4))
"""
    assert python(script).strip() == "True"


def test_a_streamer_gets_each_token():
    class Collected(list):
        put, end = list.append, list.reverse

    streamer = Collected()
    text = generate(llm.optimize(build("llama")), PROMPTS[:1], streamer=streamer).sequences
    assert torch.equal(torch.cat([t.flatten() for t in reversed(streamer)]), text[0])


def test_a_decoding_step_runs_on_our_kernels_and_copies_no_cache():
    fast = llm.optimize(build("llama"), quantization_config=WeightOnly(4))
    names = ops_of_one_step(fast)
    counts = {"rms_norm": 5, "rotary": 4, "attention": 2, "quantized_layer": 15}
    assert {name: names.count(f"intel_ext::{name}") for name in counts} == counts
    assert "aten::silu" not in names
    assert names.count("aten::cat") == 1  # of the rotary frequencies


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3"])
def test_the_whole_model_is_traced(kind):
    fast = llm.optimize(build(kind), quantization_config=Dynamic())
    report = intel_ext.explain(fast, PROMPTS[:1, :1], cache=generate(fast, PROMPTS[:1], 2).cache)
    assert not report.untraced
    assert sum("add" in group.steps for group in report.fused) == 4


def traced_layers(model):
    """How many decoder layers are traced whole, in a step that passes the root's hook by."""
    cache = generate(build("llama"), PROMPTS[:1], 2).cache
    report = intel_ext.explain(model.model, PROMPTS[:1, :1], cache=cache)
    return 2 - sum(block.name in ("layers.0", "layers.1") for block in report.untraced)


@pytest.mark.parametrize(
    "remake",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        intel_ext.optimize,
        lambda model: intel_ext.quantize(model, Dynamic()),
    ],
    ids=["copy", "pickle", "optimize", "quantize"],
)
def test_what_is_made_of_the_model_is_traced_as_it_is(remake):
    assert traced_layers(remake(llm.optimize(build("llama")))) == 2


def test_plain_optimize_traces_whole_layers_too():
    model = build("llama")
    fast = intel_ext.optimize(model)
    assert_same_text(generate(fast), generate(model))
    assert traced_layers(fast) == 2
    assert b"intel_ext.llm" not in pickle.dumps(fast)


def test_restore_leaves_a_users_wrapper_of_our_hook():
    fast = llm.optimize(build("llama"))
    (ours,) = fast._forward_pre_hooks.values()
    theirs = functools.wraps(ours)(lambda *args: None)
    fast.register_forward_pre_hook(theirs, with_kwargs=True)
    assert list(intel_ext.restore(fast)._forward_pre_hooks.values()) == [theirs]


def test_caches_that_share_memory_do_not_overwrite_one_another():
    model = build("llama")
    fast, steps = llm.optimize(model), [torch.tensor([[token]]) for token in (3, 4, 5)]

    def branches(model):
        cache = generate(model, PROMPTS[:1], 3).cache
        shallow, deep = copy.copy(cache), copy.deepcopy(cache)
        shallow.layers = list(map(copy.copy, cache.layers))
        for step, branch in zip(steps, (cache, shallow, deep), strict=True):
            model(step, cache=branch)
        earlier = cache.layers[0].keys
        cache.crop(-2)
        logits = [model(steps[0], cache=branch).logits for branch in (cache, shallow, deep)]
        return torch.cat(logits), earlier

    for ours, stock in zip(branches(fast), branches(model), strict=True):
        assert_close(ours, stock)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma", "t5"])
@pytest.mark.parametrize(
    "settings",
    [{"quantization_config": WeightOnly()}, {"dtype": torch.bfloat16}],
    ids=["int8", "bf16"],
)
def test_lower_precision_gives_near_logits(kind, settings):
    model = build(kind)
    ours, stock = (
        generate(m, tokens=2).logits[0] for m in (llm.optimize(model, **settings), model)
    )
    assert 0 < torch.dist(ours, stock) < 0.05 * stock.norm()


def test_it_stays_the_same_model(tmp_path):
    model = build("llama")
    fast, expected = llm.optimize(model), generate(model)
    fast.save_pretrained(tmp_path)
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for twin in (pickle.loads(pickle.dumps(fast)), llm.optimize(fast), reloaded):
        assert_same_text(generate(twin), expected)
    with torch.enable_grad():
        for contender in (fast, model):
            contender(PROMPTS[:1], labels=PROMPTS[:1]).loss.backward()
    for ours, stock in zip(fast.parameters(), model.parameters(), strict=True):
        assert_close(ours.grad, stock.grad)
    assert not [name for name in ops_of_one_step(intel_ext.restore(fast)) if "intel_ext" in name]
    assert b"intel_ext" not in pickle.dumps(fast)


@pytest.mark.parametrize("kind", ["gpt2", "gemma", "olmo"])
def test_a_saved_model_loads_into_an_empty_one(kind, tmp_path):
    fast = llm.optimize(build(kind, tie_word_embeddings=True), quantization_config=WeightOnly(4))
    assert fast.get_input_embeddings().weight_levels is fast.lm_head.weight_levels
    intel_ext.quantization.save(fast, tmp_path / "model.safetensors")
    with torch.device("meta"):
        empty = build(kind, tie_word_embeddings=True)
    loaded = llm.optimize(intel_ext.quantization.load(empty, tmp_path / "model.safetensors"))
    assert_same_text(generate(loaded), generate(fast))


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="a model of transformers"):
        llm.optimize(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="Static needs calibration"):
        llm.optimize(build("llama"), quantization_config=Static())
    with pytest.raises(TypeError, match="dtype must be"):
        llm.optimize(build("llama"), "bf16")
