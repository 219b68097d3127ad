"""Stock ops that only move elements, as a program runs them."""

import pytest
import torch
import torch.nn.functional as F
from blocks import ops_run
from counts import HOSTS
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]


class Moves(nn.Module):
    """Returns what it moves, so that stock's strides show, and reads it too."""

    def __init__(self, move):
        super().__init__()
        self.layer, self.move = nn.Linear(2, 2), move
        self.eval()

    def forward(self, small, x):
        return self.layer(small), self.move(x), self.move(x)[..., 1:].neg()


class Indexing(nn.Embedding):
    def forward(self, indices):
        return self.weight[indices]


def check(host, move, make, kernel):
    model, small = Moves(move), torch.randn(1, 2)
    fast = host(model, small, make())
    for _ in range(4):
        x = make()
        for found, wanted in zip(fast(small, x)[1:], model(small, x)[1:], strict=True):
            assert torch.equal(found, wanted) and found.stride() == wanted.stride()
    assert kernel in ops_run(fast, small, x)
    return fast


shapes = st.tuples(st.integers(1, 3), st.integers(33, 40), st.integers(30, 40), st.integers(36, 70))
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.int64])


def maker(shape, dtype):
    return lambda: torch.randn(shape).mul(100).to(dtype)


@pytest.mark.parametrize("host", HOSTS)
@settings(max_examples=12)
@given(shapes, dtypes, st.permutations([0, 1, 2]), st.booleans())
def test_views_are_copied_as_in_stock(host, shape, dtype, order, reshapes):
    def move(x):
        view = x[:, 1:, :, :-1].permute(*order, 3)
        return view.reshape(1, -1) if reshapes else view.contiguous()

    check(host, move, maker(shape, dtype), "intel_ext::copy_runs")


@pytest.mark.parametrize("host", HOSTS)
@settings(max_examples=12)
@given(shapes, dtypes, st.dictionaries(st.integers(-4, -2), st.integers(-50, 50), min_size=1))
def test_rolls(host, shape, dtype, shifts):
    def move(x):
        return torch.roll(x, tuple(shifts.values()), tuple(shifts))

    check(host, move, maker(shape, dtype), "intel_ext::copy_runs")


@pytest.mark.parametrize("host", HOSTS)
def test_padding_by_nothing_is_a_copy(host):
    def move(x):
        return F.pad(x, (0, 0, 0, 0)).add_(1) + x

    check(host, move, lambda: torch.randn(9, 70, 70), "intel_ext::copy_runs")


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("width", [3, 1000])
@pytest.mark.parametrize("counts_back", [False, True])
def test_rows_are_taken_and_a_bad_index_raises(host, width, counts_back):
    least, move = -50 * counts_back, (Indexing if counts_back else nn.Embedding)(50, width)
    fast = check(host, move, lambda: torch.randint(least, 50, (99,)), "intel_ext::take_rows")
    for bad in (50, least - 1):
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
            fast(torch.randn(1, 2), torch.full((99,), bad))
