"""LSTM inference on our kernels, and recurrent layers across changes of mode."""

import copy

import pytest
import torch
from blocks import ops_run
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close, assert_same, rms_error
from strategies import size
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import intel_ext


@settings(max_examples=40)
@given(data=st.data(), flags=st.lists(st.booleans(), min_size=4, max_size=4))
def test_lstm_inference(target, no_grad, data, flags):
    torch.manual_seed(0)
    inputs, features, batch = (data.draw(size((1, 9), (10, 70))) for _ in range(3))
    length, layers = data.draw(size((1, 30))), data.draw(size((1, 2)))
    model = nn.LSTM(inputs, features, layers, flags[0], flags[1], bidirectional=flags[2]).eval()
    x = torch.randn((batch, length, inputs) if flags[1] else (length, batch, inputs))
    state = tuple(torch.randn(2, layers * (1 + flags[2]), batch, features)) if flags[3] else None
    assert_same(intel_ext.optimize(model)(x, state), model(x, state))


@pytest.mark.parametrize("enabled", [False, True])
def test_it_has_a_switch(no_grad, route, enabled):
    route("intel_ext")
    model = intel_ext.optimize(nn.LSTM(8, 8).eval(), optimize_lstm=enabled)
    assert ("intel_ext::lstm" in ops_run(model, torch.randn(5, 2, 8))) == enabled


def test_lstm_under_autocast(no_grad):
    model, x = nn.LSTM(16, 24).eval(), torch.randn(9, 3, 16)
    with torch.autocast("cpu"):
        result = intel_ext.optimize(model)(x)[0]
    assert rms_error(result, model(x)[0]) < 2e-3


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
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
