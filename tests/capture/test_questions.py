"""Code that asks about tensors, shapes or plain objects is traced and stays right."""

from collections import UserDict
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
import transformers
from blocks import block, check, count_traces, image, ops_run, steps
from reference import assert_same
from torch import nn

import intel_ext
from intel_ext.capture.runner import runner_of
from intel_ext.capture.tracer import bytecode

pytestmark = pytest.mark.usefixtures("no_grad")


def branches_on_batch(self, x):
    y = F.relu(self.a(x))
    return self.b(y) if y.shape[0] > 1 and x.size(-1) % 2 else y


def unpacks_its_shape(self, x):
    y = F.relu(self.a(x))
    return y.reshape(*y.shape[:-2], -1) * len(x.shape)


def extends_a_list(self, x):
    sizes = [-1]
    sizes += x.shape[2:]
    return F.relu(self.a(x)).reshape(sizes)


def loops_on_a_shape(self, x):
    x = F.relu(self.a(x))
    while x.size(-1) > 2:
        x = F.avg_pool2d(x, 2)
    return x


def writes_to_its_own_result(self, x):
    y = self.a(x).relu_()
    y[0] = 1
    return y if y.squeeze().dim() == 4 and len(y.chunk(3, -1)) == 3 else -y


@pytest.mark.parametrize(
    "forward",
    [
        branches_on_batch,
        unpacks_its_shape,
        extends_a_list,
        loops_on_a_shape,
        writes_to_its_own_result,
    ],
)
def test_every_shape_takes_its_own_way(forward):
    model = block(forward)
    optimized = intel_ext.optimize(model)
    assert steps(optimized, image())[0] == "conv2d+relu"
    assert not intel_ext.explain(optimized, image()).untraced
    for x in [image(), image(1, 8, 6, 5), image(8, 6, 5), image(2, 8, 6, 6)] * 8:
        assert_same(optimized(x), model(x))


QUESTIONS = {
    "device": lambda t: t.device.type == "cpu" and t.device.index is None and t.is_cuda is False,
    "dtype": lambda t: t.dtype.is_floating_point,
    "the very dtype": lambda t: t.dtype is torch.float64,
    "text of a dtype": lambda t: str(t.dtype) == "torch.int64",
    "limits": lambda t: t.is_floating_point() and torch.finfo(t.dtype).bits == 32,
    "promotion": lambda t: (t * torch.ones(2, 1, 1, dtype=torch.half)).dtype == torch.half,
    "rank": lambda t: t.ndim in (0, 2),
    "length of a shape": lambda t: len(t.shape[1:]),
    "legacy class": lambda t: isinstance(t, torch.FloatTensor),
    "parameter": lambda t: isinstance(t, nn.Parameter),
    "class": lambda t: type(t) is torch.Tensor,
    "attribute": lambda t: hasattr(t, "mark"),
}


def marked():
    tensor = torch.ones(3)
    tensor.mark = True
    return tensor


KINDS = [
    torch.ones(3),
    torch.ones(()),
    torch.ones(2, 3).double(),
    torch.ones(3).long(),
    nn.Parameter(torch.ones(3)),
    marked(),
]


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_question_about_an_input_is_traced_and_holds_for_each_kind(question):
    ask = QUESTIONS[question]
    model, x = block(lambda s, x, t: s.a(x).relu() * (2 if ask(t) else 3)), image()
    optimized = intel_ext.optimize(model)
    for tensor in KINDS * 2:
        assert_same(optimized(x, tensor), model(x, tensor))
        assert steps(optimized, x, tensor) == ["conv2d+relu"]


def asks_after_effects(self, x):
    y = F.dropout(self.bn(self.a(x)), 0.5).relu()
    return y * self.gain.size(0) * (2 if (y * self.gain).dtype == torch.float32 else 3) * y.dim()


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m.gain, "data", m.gain.double()),
        lambda m: setattr(m, "gain", torch.ones(1, 1, 1, 1, 1).double()),
        lambda m: m.bn.eval(),
    ],
)
def test_a_kind_may_be_asked_for_after_an_effect_and_follows_the_weights(change):
    model, x = block(asks_after_effects, gain=torch.ones(1)).train(), image()
    optimized = check(model, x)
    assert not intel_ext.explain(optimized, x).untraced
    results = []
    for contender in (optimized, model):
        change(contender)
        torch.manual_seed(1)
        results.append((contender(x), list(contender.buffers())))
    assert_same(*results)


def test_a_dtype_follows_autocast_and_the_default():
    def forward(self, x):
        return self.a(x).relu(), self.a(x).dtype.itemsize, torch.ones(1).dtype.itemsize

    optimized, x = intel_ext.optimize(block(forward)), image()
    assert optimized(x)[1:] == (4, 4)
    with torch.enable_grad(), torch.autocast("cpu", torch.bfloat16):
        y, *sizes = optimized(x)
        y.sum().backward()
    assert sizes == [2, 4] and optimized.a.weight.grad is not None
    torch.set_default_dtype(torch.float64)
    try:
        assert optimized(x)[1:] == (4, 8)
    finally:
        torch.set_default_dtype(torch.float32)


def test_shapes_that_take_turns_are_traced_once_each(monkeypatch):
    traces = count_traces(monkeypatch)
    optimized = intel_ext.optimize(block(branches_on_batch))
    for x in [image(), image(1, 8, 6, 5), image(2, 8, 6, 6)] * 20:
        optimized(x)
    assert len(traces) == 3
    assert ops_run(optimized, image()).count("intel_ext::convolution") == 2


@pytest.mark.parametrize("wastes_a_layer", [True, False])
def test_a_branch_on_values_that_keeps_turning_ends_up_running_as_written(wastes_a_layer):
    def forward(s, x):
        y = s.b(x) if wastes_a_layer else x
        return s.a(y).relu() if x.sum() > 0 else s.b(y)

    model, x = block(forward), image()
    optimized = intel_ext.optimize(model)
    assert not intel_ext.explain(optimized, x).untraced
    for sign in (1, -1) * 10:
        assert_same(optimized(sign * x), model(sign * x))
    untraced = intel_ext.explain(optimized, x).untraced
    assert ["one way or another" in each.reason for each in untraced] == [True] * wastes_a_layer


def test_bad_input_on_the_first_call_costs_no_fusion_later():
    model = block(lambda s, x: s.b(s.a(x).view(2, 8, 6, 5)).relu() * s.a(x).view(2, 240).dim())
    optimized = intel_ext.optimize(model)
    with pytest.raises(RuntimeError, match="invalid for input of size"):
        optimized(image(3, 8, 6, 5))
    assert "conv2d+relu" in steps(optimized, image())


def imports(self, x):
    import math

    from torch.nn import functional

    return functional.relu(self.a(x)) * math.sqrt(x.size(0))


def enters_only_in_training(self, x):
    if self.training:
        with torch.no_grad():
            x = x * 2
    return self.a(x).relu()


def gain_or_one(self):
    try:
        return self.gain
    except AttributeError:
        return 1


@pytest.mark.parametrize(
    "forward", [imports, enters_only_in_training, lambda s, x: s.a(x).relu() * gain_or_one(s)]
)
def test_imports_and_statements_that_touch_no_op_are_traced(forward):
    assert steps(check(block(forward), image())) == ["conv2d+relu"]


def test_an_untested_python_declines(monkeypatch):
    monkeypatch.setattr(bytecode, "_TESTED_VERSIONS", ())
    report = intel_ext.explain(check(block(lambda s, x: s.a(x).relu() * 1.25), image()))
    assert "version of Python" in report.untraced[0].reason


def asks_for_a_class(self, x):
    return self.a(x) * (2 if self.count.__class__ is int else 3)


class Missing(torch.nn.Module):
    def forward(self, x):
        with torch.no_grad():
            raise KeyError


def first_that_works(self, x):
    try:
        yield self.missing(x)
    except KeyError:
        yield x


def catches_in_a_generator(self, x):
    return self.a(next(first_that_works(self, x)))


@pytest.mark.parametrize("forward", [asks_for_a_class, catches_in_a_generator])
def test_code_that_cannot_be_followed_runs_as_written(forward):
    optimized = check(block(forward, count=3, missing=Missing()), image(1, 8, 16, 16))
    assert intel_ext.explain(optimized).untraced


def writes_then_branches(self, x):
    x.mul_(2)
    return self.a(x) if x.shape[0] == 2 else x


def draws_then_branches(self, x):
    y = F.dropout(self.a(x), 0.5)
    return y if x.shape[0] == 2 else -y


def may_write_then_branches(self, x):
    x.flatten().add_(1)
    return self.a(x) if x.shape[0] == 2 else x


def renorms_then_branches(self, x):
    F.embedding(torch.arange(2), self.a.weight.flatten(1), max_norm=0.1)
    return self.a(x) if x.shape[0] == 2 else x


@pytest.mark.parametrize(
    "forward",
    [
        writes_then_branches,
        draws_then_branches,
        may_write_then_branches,
        renorms_then_branches,
        lambda s, x: (torch.rand(1), s.a(x) if len(x) == 2 else x),
        lambda s, x: (F.gumbel_softmax(x), s.a(x) if len(x) == 2 else x),
        lambda s, x: (F.relu(x, True), s.a(x) if len(x) == 2 else x),
    ],
)
def test_nothing_with_an_effect_runs_twice(forward):
    assert "branches on" in intel_ext.explain(check(block(forward), image())).untraced[0].reason


@dataclass
class Settings:
    gain: float
    table: UserDict

    @property
    def offset(self):
        return self.table.get("offset", 0)


def reads_settings(self, x):
    return F.relu(self.a(x)) * self.settings.gain + getattr(
        self.settings, "extra", self.settings.offset
    )


@pytest.mark.parametrize(
    "edit",
    [
        lambda s: setattr(s, "gain", 5.0),
        lambda s: setattr(s, "extra", 2.0),
        lambda s: s.table.update(offset=4),
        lambda s: setattr(s, "__dict__", {**vars(s), "gain": torch.tensor(7.0)}),
        lambda s: setattr(s, "__class__", type("Other", (Settings,), {"offset": 9})),
    ],
)
def test_edits_to_a_plain_object_take_effect(edit):
    model, x = block(reads_settings, settings=Settings(torch.tensor(2.0), UserDict())), image()
    optimized = check(model, x)
    assert steps(optimized) == ["conv2d+relu+mul"]
    optimized(x)
    edit(model.settings), edit(optimized.settings)
    assert_same(optimized(x), model(x))


def writes_settings(self, x):
    self.settings.gain += 1
    return self.a(x) * self.settings.gain


def compares_settings(self, x):
    return self.a(x) * (2 if self.settings == self.usual else 3)


def catches_from_an_op(self, x):
    try:
        return self.a(x) * self.settings.table["gain"]
    except KeyError:
        return x


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (writes_settings, "stores state"),
        (compares_settings, "compares"),
        (catches_from_an_op, "uses `try`"),
    ],
)
def test_other_uses_of_an_object_run_as_written(forward, reason):
    model = block(forward, settings=Settings(2.0, UserDict()), usual=Settings(2.0, UserDict()))
    assert reason in intel_ext.explain(check(model, image())).untraced[0].reason


def test_a_hugging_face_layer_is_traced_whole_and_follows_its_config():
    config = transformers.BertConfig(hidden_size=32, num_attention_heads=4, num_hidden_layers=1)
    model, tokens = transformers.BertModel(config).eval(), torch.randint(99, (2, 20))
    optimized = intel_ext.optimize(model)
    assert not [b for b in intel_ext.explain(optimized, tokens).untraced if ".layer." in b.name]
    for x in (tokens, tokens[:, :1], tokens):
        assert_same(optimized(x)[0], model(x)[0])
    for contender in (model, optimized):
        contender.set_attn_implementation("eager")
    assert_same(*(m(tokens, output_attentions=True).attentions for m in (optimized, model)))


def t5():
    config = transformers.T5Config(
        d_model=32, d_kv=8, d_ff=40, num_layers=2, num_heads=4, feed_forward_proj="gated-gelu"
    )
    return transformers.T5Model(config), {"input_ids": torch.randint(99, (2, 20))}


def whisper():
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 40}
    both = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    config = transformers.WhisperConfig(d_model=32, max_source_positions=10, **both)
    return transformers.WhisperModel(config), {"input_features": torch.randn(2, 80, 20)}


@pytest.mark.parametrize("make", [t5, whisper])
def test_t5_and_whisper_are_traced_whole(make):
    model, inputs = make()
    optimized = intel_ext.optimize(model.eval())
    for length in (5, 1, 5):
        inputs.update(decoder_input_ids=torch.randint(99, (2, length)), use_cache=False)
        assert_same(optimized(**inputs)[0], model(**inputs)[0])
    plans = list(runner_of(optimized).variants)
    assert plans and all(plan.groups and not plan.called for plan in plans)
