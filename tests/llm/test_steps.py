"""A step of decoding is one program, in any architecture, and leaves the cache as stock does."""

import copy

import pytest
import torch
import transformers
from counts import python_calls
from language_models import PROMPTS, assert_same_text, build, generate
from reference import assert_close

import intel_ext
from intel_ext import _C, llm
from intel_ext.quantization import Dynamic, WeightOnly

pytestmark = pytest.mark.usefixtures("no_grad")

WHOLE = """
    llama qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt2 t5 bart whisper mistral gpt_neox opt
    falcon gptj olmo2 granite starcoder2 cohere marian lfm2 gpt_bigcode mpt xglm
""".split()  # noqa: SIM905
# A custom autograd function, experts in floats, a `with`, and a recurrent state.
SPLIT = ["bloom", "mixtral", "gpt_oss", "m2m_100", "qwen3_next"]


def programs_run(call):
    before = _C.program_counts()[0]
    return call(), _C.program_counts()[0] - before


@pytest.mark.parametrize("kind", WHOLE + SPLIT)
def test_greedy_text_with_padding_is_stocks(kind):
    model = build(kind)
    fast = llm.optimize(model)
    for prompts in (PROMPTS, PROMPTS[:1]):
        ours, programs = programs_run(lambda: generate(fast, prompts))  # noqa: B023
        assert_same_text(ours, generate(model, prompts))
        assert (programs == 10 + model.config.is_encoder_decoder) == (kind in WHOLE)
    assert fast.config._attn_implementation == model.config._attn_implementation


def calls_for_each_token(model):
    """Once the longest text has been seen."""

    def count(tokens):
        return python_calls(lambda: generate(model, tokens=tokens))

    for _ in range(2):
        count(30)  # seeding reads the source of each frame, the first time
    return (count(30) - count(20)) / 10


@pytest.mark.parametrize("config", [None, WeightOnly(4), Dynamic()], ids=repr)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5", "whisper", "gemma3_text"])
def test_pythons_calls_for_a_token_do_not_grow_with_the_layers(kind, config):
    few, many = (llm.optimize(build(kind, n), quantization_config=config) for n in (2, 4))
    assert calls_for_each_token(many) <= calls_for_each_token(few) + 2


@pytest.mark.parametrize("kind", ["llama", "mistral", "t5", "whisper"])
def test_plain_optimize_takes_a_whole_step_with_stocks_cache(kind):
    model = build(kind)
    fast = intel_ext.optimize(model)
    ours, programs = programs_run(lambda: generate(fast))
    assert_same_text(ours, generate(model))
    assert programs == 10 + model.config.is_encoder_decoder


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "t5", "bart"])
def test_beams_give_stocks_text_and_stocks_cache(kind, rows):
    model = build(kind)
    ours, stock = (
        generate(m, PROMPTS[:rows], 14, num_beams=3) for m in (llm.optimize(model), model)
    )
    assert_same_text(ours, stock)
    for our_layer, stock_layer in zip(ours.cache, stock.cache, strict=True):
        for mine, theirs in zip(our_layer, stock_layer, strict=True):
            if theirs is not None and theirs.dim():
                assert mine.is_contiguous()
                assert_close(mine, theirs)
    if model.config.is_encoder_decoder:
        assert {*map(type, ours.cache.cross_attention_cache.layers)} == {transformers.DynamicLayer}


def test_a_window_moves_through_many_rooms():
    model = build("mistral")
    assert_same_text(generate(llm.optimize(model), tokens=150), generate(model, tokens=150))


def test_a_step_that_raises_leaves_the_cache_as_it_was():
    fast = llm.optimize(build("llama"))
    cache = generate(fast, PROMPTS[:1], 3).cache
    twin = copy.deepcopy(cache)
    with pytest.raises(IndexError):
        fast(torch.tensor([[500]]), cache=cache)
    assert torch.equal(*(fast(PROMPTS[:1, :1], cache=c).logits for c in (cache, twin)))


def test_a_hook_sees_the_cache_as_it_does_in_stock_and_may_keep_its_keys():
    def seen(model):
        cache, found = transformers.DynamicCache(config=model.config), []

        def note(module, args, result):
            found.append([layer.get_seq_length() for layer in cache.layers])

        model.model.layers[0].mlp.register_forward_hook(note)
        return found, generate(model, cache=cache)

    model = build("llama")
    (ours, our_text), (stock, stock_text) = seen(llm.optimize(model)), seen(model)
    assert ours == stock
    assert_same_text(our_text, stock_text)


def test_gradients_pass_through_the_cache():
    def gradients(model):
        with torch.enable_grad():
            cache = transformers.DynamicCache(config=model.config)
            for tokens in PROMPTS[:1].split(2, 1):
                logits = model(tokens, cache=cache).logits
            (logits.square().mean() + cache.layers[0].keys.square().mean()).backward()
        return [p.grad for p in model.parameters()]

    model = build("llama")
    for ours, stock in zip(gradients(llm.optimize(model)), gradients(model), strict=True):
        assert_close(ours, stock)


def test_a_cache_from_inference_mode_goes_on_outside_it():
    def logits(model):
        with torch.inference_mode():
            cache = generate(model, PROMPTS[:1], 3).cache
        return model(PROMPTS[:1, :1], cache=cache).logits

    model = build("llama")
    assert_close(logits(llm.optimize(model)), logits(model))


def test_weights_lie_side_by_side_and_their_views_follow():
    model = build("llama", vocab_size=40_000)
    view, lent = model.lm_head.weight.detach()[3], model.model.norm.weight.detach().numpy()
    expected = generate(model)
    assert_same_text(generate(llm.optimize(model, inplace=True)), expected)
    assert view.data_ptr() == model.lm_head.weight[3].data_ptr()
    assert lent.ctypes.data == model.model.norm.weight.data_ptr()
    mlp = model.model.layers[0].mlp
    assert mlp.up_proj.weight.data_ptr() - mlp.gate_proj.weight.data_ptr() == 96 * 64 * 4 + 64
    del model, mlp
    assert view.isfinite().all()


def test_a_window_keeps_no_room_for_a_long_prompt():
    model, prompt = build("mistral"), torch.randint(3, 99, (1, 200))
    cache = transformers.DynamicCache(config=model.config)
    layer, fast = cache.layers[0], llm.optimize(model)
    for tokens in prompt.split([198, 1, 1], 1):
        logits = fast(tokens, cache=cache).logits
    assert_close(logits[:, -1], model(prompt).logits[:, -1])
    keys = vars(layer)["keys"]
    assert layer.get_seq_length() == 200
    assert keys.untyped_storage().nbytes() < 100 * keys[:, :, 0].nbytes


def test_a_weight_moves_unless_a_slice_of_its_storage_is_held():
    model = build("llama", vocab_size=100_000, tie_word_embeddings=False)
    head, table = model.lm_head.weight, model.model.embed_tokens.weight
    held = torch.empty(0).set_(head.untyped_storage()[: head.nbytes]).view(head.shape)
    address = table.untyped_storage().data_ptr()
    llm.optimize(model, inplace=True)
    assert held.data_ptr() == head.data_ptr() and table.data_ptr() != address
