"""explain() and the command line."""

import json
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from blocks import block, image, net
from claims import assert_claims_hold
from language_models import PROMPTS, build
from processes import run
from torch import nn

import intel_ext
from intel_ext import _C
from intel_ext.cli import main
from intel_ext.inspection.difference import relative_difference
from intel_ext.quantization import Dynamic


def test_it_lists_groups_with_their_modules(no_grad):
    optimized = intel_ext.optimize(net())
    report = intel_ext.explain(optimized)
    assert [(g.name, g.layers, type(g.module)) for g in report.fused] == [
        ("stem.0", ("stem.0", "stem.1", "stem.2"), intel_ext.nn.FusedConv),
        ("body.conv", ("body.conv", "body.bn", "body", "body.act"), intel_ext.nn.FusedConv),
        ("head", ("head",), intel_ext.nn.FusedLinear),
    ]
    assert (report.isa, report.seconds, report.difference) == (_C.active_target(), None, None)
    x = image()
    torch.testing.assert_close(report.fused[1].module(x, before=x), optimized.body(x))
    ran = intel_ext.explain(optimized, x)
    assert [g.module for g in ran.fused] == [g.module for g in report.fused]


def test_with_inputs_it_measures_and_changes_nothing():
    model, x = net().train(), image()
    optimized = intel_ext.optimize(model, dtype=torch.bfloat16)
    report = intel_ext.explain(optimized, x=x)
    assert 1e-5 < report.difference < 0.05
    assert 0 < sum(group.seconds for group in report.fused) < report.seconds
    assert report.bytes_added == sum(group.bytes_added for group in report.fused) > 0
    torch.testing.assert_close(optimized.state_dict(), model.state_dict(), rtol=0, atol=0)

    assert json.loads(json.dumps(report.to_dict()))["fused"][0]["module"] == "FusedConv"
    for part in (
        "5 fused groups",
        "Difference from stock",
        "batch_norm",
        " ms",
        "Where the time goes",
    ):
        assert part in str(report)


def test_it_says_why_each_layer_was_left():
    def forward(self, x):
        y = self.a(x)
        return self.pool(self.bn(y) + y) + F.relu(self.training_norm(self.b(x))), self.hooked(x)

    extras = {
        "pool": nn.MaxPool2d(1),
        "training_norm": nn.BatchNorm2d(8),
        "unused": nn.Linear(2, 2),
    }
    optimized = intel_ext.optimize(block(forward, hooked=nn.Linear(5, 5), **extras))
    optimized.training_norm.train()
    optimized.hooked.register_forward_hook(lambda *_: None)
    expected = {
        "hooked": "it has hooks",
        "unused": "it is not called: its parent skips it, or reads its weights directly",
    }
    # A call shows that these run on our kernels all the same.
    in_no_group = {
        "bn": "its input has another reader",
        "pool": "it joins no group; with aten_overrides, its usual inputs run on our kernels",
    }
    for inputs, reasons in (((), expected | in_no_group), ((image(),), expected)):
        assert {e.name: e.reason for e in intel_ext.explain(optimized, *inputs).left} == reasons


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.norm, self.head = nn.LSTM(16, 32), nn.RMSNorm(32, 1e-6), nn.Linear(32, 32)

    def forward(self, x):
        return self.head(self.norm(self.rnn(x)[0])).cumsum(0)


def language_model(kind, layers):
    inputs = {"input_ids": PROMPTS, "attention_mask": (PROMPTS != 0).long(), "use_cache": False}
    return build(kind, layers), inputs | ({"decoder_input_ids": PROMPTS} if kind == "t5" else {})


@pytest.mark.parametrize(
    "make",
    [
        lambda: (Recurrent(), {"x": torch.randn(9, 2, 16)}),
        lambda: (net(), {"x": image()}),
        lambda: language_model("llama", 12),
        lambda: language_model("t5", 3),
        lambda: language_model("mixtral", 2),
    ],
    ids=["lstm", "cnn", "llama", "t5", "mixtral"],
)
def test_it_fits_a_screen_and_its_claims_are_the_profilers(no_grad, make):
    model, inputs = make()
    optimized = intel_ext.optimize(model.eval())
    report = intel_ext.explain(optimized, **inputs)
    assert_claims_hold(report, lambda: optimized(**inputs))
    assert len(str(intel_ext.explain(optimized)).splitlines()) <= 40
    assert not [left for left in report.left if "Norm" in left.type or left.type == "LSTM"]


def test_what_stayed_slow_has_its_line_and_a_remedy(no_grad):
    def forward(self, x):
        with torch.no_grad():
            return self.a(x).repeat(40, 1, 9, 9).sort().values

    (advice, *_) = intel_ext.explain(intel_ext.optimize(block(forward)), image()).advice
    assert advice.source == f"test_explain.py:{forward.__code__.co_firstlineno + 1}"
    assert "uses `with`" in advice.cause and "outside the model" in advice.remedy


def test_it_advises_to_skip_padding_only_where_that_is_computed(no_grad):
    sizes = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 99}
    model = transformers.BertModel(transformers.BertConfig(**sizes)).eval()
    inputs = {"input_ids": PROMPTS.flip(1), "attention_mask": (PROMPTS.flip(1) != 0).long()}
    for skips in (False, True):
        report = intel_ext.explain(intel_ext.optimize(model, skip_padding=skips), **inputs)
        assert ("skip_padding=True" in str(report)) != skips


def test_a_quantized_models_difference_is_not_called_stocks():
    text = str(intel_ext.explain(intel_ext.quantize(net(), Dynamic()), image()))
    assert "from the same quantized layers" in text and "from stock" not in text


def test_state_and_mutable_arguments_are_left_alone():
    def forward(self, x, cache):
        cache.items.append(x)
        self.seen.append(1)
        self.hidden = self.hidden + self.a(x)
        return self.hidden * len(cache.items) * len(self.seen)

    optimized, cache = (
        intel_ext.optimize(block(forward, hidden=1, seen=[])),
        SimpleNamespace(items=[]),
    )
    assert intel_ext.explain(optimized, image(), cache).difference < 2e-5
    assert (optimized.hidden, optimized.seen, cache.items) == (1, [], [])


def test_a_tail_that_did_not_fit_the_input_is_not_called_fused():
    optimized = intel_ext.optimize(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(5)).eval())
    report = intel_ext.explain(optimized, image(2, 5, 8))
    assert [group.steps for group in report.fused] == [("linear",)]
    assert "does not fit" in report.left[0].reason


def test_a_stock_model_is_called_so():
    assert "Net is not optimized" in str(intel_ext.explain(net()))


def test_the_difference_notices_each_kind_of_mismatch():
    x = torch.tensor([1.0, -4.0, torch.inf])
    assert relative_difference({"y": [x]}, {"y": [x]}) == 0
    assert relative_difference(x + 1, x) == 0.25
    assert relative_difference([x], [x, x]) == float("inf")
    assert relative_difference(x.nan_to_num(), x) == relative_difference(x[:2], x) == float("inf")
    assert relative_difference(torch.ones(2).long(), torch.ones(2).long()) is None


def test_info(capsys):
    result = run("-m", "intel_ext")
    assert result.returncode == 0
    assert torch.__version__ in result.stdout
    assert main(["info", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["target"] == _C.active_target()


@pytest.fixture
def tiny_bert(tmp_path):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 50}
    BertModel(BertConfig(**sizes)).save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.mark.parametrize("source", ["torchvision", "timm", "Hugging Face"])
def test_bench_takes_a_name_from_each_source(capsys, tiny_bert, source):
    name = {"torchvision": "squeezenet1_1", "timm": "timm/lcnet_035", "Hugging Face": tiny_bert}
    assert main(["bench", name[source], "--size", "64", "--rounds", "2", "--json"]) == 0
    output = capsys.readouterr()
    result = json.loads(output.out)
    assert result["source"].startswith(source)
    assert result["difference"] < 1e-3
    assert result["fused_groups"] > 5
    assert "round 2 of 2" in output.err


@pytest.mark.parametrize(
    "words", [["--train"], ["--quantize", "static"], ["--quantize", "weight4"]]
)
def test_bench_times_training_and_quantized_models(capsys, tiny_bert, words):
    assert main(["bench", tiny_bert, "--rounds", "1", "--json", *words]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["job"] == ("training" if len(words) == 1 else "inference")
    assert (result["difference"] > 1e-4) == (len(words) == 2)


@pytest.mark.parametrize("kind", ["llama", "t5", "whisper"])
def test_bench_times_generation_in_the_dtype_that_it_names(capsys, tmp_path, kind):
    build(kind).bfloat16().save_pretrained(tmp_path)
    assert main(["bench", str(tmp_path), "--rounds", "1", "--tokens", "8"]) == 0
    stock, ours = capsys.readouterr().out.splitlines()[2:4]
    for line in (stock, ours):
        assert "tokens/s, first token after" in line and "in float32" in line


def test_bench_names_what_is_wrong(capsys, tiny_bert):
    for arguments, message in [
        (["torchvision:resnet5000"], "torchvision has no such model"),
        (["keras:resnet50"], "'keras:' is no source"),
        ([tiny_bert, "--tokens", "9999"], "refuses an input of this size"),
    ]:
        assert main(["bench", *arguments]) == 1
        assert message in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["bench", "resnet18", "--batch", "0"])
    assert "above 0" in capsys.readouterr().err
