"""Code that asks about shapes, or reads plain objects, is traced and stays right."""

from collections import UserDict
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
import transformers
from blocks import block, check, image, steps
from reference import assert_same

import intel_ext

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


@pytest.mark.parametrize("forward", [branches_on_batch, unpacks_its_shape, extends_a_list])
def test_every_shape_takes_its_own_way(forward):
    model = block(forward)
    optimized = intel_ext.optimize(model)
    assert steps(optimized, image())[0] == "conv2d+relu"
    assert not intel_ext.explain(optimized, image()).untraced
    for x in [image(), image(1, 8, 6, 5), image(8, 6, 5), image(2, 8, 6, 6)] * 8:
        assert_same(optimized(x), model(x))


def loops_on_a_shape(self, x):
    while x.size(-1) > 2:
        x = F.avg_pool2d(self.a(x), 2)
    return x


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


@pytest.mark.parametrize("forward", [loops_on_a_shape, asks_for_a_class, catches_in_a_generator])
def test_code_that_cannot_be_followed_runs_as_written(forward):
    optimized = check(block(forward, count=3, missing=Missing()), image(1, 8, 16, 16))
    assert intel_ext.explain(optimized).untraced


def writes_then_branches(self, x):
    x.mul_(2)
    return self.a(x) if x.shape[0] == 2 else x


def draws_then_branches(self, x):
    y = F.dropout(self.a(x), 0.5)
    return y if x.shape[0] == 2 else -y


@pytest.mark.parametrize("forward", [writes_then_branches, draws_then_branches])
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
