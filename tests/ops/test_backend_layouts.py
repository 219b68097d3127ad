"""A convolution's result has the layout of whichever backend stock picks for it."""

import pytest
import torch
from blocks import ops_run
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_same
from torch import nn

import intel_ext

pytestmark = pytest.mark.filterwarnings("ignore")


def channels_last(t):
    return t.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)


@st.composite
def models(draw, axes=(1, 2, 3, 3)):
    """Up to three convolutions, and an input; either may be channels-last."""

    def pick(*values):
        return draw(st.sampled_from(values))

    torch.manual_seed(0)
    rank, width, layers = pick(*axes), pick(1, 4, 4), []
    x = torch.randn(pick(1, 1, 2, 16), width, *[5] * rank)
    for _ in range(pick(1, 2, 3)):
        kernel, dilation = pick((1, 1), (3, 1), (3, 1), (3, 2), (5, 1))
        kind = getattr(nn, f"{pick('Conv', 'Conv', 'ConvTranspose')}{rank}d")
        window = {"padding": kernel // 2 * dilation, "dilation": dilation}
        layer = kind(width, 4, kernel, groups=min(width, pick(1, 1, 2, 4)), **window)
        if pick(False, False, False, True):
            layer.weight.data = channels_last(layer.weight.data)
        norm = getattr(nn, f"BatchNorm{rank}d")(4)
        layers += [layer, *pick([], [nn.ReLU()], [norm, nn.ReLU()])]
        width = 4
    dtype = pick(torch.float32, torch.float32, torch.float64)
    x = channels_last(x) if pick(True, True, False) else x
    return nn.Sequential(*layers).to(dtype).eval(), x.to(dtype)


@settings(max_examples=150)
@given(case=models(), onednn=st.booleans(), private=st.booleans(), count=st.sampled_from([1, 2]))
def test_a_block_has_stocks_layout(threads, case, onednn, private, count):
    threads(count)
    stock, x = case
    model = intel_ext.optimize(stock, channels_last=private)
    with torch.backends.mkldnn.flags(enabled=onednn):
        for gradients in (False, False, False, True):
            with torch.set_grad_enabled(gradients):
                assert_same(model(x), stock(x))
        assert intel_ext.explain(model, x).fused


@settings(max_examples=25)
@given(case=models(axes=(3,)))
def test_a_frozen_script_of_volumes_has_stocks_layout(no_grad, case):
    stock, x = case
    script = torch.jit.trace(stock, x)
    model = intel_ext.optimize(script)
    for _ in range(3):
        assert_same(model(x), stock(x))
    assert x.dtype == torch.float64 or "intel_ext::convolution" in ops_run(model, x)


@pytest.mark.parametrize("batch", [1, 2])
def test_autocast_changes_the_backend(no_grad, batch):
    stock, x = nn.Conv3d(3, 8, 3), channels_last(torch.randn(batch, 3, 6, 7, 7))
    with torch.autocast("cpu", torch.bfloat16):
        assert intel_ext.optimize(stock)(x).stride() == stock(x).stride()
