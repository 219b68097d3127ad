"""Things that hold models."""

import gc

import diffusers
import pytest
import torch
import transformers
from language_models import build
from reference import assert_close
from torch import nn

import intel_ext


def text_pipeline():
    words = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcd"])}
    tokenizer = transformers.BertTokenizer(words, model_input_names=["input_ids", "attention_mask"])
    return transformers.pipeline(
        "text-generation", build("llama", vocab_size=8), tokenizer=tokenizer
    )


@pytest.mark.parametrize("verb", [intel_ext.optimize, intel_ext.llm.optimize])
@pytest.mark.parametrize("inplace", [None, True])
def test_a_pipeline_of_transformers_gives_the_same_text(verb, inplace):
    stock, settings = text_pipeline(), {"max_new_tokens": 6, "do_sample": False}
    expected = stock("a b c", **settings)
    fast = verb(stock, inplace=inplace)
    assert type(fast) is type(stock) and fast("a b c", **settings) == expected
    assert intel_ext.explain(fast.model).optimized
    assert fast is stock or fast.model.config is not stock.model.config
    assert (fast is stock) == intel_ext.explain(stock.model).optimized == bool(inplace)


def test_a_pipeline_of_diffusers_gives_the_same_image():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks)
    stock = diffusers.DDIMPipeline(unet.eval(), diffusers.DDIMScheduler())
    fast = intel_ext.optimize(stock)
    assert fast.scheduler is not stock.scheduler and fast.components["unet"] is fast.unet
    assert intel_ext.explain(fast.unet).optimized and not intel_ext.explain(stock.unet).optimized
    images = (
        pipeline(
            generator=torch.Generator().manual_seed(0), num_inference_steps=1, output_type="np"
        )
        for pipeline in (fast, stock)
    )
    assert_close(*(torch.from_numpy(result.images) for result in images))


class Pair(diffusers.DiffusionPipeline):
    def __init__(self):
        self.first, self.second = nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 4)
        self.second.weight, self.layers = self.first[0].weight, [self.first[0]]


def test_what_a_pipelines_models_share_stays_shared():
    stock = Pair()
    fast = intel_ext.optimize(stock)
    assert fast.second.weight is fast.first[0].weight is not stock.second.weight
    assert fast.layers[0] is fast.first[0]


def test_an_optimizer_that_is_left_on_the_original_pipeline_raises():
    stock = Pair()
    optimizer = torch.optim.SGD(stock.first.parameters())
    fast = intel_ext.optimize(stock)
    gc.collect()
    fast.first(torch.ones(4)).sum().backward()
    with pytest.raises(RuntimeError, match="trains nothing"):
        optimizer.step()


def test_a_pipeline_in_shared_memory_is_not_copied():
    stock = Pair()
    stock.second.share_memory()
    with pytest.raises(ValueError, match="in shared memory"):
        intel_ext.optimize(stock)


def test_one_sample_for_several_models_is_refused():
    with pytest.raises(TypeError, match="has several"):
        intel_ext.optimize(pair := Pair(), inplace=True, sample_input=torch.ones(4))
    assert not intel_ext.explain(pair.first).optimized


class Holder:
    def __init__(self):
        self.net = nn.Linear(2, 2)


@pytest.mark.parametrize(
    ("thing", "advice"),
    [(Holder(), "its `.net`"), (nn.Linear(2, 2).forward, "the module whose"), (nn.Linear, "built")],
)
def test_anything_else_gets_an_error_that_says_what_to_pass(thing, advice):
    with pytest.raises(TypeError, match=advice):
        intel_ext.optimize(thing)
