"""Whole architectures, with random weights."""

import pytest
import timm
import torch
import torchvision
import transformers
from blocks import calibrate, reveal, runs_our_kernels
from reference import rms_error
from torch import nn

import intel_ext
from intel_ext.inspection.difference import relative_difference

pytestmark = pytest.mark.usefixtures("no_grad")


def assert_agree(optimized, model, x):
    expected = model(x)
    assert relative_difference(model(-x), expected) > 0.01, "the first layers are out of sight"
    assert relative_difference(optimized(x), expected) < 2e-5


@pytest.mark.parametrize(
    "make",
    [
        torchvision.models.resnet50,
        lambda: timm.create_model("resnet50"),
        lambda: transformers.ResNetForImageClassification(transformers.ResNetConfig()),
    ],
    ids=["torchvision", "timm", "hugging-face"],
)
def test_all_53_convolutions_of_resnet50_are_fused(make):
    model, x = calibrate(make(), torch.randn(4, 3, 64, 64)), torch.randn(2, 3, 64, 64)
    optimized = intel_ext.optimize(model)
    for report in (intel_ext.explain(optimized), intel_ext.explain(optimized, x)):
        tails = [g.steps[1:] for g in report.fused if g.steps[0] == "conv2d"]
        assert len(tails) == 53
        assert tails.count(("batch_norm", "relu")) == 33
        assert tails.count(("batch_norm", "add", "relu")) == 16
        assert tails.count(("batch_norm",)) == 4
    assert_agree(optimized, model, x)


@pytest.mark.parametrize("head", [transformers.BertModel, transformers.BertForMaskedLM])
def test_every_linear_layer_of_bert_is_on_our_kernel(route, head):
    route("intel_ext")
    model = reveal(head(transformers.BertConfig(num_hidden_layers=2, vocab_size=500))).eval()
    optimized = intel_ext.optimize(model)
    tokens = torch.randint(500, (2, 21))
    inputs = {"input_ids": tokens, "attention_mask": (torch.arange(21) < torch.tensor([[21], [9]]))}
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    for report in (intel_ext.explain(optimized), intel_ext.explain(optimized, **inputs)):
        assert [group.name for group in report.fused] == linear
        assert [g.steps[1:] for g in report.fused[:6]] == [
            (),
            (),
            (),
            ("add",),
            ("gelu",),
            ("add",),
        ]
    assert runs_our_kernels(optimized, **inputs)
    exact = model(**inputs)[0]
    assert relative_difference(optimized(**inputs)[0], exact) < 2e-5

    lowered = intel_ext.optimize(model, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        autocast, inside = model(**inputs)[0], lowered(**inputs)[0]
    alone = lowered(**inputs)[0]
    assert (inside.dtype, alone.dtype) == (autocast.dtype, torch.float32)
    assert max(rms_error(inside, exact), rms_error(alone, exact)) < 1.25 * rms_error(
        autocast, exact
    )


@pytest.mark.parametrize(
    "name",
    [
        "torchvision/mobilenet_v3_large",
        "torchvision/efficientnet_b0",
        "torchvision/densenet121",
        "torchvision/resnext50_32x4d",
        "torchvision/shufflenet_v2_x0_5",
        "torchvision/convnext_tiny",
        "torchvision/regnet_y_400mf",
        "timm/efficientnet_b0",
        "timm/tf_mobilenetv3_small_100",
        "timm/convnext_atto",
        "timm/vit_tiny_patch16_224",
    ],
)
def test_other_families_give_stock_answers(name):
    source, name = name.split("/")
    make = timm.create_model if source == "timm" else torchvision.models.get_model
    model, x = calibrate(make(name), torch.randn(2, 3, 96, 96)), torch.randn(1, 3, 224, 224)
    optimized = intel_ext.optimize(model)
    assert_agree(optimized, model, x)
    assert runs_our_kernels(optimized, x)


def test_stochastic_depth_does_not_part_a_layer_from_its_residual():
    report = intel_ext.explain(intel_ext.optimize(torchvision.models.efficientnet_b0().eval()))
    assert [g.steps for g in report.fused].count(("conv2d", "batch_norm", "add")) == 9


def test_a_norm_with_its_own_activation_is_fused():
    report = intel_ext.explain(intel_ext.optimize(timm.create_model("efficientnet_b0").eval()))
    assert report.fused[0].steps == ("conv2d", "batch_norm", "silu")
    assert not [left for left in report.left if "Norm" in left.type]


def test_generate_gives_the_same_text():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "vocab_size": 99}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=2, **sizes)
    ).eval()
    optimized, prompt = intel_ext.optimize(model), torch.randint(3, 99, (2, 7))
    settings = {"max_new_tokens": 8, "do_sample": False}
    assert torch.equal(optimized.generate(prompt, **settings), model.generate(prompt, **settings))
    assert ("linear", "silu", "mul") in [g.steps for g in intel_ext.explain(optimized).fused]
