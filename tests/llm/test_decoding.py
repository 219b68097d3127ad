"""The lean loop, and its ways to choose a token, give what transformers' own give."""

import math

import pytest
import torch
import transformers
from blocks import ops_run
from hypothesis import given
from hypothesis import strategies as st
from language_models import PROMPTS, build, generate
from reference import assert_close
from transformers.generation import logits_process

from intel_ext import _C, llm
from intel_ext.llm.processors import quickened

pytestmark = pytest.mark.usefixtures("no_grad")


@st.composite
def scores(draw):
    torch.manual_seed(draw(st.integers(0, 2**31)))
    values = torch.randn(draw(st.integers(1, 3)), draw(st.sampled_from([1, 5, 33, 700, 5000])))
    values *= draw(st.sampled_from([0.01, 1, 4, 60]))
    values = values.to(draw(st.sampled_from([torch.float32, torch.bfloat16]))).float()  # with ties
    values[:, 1:][torch.rand(values[:, 1:].shape) < draw(st.sampled_from([0, 0.9]))] = -math.inf
    return values


@given(scores(), st.integers(1, 60))
def test_top_k_and_the_likeliest_are_stocks(values, k):
    assert torch.equal(_C.keep_top_k(values, k), logits_process.TopKLogitsWarper(k)(None, values))
    assert _C.likeliest(values) == values.argmax(-1).tolist()


@given(scores(), st.sampled_from([0.0, 0.31, 0.9, 0.999]))
def test_top_p_is_stocks_but_for_the_rounding_of_a_sum(values, p):
    warpers = [logits_process.TopPLogitsWarper(min(1, max(0, p + s))) for s in (-2e-6, 0, 2e-6)]
    ours = quickened(transformers.LogitsProcessorList(warpers[1:2]))(None, values)
    narrow, wide = warpers[0](None, values), warpers[2](None, values)
    assert ((narrow <= ours) & (ours <= wide)).all()
    assert ((ours == values) | (ours == -math.inf)).all()
    has_ties = any(len(row.unique()) < len(row) for row in (r[r.isfinite()] for r in values))
    assert has_ties or _C.drop_unlikely(values, 1 - p) is not None


@given(scores(), st.sampled_from([0.5, 1.1, 3.0]), st.integers(1, 40), st.booleans())
def test_the_repetition_penalty_is_stocks(values, penalty, length, is_beyond):
    earlier = torch.randint(values.shape[1], (len(values), length))
    earlier[0, 0] += is_beyond * values.shape[1]  # a token that the model reads and never writes
    stock = logits_process.RepetitionPenaltyLogitsProcessor(penalty)
    ours = quickened(transformers.LogitsProcessorList([stock]))(earlier, values)
    assert torch.equal(ours, stock(earlier, values))
    assert (_C.penalize(values, earlier, penalty) is None) == is_beyond


@given(scores(), st.integers(0, 700))
def test_a_seed_gives_stocks_draws_and_leaves_the_generator_as_stock_does(values, earlier):
    ours, stock = torch.Generator().manual_seed(earlier), torch.Generator().manual_seed(earlier)
    for generator in (ours, stock):
        torch.rand(earlier, generator=generator)
    expected = torch.multinomial(values.softmax(-1), 1, generator=stock)
    assert _C.draw_tokens(values, ours) == expected[:, 0].tolist()
    assert torch.equal(ours.get_state(), stock.get_state())


class Penalty(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.index_add(1, input_ids[0, -1:], torch.full((len(scores), 1), -3.0))


class Until(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **keywords):
        return input_ids[:, -1] % 7 == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "top_k": 0},
        {"do_sample": True, "top_p": 0.8, "top_k": 0, "repetition_penalty": 1.3},
        {"do_sample": True, "temperature": 0.7, "top_p": 0.95, "top_k": 9, "min_p": 0.02},
        {"do_sample": True, "num_beams": 2, "top_p": 0.99, "top_k": 20},
        {"eos_token_id": list(range(20, 50))},
        {"eos_token_id": list(range(20, 90)), "min_new_tokens": 4},
        {"eos_token_id": list(range(20, 90)), "min_length": 8},
        {"suppress_tokens": [*range(60), 999], "begin_suppress_tokens": list(range(60, 100))},
        {"logits_processor": [Penalty()], "no_repeat_ngram_size": 2},
        {"stopping_criteria": [Until()]},
        {"stopping_criteria": [Until()], "eos_token_id": 119},
        {"prefill_chunk_size": 2},
    ],
    ids=lambda settings: "+".join(settings),
)
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_the_loop_gives_stocks_text_scores_and_random_state(kind, settings):
    model = build(kind)
    results = [
        (generate(m, output_scores=True, **settings), torch.get_rng_state())
        for m in (llm.optimize(model), model)
    ]
    (ours, our_state), (stock, stock_state) = results
    assert torch.equal(ours.sequences, stock.sequences) and torch.equal(our_state, stock_state)
    assert type(ours) is type(stock) and ours.keys() == stock.keys()
    our_scores, stock_scores = torch.stack(ours.scores), torch.stack(stock.scores)
    assert torch.equal(our_scores.isinf(), stock_scores.isinf())
    assert_close(our_scores.nan_to_num(neginf=0), stock_scores.nan_to_num(neginf=0))


def ops_of(model):
    settings = {"do_sample": True, "top_p": 0.9, "top_k": 50, "repetition_penalty": 1.2}
    return set(ops_run(generate, model, tokens=3, **settings))


def test_sampling_sorts_nothing_and_other_models_keep_stocks_loop():
    model, dear = build("llama"), {"aten::sort", "aten::topk", "aten::exponential_"}
    fast = llm.optimize(model)
    ops_of(fast)  # which checks our draws against stock's, once
    assert not ops_of(fast) & dear
    assert ops_of(model) >= dear


def test_scores_that_are_not_numbers_raise_as_in_stock():
    fast = llm.optimize(build("llama"))
    fast.lm_head.weight[5, 0] = math.nan
    with pytest.raises(RuntimeError, match="probability tensor"):
        generate(fast, do_sample=True, top_p=0.9)
    assert generate(fast, PROMPTS[:1], 1).sequences[0, -1] == 5


def test_a_processor_that_writes_in_place_leaves_the_logits_as_in_stock():
    def lower(input_ids, scores):
        return scores.sub_(100)

    model, settings = build("llama"), {"min_new_tokens": 1, "eos_token_id": 2}
    ours, stock = (
        generate(m, logits_processor=[lower], **settings) for m in (llm.optimize(model), model)
    )
    assert_close(torch.stack(ours.logits), torch.stack(stock.logits))


def test_a_model_that_is_no_module_keeps_stocks_loop():
    llm.optimize(model := build("llama"))

    class Wrapper:
        _sample = transformers.GenerationMixin._sample

        def __getattr__(self, name):
            if name == "_forward_pre_hooks":
                raise AttributeError(name)
            return getattr(model, name)

        __call__ = staticmethod(model)

    def loop(model, input_ids, logits_processor, stopping_criteria, generation_config, **state):
        return Wrapper()._sample(
            input_ids, logits_processor, stopping_criteria, generation_config, **state
        )

    assert torch.equal(generate(model, custom_generate=loop).sequences, generate(model).sequences)


def test_a_limit_that_changes_on_the_way_is_obeyed():
    limit = transformers.MaxLengthCriteria(99)

    def shorten(input_ids, scores):
        limit.max_length = 8
        return scores

    fast, settings = llm.optimize(build("llama")), {"stopping_criteria": [limit]}
    assert generate(fast, logits_processor=[shorten], **settings).sequences.shape[1] == 8
