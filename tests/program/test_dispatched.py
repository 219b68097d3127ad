"""A program whose results need a gradient runs through the dispatcher."""

import pytest
import torch
import torch.nn.functional as F
from backward import model_passes
from blocks import ops_run
from counts import counted
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close, assert_same
from strategies import size
from torch import nn

import intel_ext


def check(model, *inputs, kernels=(), order=1):
    fast = intel_ext.optimize(model)
    with counted() as counts:
        found = model_passes(fast, *inputs, order=order)
    assert counts.dispatched == 1
    for pair in zip(found, model_passes(model, *inputs, order=order), strict=True):
        assert_close(*pair)
    names = ops_run(model_passes, fast, *inputs)
    assert all(f"intel_ext::{kernel}" in names for kernel in kernels)
    return names


class Rotates(nn.Module):
    def __init__(self, features, is_written_out):
        super().__init__()
        self.layer, self.is_written_out = nn.Linear(9, features), is_written_out
        self.norm = nn.RMSNorm(features, 1e-6)
        nn.init.normal_(self.norm.weight)

    def forward(self, x, cosines, sines):
        y = self.layer(x)
        if self.is_written_out:
            y = self.norm.weight * (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6))
        else:
            y = self.norm(y)
        y, half = y.transpose(1, 2), y.shape[-1] // 2
        return y * cosines + torch.cat((-y[..., half:], y[..., :half]), -1) * sines


@settings(max_examples=15)
@given(size((1, 70)), size((4, 50)), st.booleans(), st.booleans(), st.integers(1, 2))
def test_rms_norm_and_rotary(target, tokens, half, is_written_out, is_frozen, order):
    model = Rotates(2 * half, is_written_out)
    model.norm.requires_grad_(not is_frozen)
    inputs = torch.randn(2, tokens, 3, 9), *torch.randn(2, 1, 1, tokens, 2 * half)
    names = check(model, *inputs, kernels=["row_norm_gradient"], order=order)
    assert names.count("intel_ext::rotary") == 2


def test_angles_that_are_learned_get_their_gradients():
    angles = (torch.randn(1, 1, 5, 8, requires_grad=True) for _ in range(2))
    assert "intel_ext::rotary" not in check(Rotates(8, True), torch.randn(2, 5, 3, 9), *angles)


class Excited(nn.Module):
    def __init__(self, channels, spelling):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, channels, 1), nn.Conv2d(channels, 4, 1)
        self.gate, self.spelling = nn.Conv2d(channels, channels, 1), spelling

    def forward(self, x):
        y = self.first(x)
        if self.spelling == "pool":
            return self.last(self.gate(F.adaptive_avg_pool2d(y, 1)).sigmoid() * y)
        return self.last(y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid())


@settings(max_examples=15)
@given(
    st.tuples(size((1, 5)), st.just(3), size((2, 30)), size((2, 30))),
    size((2, 70)),
    st.sampled_from(["pool", "mean"]),
    st.integers(1, 2),
    st.sampled_from([1, 5]),
)
def test_squeeze_and_excite(target, threads, shape, channels, spelling, order, count):
    threads(count)
    x = torch.randn(shape, requires_grad=True)
    check(Excited(channels, spelling), x, kernels=["gate_gradient"], order=order)


@pytest.mark.parametrize(
    "options", [{"padding_idx": 2}, {"scale_grad_by_freq": True}, {"sparse": True}]
)
def test_what_only_an_embeddings_gradient_shows(options):
    model = nn.Sequential(nn.Embedding(5, 8, **options), nn.Linear(8, 8))
    fast, tokens = intel_ext.optimize(model), torch.randint(5, (3, 9))
    with counted() as counts:
        found, wanted = (model_passes(m, tokens)[1] for m in (fast, model))
    assert counts.dispatched == 1 and found.layout == wanted.layout
    assert_same(found.to_dense(), wanted.to_dense())


def test_an_error_in_a_hook_is_raised_once():
    def refuse(tensor):
        calls.append(tensor)
        raise KeyError("refused")

    model, calls = intel_ext.optimize(Excited(4, "pool")), []
    model(x := torch.randn(2, 3, 4, 4))
    with torch.autograd.graph.saved_tensors_hooks(refuse, id), pytest.raises(KeyError):
        model(x)
    assert len(calls) == 1


class Sums(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.a(x) + self.b(x), F.silu(self.a(x)) * self.b(x), F.gelu(self.a(x))


@pytest.mark.parametrize("overrides", [False, True])
def test_autocast_gives_stocks_dtypes(overrides):
    model, x = Sums(), torch.randn(3, 8)
    with torch.autocast("cpu"), counted() as counts:
        found = intel_ext.optimize(model, aten_overrides=overrides)(x)
        assert [t.dtype for t in found] == [t.dtype for t in model(x)]
    assert counts.dispatched == 1


def test_a_mean_that_feeds_no_gate_has_a_dense_gradient():
    class Apart(Excited):
        def forward(self, x):
            return self.first(x.mean((2, 3), keepdim=True)), x * x

    x = torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last).requires_grad_()
    (gradient,) = torch.autograd.grad(intel_ext.optimize(Apart(4, ""))(x)[0].sum(), x)
    assert 0 not in gradient.stride()


def test_a_call_on_another_device_is_dispatched_too(no_grad):
    model = intel_ext.optimize(Rotates(8, True).to("meta"))
    inputs = [torch.empty(shape, device="meta") for shape in [(2, 5, 3, 9), *[(1, 1, 5, 8)] * 2]]
    with counted() as counts:
        result = model(*inputs)
    assert counts.dispatched == 1 and result.is_meta and result.shape == (2, 3, 5, 8)
