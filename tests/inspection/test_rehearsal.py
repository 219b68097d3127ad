"""`explain`, `sample_input` and calibration call the model, and leave no trace of the call."""

import collections
import copy
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import intel_ext
from intel_ext.quantization import Static

every_verb = pytest.mark.parametrize(
    "verb",
    [
        lambda model, x: intel_ext.explain(intel_ext.optimize(model, inplace=True), x),
        lambda model, x: intel_ext.optimize(model, inplace=True, sample_input=x),
        lambda model, x: intel_ext.quantize(model, Static(), [x, x]),
    ],
    ids=["explain", "sample_input", "calibration"],
)


class Counter:
    __slots__ = ("count",)


class Marked(nn.Parameter):
    pass


class Stateful(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.fc, self.change = nn.Linear(8, 8), change
        self.table = nn.Embedding(40_000, 8, max_norm=1)
        self.gain, self.marked = nn.Parameter(torch.ones(8)), Marked(torch.ones(8))
        self.total, self.array = torch.zeros(8), np.zeros(3)
        self.nested = {"history": [collections.deque([0], 2)], "names": set()}
        self.record, self.counter = SimpleNamespace(steps=0), Counter()
        self.counter.count = 0
        self.blank, self.recent = SimpleNamespace(), collections.OrderedDict(a=1, b=2)
        self.packed = torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
        self.generators = torch.Generator(), np.random.default_rng(0), random.Random(0)
        self.register_buffer("memory", torch.zeros(2))

    def forward(self, x):
        self.change(self)
        return self.fc(x)

    def state(self):
        draws = copy.deepcopy(self.generators)
        return repr(
            [
                {name: (t.shape, t.sum().item()) for name, t in self.state_dict().items()},
                (self.total, self.array, self.nested, self.record, self.counter.count),
                (draws[0].get_state().sum(), draws[1].random(), draws[2].random()),
                (torch.get_rng_state().sum(), np.random.get_state()[2], hash(random.getstate())),
                (self.gain.requires_grad, self.blank, self.recent),
            ]
        )


CHANGES = {
    "plain tensor": lambda s: s.total.add_(1),
    "parameter": lambda s: s.gain.data.mul_(2),
    "parameter of a subclass": lambda s: s.marked.data.mul_(2),
    "large parameter": lambda s: s.table(torch.arange(9)),
    "large parameter in a list": lambda s: torch._foreach_mul_([s.table.weight.data], 2),
    "data replaced": lambda s: setattr(s.gain, "data", torch.zeros(3)),
    "frozen": lambda s: s.gain.requires_grad_(False),
    "buffer resized": lambda s: s.memory.resize_(100).fill_(1),
    "buffer replaced": lambda s: setattr(s, "memory", torch.ones(5)),
    "new buffer": lambda s: s.register_buffer("new", torch.ones(1)),
    "array": lambda s: s.array.fill(1),
    "deque": lambda s: s.nested["history"][0].append(1),
    "set": lambda s: s.nested["names"].add("a"),
    "object": lambda s: setattr(s.record, "steps", 1),
    "empty object": lambda s: setattr(s.blank, "steps", 1),
    "order": lambda s: s.recent.move_to_end("a"),
    "slot": lambda s: setattr(s.counter, "count", 1),
    "own generators": lambda s: (
        [torch.rand(1, generator=s.generators[0])] + [g.random() for g in s.generators[1:]]
    ),
    "global generators": lambda s: (torch.rand(1), np.random.rand(), random.random()),
}


@every_verb
@pytest.mark.parametrize("change", CHANGES)
def test_every_kind_of_state_is_left_as_it_was(no_grad, verb, change):
    model, x = Stateful(CHANGES[change]), torch.randn(4, 8)
    before = model.state()
    verb(model, x)
    assert model.state() == before
    model(x)
    assert model.state() != before


@every_verb
def test_what_hooks_fill_is_left_as_it_was(verb):
    class Recorder:
        def __init__(self):
            self.seen = {}

        def hook(self, module, args, y):
            self.seen["last"] = y

    def once(*call):
        nonlocal calls
        calls += 1
        handle.remove()

    model, recorder, calls = nn.Sequential(nn.Linear(8, 8)), Recorder(), 0
    model.register_forward_hook(recorder.hook)
    handle = model[0].register_forward_hook(once)
    verb(model, torch.randn(4, 8))
    assert (recorder.seen, calls) == ({}, 0)
    model(torch.randn(4, 8))
    assert (len(recorder.seen), calls) == (1, 1)


def test_tensors_stay_in_their_memory_and_a_pending_backward_pass_works():
    model = intel_ext.optimize(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
    loss = model(torch.randn(4, 8)).square().sum()
    held = model.state_dict()
    before = copy.deepcopy(held)
    intel_ext.explain(model, torch.randn(4, 8))
    loss.backward()
    torch.testing.assert_close(held, before, rtol=0, atol=0)
    model(torch.randn(4, 8))
    assert held["1.num_batches_tracked"] == 2


def test_a_lazy_module_is_initialized_and_nothing_more():
    model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d())
    intel_ext.optimize(model, inplace=True, sample_input=torch.randn(4, 5))
    assert model[0].weight.shape == (8, 5)
    assert not model[1].running_mean.any() and not model[1]._forward_pre_hooks


class Streaming(nn.Module):
    history: list[int]

    def __init__(self):
        super().__init__()
        self.fc, self.steps, self.history = nn.Linear(8, 8), 0, []
        self.register_buffer("last", torch.zeros(8))
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        self.steps += 1
        self.history.append(self.steps)
        self.last = self.fc(x)
        self.total.add_(1)
        return self.last


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_script_modules_state_is_left_as_it_was():
    model = torch.jit.script(nn.Sequential(Streaming()))
    inner = getattr(intel_ext.optimize(model, sample_input=torch.ones(8)), "0")
    assert (inner.steps, list(inner.history)) == (0, [])
    assert not inner.last.any() and not inner.total.any()


def test_large_weights_are_not_held_twice():
    model = intel_ext.optimize(nn.Linear(1024, 1024))
    with torch.profiler.profile(profile_memory=True) as profile:
        intel_ext.optimize(model, inplace=True, sample_input=torch.ones(1, 1024))
    assert 0 < max(e.nbytes() for e in profile.profiler.kineto_results.events()) < 1 << 20
