"""A few hundred of the fuzzer's programs, and proof that it can fail."""

import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
from fuzzing import TRACED, judge, lives
from random_modules import WAYS, Program, write

import intel_ext
from intel_ext import _C

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def assert_agree(seeds, way=None):
    programs = [program for seed in seeds for program in lives(seed, way).values()]
    verdicts, reports = zip(*map(judge, programs), strict=True)
    assert not any(reports), "\n".join(filter(None, reports))
    assert sum(verdict.startswith("agreed") for verdict in verdicts) > 0.7 * len(programs)


def first_report():
    return next(filter(None, (judge(write(seed, "eager"))[1] for seed in range(300))), "")


@pytest.mark.parametrize("way", WAYS)
def test_random_programs_match_stock(way):
    TRACED.clear()
    assert_agree(range(300 if way == "eager" else 8), way)
    assert way != "eager" or TRACED[True] > 0.4 * TRACED.total()


def assert_many_agree(seeds):
    gc.freeze()  # or each collection would walk all that torch has imported
    assert_agree(seeds)


@pytest.mark.full
@pytest.mark.parametrize("first", range(0, 50_000, 2000))
def test_fifty_thousand_seeds_match_stock(first):
    # In a process of its own, since the fuzzer grows by half a gigabyte for each thousand.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(assert_many_agree, range(first, first + 2000)).result()


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (lambda y: y * 1.0002, "result 0: off by"),
        (lambda y: y + (y - y.detach()) * 0.0002, "gradient of"),
    ],
)
def test_a_small_error_is_noticed(monkeypatch, plant, symptom):
    def faulty(model, optimize=intel_ext.optimize, **settings):
        model = optimize(model, **settings)
        model.register_forward_hook(lambda module, args, results: tuple(map(plant, results)))
        return model

    monkeypatch.setattr(intel_ext, "optimize", faulty)
    assert symptom in first_report()


def test_sums_that_cancel_are_excused_for_their_rounding_and_no_more(monkeypatch):
    # A norm of a constant, then a mean: the gradient of the layer's bias is zero less its rounding.
    source = """
C = 8
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(C, C, 1), nn.BatchNorm2d(C)
    def forward(self, x):
        return (self.bn(self.conv(x - x)).mean((2, 3)),)
def prepare(model):
    return model.train()
def play(model):
    call(model, (1, C, 6, 3), gradients=True)
"""

    def verdict(error):
        def faulty(model):
            model.conv.bias.register_hook(lambda gradient: gradient + error)
            return model

        monkeypatch.setattr(intel_ext, "optimize", faulty)
        return judge(Program(0, "eager", {}, source))[0]

    # The terms add up to some hundreds, so 1e-4 is a few units in their last place.
    assert (verdict(1e-4), verdict(1e-2)) == ("agreed within rounding", "failed")


def test_a_missed_edit_is_noticed(monkeypatch):
    monkeypatch.setattr(_C, "guards_hold", lambda *_: True)
    assert "def play(model):" in first_report()
