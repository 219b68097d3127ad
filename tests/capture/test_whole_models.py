"""Libraries' models run from their root as one program, and return what they did."""

from collections import OrderedDict
from dataclasses import dataclass

import diffusers
import peft
import pytest
import timm
import torch
import torchvision
import transformers
from blocks import block, image, ops_run, reveal
from counts import counted, python_calls
from reference import assert_same
from torch import nn
from transformers.utils import ModelOutput

import intel_ext

pytestmark = pytest.mark.usefixtures("no_grad")

SMALL = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}


def of_transformers(kind, layers=2, head=transformers.AutoModel):
    sizes = {"image_size": 32} if kind == "vit" else {"vocab_size": 99, "pad_token_id": 1}
    if kind == "qwen3":
        sizes |= {"num_key_value_heads": 1, "use_cache": False}
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=layers, **SMALL, **sizes)
    return head.from_config(config).eval()


def text(*lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(3, 99, mask.shape), "attention_mask": mask}


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "qwen3"])
@pytest.mark.parametrize(
    "head", [transformers.AutoModel, transformers.AutoModelForSequenceClassification]
)
def test_a_text_model_is_one_program_with_its_mask_and_output(kind, head):
    model = of_transformers(kind, head=head)
    fast = intel_ext.optimize(model)
    for lengths in [(7, 7), (7, 3), (12,), (2, 9, 5)] * 3:
        call = text(*lengths)
        assert_same(fast(**call), model(**call))
    assert_same(fast(**call, return_dict=False), model(**call, return_dict=False))
    assert not intel_ext.explain(fast, **call).untraced
    with counted() as counts:
        fast(**call)
    assert counts.calls == 1 or (kind == "qwen3" and head is not transformers.AutoModel)


MODELS = {
    "bert": (lambda n: of_transformers("bert", n), lambda n: text(n + 2, 2)),
    "vit": (lambda n: of_transformers("vit", n), lambda n: {"pixel_values": image(n, 3, 32, 32)}),
    "convnext": (
        lambda n: timm.create_model("convnext_atto", depths=(1, 1, n, 1)),
        lambda n: {"x": image(n, 3, 32, 32)},
    ),
    "densenet": (
        lambda n: timm.models.DenseNet(8, (1, n)),
        lambda n: {"x": image(n, 3, 32, 32)},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_new_shape_makes_as_many_python_calls_at_any_depth(name):
    make, inputs = MODELS[name]
    calls = []
    for layers in (2, 12):
        fast, fresh = intel_ext.optimize(make(layers).eval()), inputs(5)
        fast(**inputs(2))
        with counted() as counts:
            calls.append(python_calls(lambda: fast(**fresh)))  # noqa: B023
        assert counts.calls == 1
    assert calls[0] == calls[1]


def unet():
    return diffusers.UNet2DConditionModel(
        block_out_channels=(32, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=8,
        layers_per_block=1,
    ), (image(1, 4, 8, 8), torch.tensor(5), image(1, 7, 8))


def whisper_encoder():
    sizes = {"d_model": 24, "encoder_ffn_dim": 32, "max_source_positions": 20}
    config = transformers.WhisperConfig(encoder_layers=2, decoder_layers=1, **sizes)
    return transformers.WhisperModel(config).encoder, (image(2, 80, 40),)


def adapted_bert():
    config = peft.LoraConfig(init_lora_weights=False)
    return peft.inject_adapter_in_model(config, of_transformers("bert")), (text(7)["input_ids"],)


OTHERS = {
    "unet": unet,
    "vae": lambda: (
        diffusers.AutoencoderKL(block_out_channels=(32,)).decoder,
        (image(1, 4, 6, 6),),
    ),
    "whisper": whisper_encoder,
    "lora": adapted_bert,
    "torchvision's vit": lambda: (
        torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32),
        (image(2, 3, 32, 32),),
    ),
    "swin v2": lambda: (
        torchvision.models.SwinTransformer(
            [4, 4],
            8,
            [2],
            [2],
            [4, 4],
            block=torchvision.models.swin_transformer.SwinTransformerBlockV2,
        ),
        (image(2, 3, 32, 32),),
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_libraries_models_are_one_program(name):
    model, inputs = OTHERS[name]()
    fast = intel_ext.optimize(reveal(model).eval())
    for _ in range(4):
        with counted() as counts:
            result = fast(*inputs)
        assert_same(result, model(*inputs))
    assert counts.calls == 1


def test_a_setting_of_diffusers_takes_effect():
    model, inputs = unet()
    fast = intel_ext.optimize(model.eval())
    fast(*inputs)
    for each in (model, fast):
        each.register_to_config(center_input_sample=True)
    assert_same(fast(*inputs), model(*inputs))


ATTENDING = {
    "to itself": lambda s, y: s.attention(y, y, y, need_weights=False),
    "with weights": lambda s, y: s.attention(y, y, y),
    "to another": lambda s, y: s.attention(y, y.cos(), y, need_weights=False),
    "with a mask": lambda s, y: s.attention(y, y, y, y[..., 0] > 1, False),
    "without a batch": lambda s, y: s.attention(*[y[0]] * 3, need_weights=False),
}


@pytest.mark.parametrize("name", ATTENDING)
@pytest.mark.parametrize(
    "settings",
    [{}, {"batch_first": False}, {"bias": False}, {"add_bias_kv": True}, {"num_heads": 1}],
)
def test_torchs_attention_is_traced_where_it_is_plain(name, settings):
    use, attention = (
        ATTENDING[name],
        nn.MultiheadAttention(8, **{"num_heads": 2, "batch_first": True, **settings}),
    )
    model = block(
        lambda s, x: use(s, s.layer(x)), layer=nn.Linear(8, 8), attention=reveal(attention)
    )
    fast, x = intel_ext.optimize(model), image(5, 5, 8)
    for gradients in (False, True, False):
        with torch.set_grad_enabled(gradients):
            assert_same(fast(x), model(x))
    is_plain = name == "to itself" and not settings
    assert (
        "aten::scaled_dot_product_attention" in ops_run(fast, x)
        and "aten::linear" not in ops_run(fast, x)
    ) == is_plain


class Scaler:
    factor = 2.0

    def __call__(self, y):
        return y * self.factor


class Delegating(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scaler = nn.Linear(8, 8), Scaler()

    def __getattr__(self, name):
        return self.__dict__["scaler"].factor if name == "shift" else super().__getattr__(name)

    def forward(self, x):
        results = OrderedDict(scaled=self.scaler(self.layer(x)))
        results["shifted"] = results["scaled"] + self.shift
        return results


def test_callable_objects_own_lookups_and_ordered_dicts_are_followed(monkeypatch):
    model, x = Delegating(), image(3, 8)
    fast = intel_ext.optimize(model)
    for name, value in [("factor", 2.0), ("factor", 3.0), ("__call__", lambda self, y: -y)]:
        monkeypatch.setattr(Scaler, name, value)
        assert_same(fast(x), model(x))
        assert not intel_ext.explain(fast, x).untraced


def test_a_mask_that_comes_and_goes_keeps_the_model_whole():
    fast = intel_ext.optimize(of_transformers("bert"))
    for lengths in [(7, 7), (7, 3)] * 20:
        with counted() as counts:
            fast(**text(*lengths))
        assert counts.calls == 1


def test_hidden_states_are_collected_and_their_hooks_then_cost_nothing():
    model, call = of_transformers("bert"), text(7, 3)
    fast = intel_ext.optimize(model)
    for wanted in (False, True, False, True):
        assert_same(*(m(**call, output_hidden_states=wanted) for m in (fast, model)))
    assert not intel_ext.explain(fast, **call).untraced
    fast.config.output_hidden_states = model.config.output_hidden_states = True
    assert_same(fast(**call), model(**call))


def test_a_users_hook_on_a_layer_runs():
    model, call, seen = of_transformers("bert"), text(7, 3), []
    fast = intel_ext.optimize(model)
    fast(**call, output_hidden_states=True)
    fast(**call)
    fast.encoder.layer[1].register_forward_hook(lambda module, args, y: seen.append(y))
    assert_same(fast(**call), model(**call))
    assert_same(seen, [model(**call).last_hidden_state])


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert"])
def test_a_classifier_skips_padding_unasked(kind):
    model = of_transformers(kind, head=transformers.AutoModelForSequenceClassification)
    assert "program::packed_attention" in ops_run(intel_ext.optimize(model), **text(7, 3))


@pytest.mark.parametrize("kind", ["bert", "qwen3"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_an_embedding_model_skips_padding_on_request(kind, side):
    model, call = of_transformers(kind), text(9, 3, 5)
    if side == "left":
        call["attention_mask"] = call["attention_mask"].flip(1)
    real, fast = call["attention_mask"].bool(), intel_ext.fast_bert(model, unpad=True)
    expected, actual = model(**call), fast(**call)
    expected.last_hidden_state *= real[..., None]
    assert_same(actual, expected)
    assert not actual.last_hidden_state[~real].any()


@dataclass
class Pair(ModelOutput):
    first: torch.Tensor = None
    second: tuple = None


@dataclass
class Checked(Pair):
    def __post_init__(self):
        self.second = (self.first.sum(),) if self.first.numel() else None
        super().__post_init__()


RECORDS = {
    "returned": lambda y: Pair(y, (y + 1, None)),
    "nested": lambda y: [Pair(first=y, second=(Pair(y.cos()),))],
    "read": lambda y: (lambda p: (p[0], p["first"], p.second, len(p), "second" in p))(Pair(y)),
    "listed": lambda y: (lambda p: (p[1:], list(p), dict(p.items())))(Pair(y, (y,))),
    "asked": lambda y: (isinstance(Pair(y), dict), hasattr(Pair(y), "third"), Pair(y).get("x", 2)),
    "with code of its own": lambda y: Checked(y),
    "changed": lambda y: (lambda p: (setattr(p, "first", -y), p)[1])(Pair(y)),
}


@pytest.mark.parametrize("name", RECORDS)
def test_a_record_of_results_behaves_as_the_real_one(name):
    use = RECORDS[name]
    model, x = block(lambda s, x: use(s.a(x))), image()
    fast = intel_ext.optimize(model)
    assert_same(fast(x), model(x))
    assert bool(intel_ext.explain(fast, x).untraced) == (name in list(RECORDS)[-2:])


def test_an_ordered_dict_keeps_its_attributes():
    def forward(s, x):
        s.kept.calls = getattr(s.kept, "calls", 0) + 1
        return s.a(x) * s.kept.calls

    def labels(s, x):
        results = OrderedDict(y=s.a(x))
        results.label = "text"
        return results

    model, x = block(forward, kept=OrderedDict()), image()
    fast = intel_ext.optimize(model)
    assert_same([fast(x) for _ in range(3)], [model(x) for _ in range(3)])
    assert intel_ext.optimize(block(labels))(x).label == "text"


def test_torchs_attention_follows_an_edit_of_its_heads():
    attention = nn.MultiheadAttention(16, 2, batch_first=True)
    model = block(lambda s, x: s.attention(x, x, x, need_weights=False), attention=attention)
    fast, x = intel_ext.optimize(model), image(2, 3, 16)
    for heads in (2, 4):
        model.attention.num_heads = fast.attention.num_heads = heads
        assert_same(fast(x), model(x))
