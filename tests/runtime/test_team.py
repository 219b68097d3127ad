"""One team of threads serves a call, however many torch has and wherever they may run."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from blocks import block, image
from processes import python
from reference import assert_same
from torch import nn

import intel_ext
from intel_ext import _C

pytestmark = pytest.mark.usefixtures("no_grad")


def mixed():
    """Our kernels between small stock ops, large ones, and one that may raise."""

    def forward(s, x, index):
        y = s.depthwise(s.wide(x).relu())
        y = s.narrow(y * y.mean((2, 3), keepdim=True).cos()).cumsum(2)
        return s.head(s.b(y).flatten(1)[:, :300].index_select(0, index))

    layers = {
        "wide": nn.Conv2d(8, 200, 3),
        "narrow": nn.Conv2d(200, 8, 1),
        "head": nn.Linear(300, 500),
    }
    return block(forward, depthwise=nn.Conv2d(200, 200, 3, groups=200), **layers)


@pytest.mark.parametrize("count", [1, 2, 3, 8, 64])
def test_any_number_of_threads_gives_stocks_answers(target, threads, count):
    model, index = mixed(), torch.zeros(20, dtype=torch.long)
    calls = [(image(1, 8, side, 50), index) for side in (7, 7, 7, 7, 110, 110, 7)]
    expected, fast = [model(*call) for call in calls], intel_ext.optimize(model)
    threads(count)
    assert_same([fast(*call) for call in calls], expected)


def test_callers_keep_their_teams_apart_and_survive_errors(threads):
    threads(3)
    model, x = mixed(), image(1, 8, 9, 30)
    fast, expected = intel_ext.optimize(model), model(x, torch.tensor([0]))

    @torch.no_grad()
    def serve(turn):
        if turn % 10 < 9:
            return assert_same(fast(x, torch.tensor([0])), expected)
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            fast(x, torch.tensor([5]))

    with ThreadPoolExecutor(3) as pool:
        assert len(list(pool.map(serve, range(120)))) == 120


def test_a_small_model_starts_no_threads_and_a_large_one_works_on_a_single_core():
    script = """
import os, torch, intel_ext
from torch import nn
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
torch.set_grad_enabled(False)
model = intel_ext.optimize(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)))
for rows in (1, 4096):
    before = len(os.listdir("/proc/self/task"))
    results = [model(torch.empty(1, 64).fill_(1).expand(rows, 64))[-1] for _ in range(20)]
    print(len(os.listdir("/proc/self/task")) > before, torch.equal(results[0], results[-1]))
"""
    assert python(script, OMP_NUM_THREADS="2").split() == ["False", "True", "True", "True"]


def test_a_simulation_of_more_cores_gives_the_same_answers():
    model, call = mixed(), (image(1, 8, 30, 30), torch.tensor([0]))
    fast = intel_ext.optimize(model)
    _C.simulate_cores(16)
    try:
        result = fast(*call)
    finally:
        shared, longest = _C.simulate_cores(0)
    assert_same(result, model(*call))
    assert 0 < longest < shared
