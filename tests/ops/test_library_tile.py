"""Our drivers on oneDNN's micro-kernel, as on a CPU with AMX.

Without AMX it runs float32, and plain loops take its place for bf16 and bytes.
"""

import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_check import check
from reference import assert_close
from strategies import convolution_calls, linear_calls, size, tensor
from test_gradients import check as check_gradients

from intel_ext import _C

ops = torch.ops.intel_ext


@pytest.fixture
def tile(target, route):
    route("tile")


@pytest.fixture
def spoiled():
    yield lambda: _C.spoil_library_tile(True)
    _C.spoil_library_tile(False)


def op_of(call):
    return "convolution" if "groups" in call else "linear"


@settings(max_examples=60)
@given(call=st.one_of(linear_calls(), convolution_calls((1, 2, 3))), count=st.sampled_from([1, 3]))
def test_layers_match_stock(tile, threads, call, count):
    threads(count)
    check(op_of(call), call)


@settings(max_examples=15)
@given(call=st.one_of(linear_calls(), convolution_calls()))
def test_gradients_match_stock(tile, call):
    check_gradients(op_of(call), call)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("prepack", [True, False])
def test_long_sums_with_a_tail(tile, dtype, prepack):
    call = {"input": tensor([45, 1111]), "weight": tensor([300, 1111], scale=0.03), "dtype": dtype}
    check("linear", call | {"prepack": prepack, "activation": "relu", "before": tensor([45, 300])})


@settings(max_examples=10)
@given(size((16, 90)), size((16, 300)), size((16, 80)), st.booleans())
def test_attention_matches_stock(tile, queries, keys, features, causal):
    q, k, v = (torch.randn(1, 2, count, features) for count in (queries, keys, keys))
    expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=causal)
    assert_close(ops.scaled_dot_product_attention(q, k, v, is_causal=causal), expected)


def errors_of_each_driver():
    x, weight = torch.randn(2, 32, 12, 12), torch.randn(48, 32, 3, 3)
    rows, matrix, heads = torch.randn(64, 300), torch.randn(300, 300), torch.randn(1, 2, 64, 32)
    attention = ops.scaled_dot_product_attention, F.scaled_dot_product_attention
    pairs = [
        (ops.convolution(x, weight, winograd=False), F.conv2d(x, weight)),
        (ops.linear(rows, matrix), F.linear(rows, matrix)),
        (ops.mm(rows, matrix), rows @ matrix),
        [attend(heads, heads.flip(2), heads) for attend in attention],
    ]
    return [float((ours - stock).abs().max()) for ours, stock in pairs]


def test_every_driver_runs_on_it(tile, spoiled):
    spoiled()  # after its proof
    assert min(errors_of_each_driver()) > 1e-3


def test_it_is_left_out_while_onednn_is_turned_off(tile, spoiled):
    spoiled()
    with torch.backends.mkldnn.flags(enabled=False):
        assert max(errors_of_each_driver()) < 1e-3


def test_a_tile_that_fails_its_proof_is_named_once_and_left_out(route, spoiled, capfd):
    spoiled()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        route("tile")
        assert max(errors_of_each_driver() + errors_of_each_driver()) < 1e-3
    said = capfd.readouterr().err + "".join(str(warning.message) for warning in caught)
    assert said.count("multiplies Float without oneDNN's tile") == 1
