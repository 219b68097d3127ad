"""The less common names of IPEX's scripts."""

import logging

import pytest
import torch
import torch.nn.functional as F
from language_models import PROMPTS, build, generate
from reference import assert_close
from torch import nn

import intel_ext as ipex
from intel_ext.capture.runner import runner_of
from intel_ext.llm import functional, modules

pytestmark = pytest.mark.usefixtures("no_grad")
BF16, INT4 = torch.bfloat16, ipex.quantization.WeightOnly(4)


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((BF16, INT4, True), {}),
        ((None, BF16, True, "cpu", INT4), {}),
        ((BF16, True, "cpu", INT4), {}),
        ((None,), {"dtype": BF16, "inplace": True, "quantization_config": INT4}),
    ],
)
def test_llm_optimize_takes_each_order_of_arguments(args, kwargs):
    model = build("llama")
    assert ipex.llm.optimize(model, *args, **kwargs) is model
    assert (runner_of(model).options.dtype, model.lm_head.scheme) == (BF16, "int4 weight")


def test_llm_optimize_with_an_optimizer_leaves_the_model_training():
    model = build("llama").train()
    optimizer = torch.optim.SGD(model.parameters())
    assert ipex.llm.optimize(model, optimizer, BF16) == (model, optimizer) and model.training


def test_a_model_generates_by_the_one_that_it_was_given():
    model = build("llama")
    fast = ipex.llm.optimize(model, quantization_config=INT4)
    assert ipex._set_optimized_model_for_generation(model, optimized_model=fast) is model
    assert torch.equal(*(generate(m, PROMPTS).logits[0] for m in (model, fast)))


def test_on_device_ends_with_its_block_even_after_an_error():
    with pytest.raises(KeyError), ipex.OnDevice(dtype=BF16, device="meta"):
        inside = nn.Linear(2, 2).weight
        raise KeyError
    assert (inside.is_meta, inside.dtype, torch.ones(1).dtype) == (True, BF16, torch.float32)
    assert torch.ones(1).is_cpu


def test_a_switch_that_means_nothing_says_so_unless_the_level_hides_it(caplog):
    for level in (logging.ERROR, logging.NOTSET):
        ipex.set_logging_level(level)
        ipex._C.disable_jit_linear_repack()
    assert caplog.text.count("disable_jit_linear_repack() means nothing") == 1


def test_merged_tables_load_under_ipexs_keys():
    holder = nn.ModuleDict({"bags": ipex.nn.MergedEmbeddingBag([nn.EmbeddingBag(3, 2)])})
    holder.load_state_dict({"bags.weights.0": (table := torch.randn(3, 2))})
    assert torch.equal(holder.bags[0].weight, table)


def test_the_blocks_for_language_models_compute_their_formulas():
    a, b, (x, y, z), (w, s) = (
        nn.Linear(8, 8),
        nn.Linear(8, 8),
        torch.randn(3, 4, 8),
        torch.randn(2, 8),
    )
    rms = x * (x.square().mean(-1, True) + 1e-6).rsqrt() * w
    for ours, expected in [
        (modules.LinearSilu(a)(x), F.silu(a(x))),
        (modules.LinearRelu(a)(x), a(x).relu()),
        (modules.LinearGelu(a)(x), F.gelu(a(x))),
        (modules.LinearNewGelu(a)(x), F.gelu(a(x), approximate="tanh")),
        (modules.LinearMul(a)(x, y), a(x) * y),
        (modules.LinearSiluMul(a)(x, y), F.silu(a(x)) * y),
        (modules.Linear2SiluMul(a, b)(x), F.silu(a(x)) * b(x)),
        (modules.LinearAdd(a)(x, y), a(x) + y),
        (modules.LinearAddAdd(a)(x, y, z), a(x) + y + z),
        (modules.RMSNorm(8, 1e-6, w)(x), rms),
        (functional.rms_norm(x, w, 1e-6), rms),
        (modules.FastLayerNorm([8], 1e-5, w, s)(x), F.layer_norm(x, [8]) * w + s),
        (functional.fast_layer_norm(x, [8], w, s, 1e-5), F.layer_norm(x, [8]) * w + s),
        (functional.silu_mul(x, y), x * x.sigmoid() * y),
        (functional.gelu_mul(x, y), F.gelu(x) * y),
    ]:
        assert_close(ours, expected)
