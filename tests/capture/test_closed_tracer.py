"""Python that a stand-in could answer otherwise than the real object, without any error."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from blocks import block, image, runs_our_kernels, steps
from reference import assert_same
from torch import nn

import intel_ext

pytestmark = pytest.mark.usefixtures("no_grad")


class Untraced(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        with torch.no_grad():
            return self.function(x)


class Odd:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return (1, 2)[index]

    def __reversed__(self):
        return iter((5, 7))

    def __ne__(self, other):
        return False


def count_present(values):
    count = 0
    for value in values:
        count += value is not None
    return count


def is_true(value):
    return value is True


def unpacks_a_map(self, y):
    whole, one = map(sum, (y.shape, y[0].shape))
    return whole - one


def gives_none(function):
    return function() is None


def each_is_single(values):
    for value in values:
        yield value.dtype is torch.float32


def text_that_is_asserted_and_read(self, y):
    text = f"{y.shape[0]}"
    torch._assert(True, text)
    return text == "2"


def list_that_is_pushed_and_popped(self, y):
    self.stack.append(3)
    depth = len(self.stack)
    self.stack.pop()
    return depth


def none_in_a_closure(self, y):
    result = self.nothing(y)
    return gives_none(lambda: result)


def closures():
    scale = 1

    def read():
        return scale

    def set_for_a_while(self, y):
        nonlocal scale
        scale = 3
        found = read()
        scale = 1
        return found

    return set_for_a_while


CLASS = "__class__"
QUESTIONS = {
    "dtype after a random draw": lambda self, y: (y + torch.rand_like(y)).dtype is torch.float32,
    "dtype after a child": lambda self, y: self.same(y).dtype is torch.float32,
    "dtype in a generator": lambda self, y: sum(each_is_single(map(torch.rand_like, [y]))),
    "bool of a child": lambda self, y: is_true(self.same(y).is_floating_point()),
    "bool of a random draw": lambda self, y: is_true(torch.equal(torch.rand_like(y) * 0, y * 0)),
    "getattr with a default": lambda self, y: getattr(self.nothing(y), "ndim", 3),
    "class by getattr": lambda self, y: getattr(1, CLASS) is int,
    "unpacked map": unpacks_a_map,
    "item": lambda self, y: (y >= 0).all().item() is True,
    "None in a view of a dict": lambda self, y: count_present({0: self.nothing(y)}.values()),
    "None in an iterator": lambda self, y: count_present(iter([self.nothing(y)])),
    "None in a closure": none_in_a_closure,
    "index of a device": lambda self, y: self.same(y).device.index is None,
    "field named as a method": lambda self, y: self.record(y).std is None,
    "such a field, handed on": lambda self, y: count_present([self.record(y).std]),
    "field named as an attribute": lambda self, y: self.record(y).device is None,
    "text": text_that_is_asserted_and_read,
    "list": list_that_is_pushed_and_popped,
    "cell": closures(),
    "reversed": lambda self, y: next(reversed(self.odd)),
    "unequal": lambda self, y: self.odd != 1,
    "message": lambda self, y: len(str(ValueError("abc"))),
    "item chosen by a size": lambda self, y: y.sort()[y.shape[0] % 2].is_floating_point(),
    "index of any length": lambda self, y: y[(y[:, 0, 0, 0] * 0).long().unbind()].dim(),
    "squeezed copy": lambda self, y: torch.squeeze_copy(y).dim(),
    "int or float": lambda self, y: (y.long() * max(1.5, y.shape[0])).is_floating_point(),
}


def asking(question):
    # No closure: a block that has one and calls an untraced child declines, whatever it asks.
    def forward(self, x, question=question):
        y = F.relu(self.a(x))
        return y * (1 + question(self, y))

    children = {"same": Untraced(lambda x: x), "nothing": Untraced(lambda x: None)}
    children["record"] = Untraced(lambda x: SimpleNamespace(std=None, device=None))
    return block(forward, stack=[1], odd=Odd(), **children)


@pytest.mark.parametrize("name", QUESTIONS)
def test_the_answer_is_stocks(name):
    model = asking(QUESTIONS[name])
    optimized = intel_ext.optimize(model)
    for batch in (2, 2, 1, 3, 2):
        x = image(batch, 8, 6, 5)
        assert_same(optimized(x), model(x))


def test_a_new_tensor_is_on_the_default_device_of_each_call():
    model, x = asking(lambda self, y: torch.ones(1).is_meta), image()
    optimized = intel_ext.optimize(model)
    for device in ("cpu", "meta"):
        with torch.device(device):
            results = optimized(x), model(x)
        assert_same(*results)


def test_finfo_follows_the_default_dtype():
    model, x = asking(lambda self, y: torch.finfo().bits), image()
    optimized = intel_ext.optimize(model)
    optimized(x)
    try:
        torch.set_default_dtype(torch.float64)
        results = optimized(x), model(x)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(*results)


def normalizes(self, x):
    y = self.a(x)
    torch._assert(y.ndim == 4, f"expected 4 axes, but got {y.ndim}")
    return F.relu(self.bn(y))


def pads_as_tensorflow_does(self, x):
    for _ in range(2):
        x = normalizes(self, F.pad(x, (0, max(x.shape[-1] % 2, 0))))
    return x


def scales_by_a_power(self, x):
    return normalizes(self, x * x.shape[1] ** -0.5)


@pytest.mark.parametrize(
    ("forward", "training", "expected"),
    [
        (pads_as_tensorflow_does, False, ["conv2d+batch_norm+relu"] * 2),
        (pads_as_tensorflow_does, True, ["conv2d", "batch_norm+relu"] * 2),
        (scales_by_a_power, False, ["conv2d+batch_norm+relu"]),
    ],
)
def test_asking_for_the_rank_after_arithmetic_on_sizes_costs_no_fusion(forward, training, expected):
    model = block(forward).train(training)
    optimized = intel_ext.optimize(model)
    assert steps(optimized, image()) == expected
    for x in (image(), image(1, 8, 4, 4)):
        assert_same(optimized(x), model(x))
    with pytest.raises(AssertionError, match="but got 3"):
        optimized(image(8, 6, 5))


def test_a_block_that_declined_is_freed_without_the_collector():
    optimized = intel_ext.optimize(asking(lambda self, y: id(y) * 0))
    gc.disable()
    try:
        optimized(image())
        weight = weakref.ref(optimized.a.weight)
        del optimized
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("method", ["abs", "__add__", "__truediv__"])
def test_softsign_follows_the_methods_of_its_formula(monkeypatch, method):
    model, x = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Softsign()), image(2, 8, 6, 5)
    optimized = intel_ext.optimize(model)
    assert runs_our_kernels(optimized, x)
    monkeypatch.setattr(torch.Tensor, method, lambda y, *others: y.exp())
    actual, expected = optimized(x), model(x)
    monkeypatch.undo()
    assert_same(actual, expected)
