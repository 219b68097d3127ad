"""LSTM and GRU on our kernels, in both directions."""

import copy
import io

import pytest
import torch
from backward import model_passes
from blocks import ops_run
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close, assert_same, rms_error
from strategies import size
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import intel_ext

pytestmark = pytest.mark.usefixtures("our_kernels")

KINDS = [nn.LSTM, nn.GRU]
KERNELS = {"intel_ext::recurrence", "intel_ext::recurrence_gradient"}


class Packs(nn.Module):
    def __init__(self, body, lengths):
        super().__init__()
        self.body, self.lengths = body, lengths

    def forward(self, x, state=None):
        packed = pack_padded_sequence(x, self.lengths, self.body.batch_first, enforce_sorted=False)
        out, last = self.body(packed, state)
        return out.data, last


@st.composite
def calls(draw, kind):
    torch.manual_seed(draw(st.integers(0, 99)))
    inputs, features, batch = (draw(size((1, 9), (10, 70))) for _ in range(3))
    length, layers = draw(size((1, 3), (4, 30))), draw(size((1, 2)))
    bias, batch_first, both_ways, has_state, packs = (draw(st.booleans()) for _ in range(5))
    model = kind(inputs, features, layers, bias, batch_first, bidirectional=both_ways)
    x = torch.randn((batch, length, inputs) if batch_first else (length, batch, inputs))
    states = [torch.randn(layers * (1 + both_ways), batch, features) for _ in range(2)]
    states = [s.requires_grad_() for s in states]
    state = None if not has_state else tuple(states) if kind is nn.LSTM else states[0]
    if packs:
        model = Packs(model, torch.randint(1, length + 1, (batch,)))
    return model, x.requires_grad_(draw(st.booleans())), state


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=25)
@given(data=st.data(), count=st.sampled_from([1, 2, 5]))
def test_both_passes_are_stocks(target, threads, kind, data, count):
    threads(count)
    model, *inputs = data.draw(calls(kind))
    fast = intel_ext.optimize(model)
    assert set(ops_run(model_passes, fast, *inputs)) >= KERNELS
    for pair in zip(model_passes(fast, *inputs), model_passes(model, *inputs), strict=True):
        assert_close(*pair)
    with torch.inference_mode():
        assert_same(fast(*inputs), model(*inputs))


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=8)
@given(data=st.data())
def test_second_order_gradients(kind, data):
    model, *inputs = data.draw(calls(kind))
    found = model_passes(intel_ext.optimize(model), *inputs, order=2)
    with torch.backends.mkldnn.flags(enabled=False):
        for pair in zip(found, model_passes(model, *inputs, order=2), strict=True):
            assert_close(*pair)


@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_is_the_slope(kind):
    model, x = intel_ext.optimize(kind(5, 19, 2)), torch.randn(9, 4, 5, requires_grad=True)
    step = torch.randn_like(x) / 100
    (gradient,) = torch.autograd.grad(model(x)[0].sum(), x)
    rise = (model(x + step)[0] - model(x - step)[0]).sum() / 2
    assert rise.item() == pytest.approx((gradient * step).sum().item(), rel=2e-3)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
@pytest.mark.parametrize("shape", [(9,), (3, 9), (40, 9)])
def test_cells(target, kind, shape):
    class Twice(kind):
        def forward(self, x):
            return super().forward(x, super().forward(x))

    model, x = Twice(9, 21), torch.randn(shape, requires_grad=True)
    fast = intel_ext.optimize(model)
    assert set(ops_run(model_passes, fast, x)) >= KERNELS
    assert_same(model_passes(fast, x), model_passes(model, x))


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_sequence_and_its_last_state_alone(kind):
    model, x = kind(3, 17, bidirectional=True), torch.randn(300, 5, 3, requires_grad=True)
    fast = intel_ext.optimize(model)
    with torch.no_grad():
        assert_same(fast(x), model(x))
    assert_close(*(torch.autograd.grad(m(x)[1][0].sum(), x)[0] for m in (fast, model)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_value_spreads_as_in_stock(no_grad, kind, poison):
    model, x = kind(6, 20), torch.randn(12, 3, 6)
    x[4, 1, 2] = poison
    with torch.backends.mkldnn.flags(enabled=False):
        torch.testing.assert_close(intel_ext.optimize(model)(x), model(x), equal_nan=True)


@pytest.mark.parametrize("enabled", [False, True])
def test_it_has_a_switch(no_grad, enabled):
    model = intel_ext.optimize(nn.LSTM(8, 8).eval(), optimize_lstm=enabled)
    assert ("intel_ext::recurrence" in ops_run(model, torch.randn(5, 2, 8))) == enabled


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_projections_and_bad_operands_are_stocks():
    model, x = nn.LSTM(8, 8, proj_size=3), torch.randn(5, 2, 8)
    assert_same(intel_ext.optimize(model)(x), model(x))
    with pytest.raises(RuntimeError, match="same dtype"):
        intel_ext.optimize(nn.GRU(8, 8))(x, torch.zeros(1, 2, 8).bfloat16())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_is_as_accurate_as_autocast(target, kind, dtype):
    model, x = kind(80, 72, 2), torch.randn(20, 6, 80, requires_grad=True)
    exact = model_passes(model, x)
    with torch.backends.mkldnn.flags(enabled=False), torch.autocast("cpu", dtype):
        stock = model_passes(model, x)
        cast = model_passes(intel_ext.optimize(model), x)
    wished = model_passes(intel_ext.optimize(model, dtype), x)
    assert [t.dtype for t in cast] == [t.dtype for t in stock]
    assert [t.dtype for t in wished] == [t.dtype for t in exact]
    assert rms_error(wished[0], exact[0]) > 1e-6
    for found in (cast, wished):
        for ours, theirs, right in zip(found, stock, exact, strict=True):
            assert rms_error(ours, right) <= 1.25 * rms_error(theirs, right)


def test_autocast_narrows_an_lstms_result_as_onednn_does(no_grad):
    model, x = nn.LSTM(16, 24).eval(), torch.randn(9, 3, 16)
    with torch.autocast("cpu"):
        result = intel_ext.optimize(model)(x)[0]
    assert result.dtype == torch.bfloat16
    assert rms_error(result, model(x)[0]) < 2e-3


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", ["trace", "trace in bfloat16", "stock archive"])
def test_frozen_archives(no_grad, kind, way):
    model, x = kind(70, 20, 2).eval(), torch.randn(9, 3, 70)
    fast = intel_ext.optimize(model, torch.bfloat16 if "bfloat16" in way else None)
    script = torch.jit.freeze(torch.jit.trace(model if "stock" in way else fast, x))
    torch.jit.save(script, file := io.BytesIO())
    file.seek(0)
    loaded = intel_ext.optimize(torch.jit.load(file)) if "stock" in way else torch.jit.load(file)
    for length in (9, 9, 9, 4):
        x = torch.randn(length, 3, 70)
        assert_same(loaded(x), fast(x))
    assert "intel_ext::recurrence" in ops_run(loaded, x)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", [*KINDS, nn.RNN])
def test_training_and_inference_take_turns(kind, packed):
    def run(model):
        result = model(pack_padded_sequence(x, [7, 5, 2]) if packed else x)[0]
        return result.data if packed else result

    x, stock = torch.randn(7, 3, 40), kind(40, 48, 2, dropout=0.2, bidirectional=True)
    model = copy.deepcopy(stock)
    ours = intel_ext.optimize(model, torch.optim.SGD(model.parameters(), 0.5))
    results = []
    for model, optimizer in (ours, (stock, torch.optim.SGD(stock.parameters(), 0.5))):
        torch.manual_seed(1)
        found = []
        for _ in range(3):
            optimizer.zero_grad()
            run(model.train()).square().mean().backward()
            optimizer.step()
            with torch.no_grad():
                found.append(run(model.eval()))
        results.append(torch.stack(found))
    assert_close(*results)


def test_a_bias_and_a_cast_input_may_be_written_between_the_passes():
    model, x = intel_ext.optimize(nn.GRU(8, 8)), torch.randn(5, 2, 8)
    with torch.autocast("cpu"):
        loss = model(x)[0].sum()
    before = torch.autograd.grad(loss, model.weight_ih_l0, retain_graph=True)
    with torch.no_grad():
        x.zero_(), model.bias_hh_l0.zero_()
    assert_same(torch.autograd.grad(loss, model.weight_ih_l0), before)


def test_a_frozen_layers_input_and_the_state_may_be_written_between_the_passes():
    model, found = nn.GRU(8, 8).requires_grad_(False), []
    point, first = torch.randn(5, 2, 8, requires_grad=True), torch.randn(1, 2, 8)
    for m in (intel_ext.optimize(model), model):
        x, state = point * 1, first.clone()
        x += m(x, state)[0]
        if m is not model:
            state.zero_()
        found.append(torch.autograd.grad(x.square().sum(), point))
    torch.testing.assert_close(*found)
