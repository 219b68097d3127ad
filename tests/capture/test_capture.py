"""Awkward `forward`s are traced faithfully or not at all."""

import copy
import enum
import functools
import gc
import math
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from blocks import block, check, conv, count_traces, image, net, runs_our_kernels, steps
from reference import assert_same
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import intel_ext

Mode = enum.Enum("Mode", "ON OFF")
GAIN = 2.0
LOG = []


def counts_calls(self, x):
    self.count += 1
    return self.a(x) * self.count


def keeps_features(self, x):
    self.kept.append(self.a(x))
    return sum(self.kept)


def appends_to_global(self, x):
    LOG.append(1)
    return F.relu(self.a(x))


def uses_with(self, x):
    with torch.no_grad():
        y = self.a(x)
    return y.requires_grad, self.b(y)


def uses_try(self, x):
    try:
        return self.a(x).view(7, 11)
    except RuntimeError:
        return self.b(x)


def loops_over_batch(self, x):
    return torch.stack([self.a(item) for item in x])


def formats_shape(self, x):
    return self.a(x) * {"2": 3}.get(f"{x.shape[0]}", 1)


def compares_identity(self, x):
    y = x.contiguous()
    return self.a(x) * (2 if y is x else 3)


def asks_grad_mode(self, x):
    return self.a(x) * (2 if torch.is_grad_enabled() else 3)


def uses_match(self, x):
    match x.shape:
        case (_, _, _, _):
            return self.a(x)
    return x


def formats_before_asserting(self, x):
    gain = 2 if str(x.size(0)) == "2" else 3
    torch._assert(x.dim() == 4, "rank")
    return self.a(x) * gain


def catches_everything(self, x):
    try:
        gain = x.real
    except:  # noqa: E722
        gain = 3
    return self.a(x) * gain


def returns_its_list(self, x):
    return self.a(x), self.kept


def mutable_default(self, x, seen=[]):  # noqa: B006
    seen.append(1)
    return self.a(x) * len(seen[:1])


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (counts_calls, "stores state in `.count`"),
        (keeps_features, "stores state in a list"),
        (appends_to_global, "stores state in a list"),
        (mutable_default, "stores state in a list"),
        (uses_with, "uses `with`"),
        (uses_match, "uses `match`"),
        (formats_before_asserting, "makes text"),
        (catches_everything, "uses `try`"),
        (returns_its_list, "returns `kept`"),
        (uses_try, "uses `try`"),
        (loops_over_batch, "loops over or star-unpacks"),
        (formats_shape, "makes text"),
        (compares_identity, "compares objects"),
    ],
)
def test_what_cannot_be_traced_runs_as_written(forward, reason):
    optimized = check(block(forward, count=0, kept=[]), image())
    assert reason in intel_ext.explain(optimized).untraced[0].reason
    assert runs_our_kernels(optimized, image())


def test_each_grad_mode_gets_its_own_trace():
    optimized = check(block(asks_grad_mode), image())
    assert not intel_ext.explain(optimized, image()).untraced


def optional_arguments(self, x, gate=None, *, scale=1, twice=False):
    y = F.relu(self.a(x))
    if gate is not None:
        y = y * gate
    return (self.b(y) if twice else y) * scale


def test_each_kind_of_call_gets_its_own_trace(no_grad):
    model = block(optional_arguments)
    optimized, x = intel_ext.optimize(model), image()
    calls = [{}, {"gate": image()}, {"gate": None}, {"twice": True}, {"scale": 2}, {"scale": 0.5}]
    for keywords in calls * 2:
        assert_same(optimized(x, **keywords), model(x, **keywords))
    assert_same(optimized(gate=x * 2, x=x), model(x, x * 2))
    assert steps(optimized, x, x) == ["conv2d+relu+mul"]


def helper(y, gain=3, *, shift=0):
    return F.relu(y) * gain * GAIN + shift


def unpacks_shape(self, x):
    n, c, h, w = x.shape
    return F.relu(self.a(x)).reshape(n, c, h * w)[: max(n - 1, 1), : math.ceil(c / 3)]


@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: helper(s.a(x)),
        lambda s, x: F.relu(s.a(x)) * torch.rand(6, 5).exp().shape[0] - torch.randn(5),
        lambda s, x: {"out": [F.relu(s.a(x)), None, 3], "in": x},
        lambda s, x: s.function(s.a(x)),
        lambda s, x: [layer(x).relu() for layer in s.layers][-1],
        lambda s, x: s.table["one"](x).relu() if "one" in s.table and len(s.layers) else x,
        lambda s, x: F.relu(getattr(s, "missing", s.a)(x)) if hasattr(s, "a") else x,
        lambda s, x: F.relu(s.a(x)) if isinstance(x, torch.Tensor) and s.settings["on"] else x,
        lambda s, x: nn.Sequential.forward(s.layers[0:], x).relu() if x is not None else x,
        lambda s, x: s.a(x).relu() if s.mode == Mode.ON else x,
        unpacks_shape,
    ],
)
def test_ordinary_python_is_traced(forward):
    model = block(
        forward,
        function=functools.partial(F.relu, inplace=True),
        layers=nn.ModuleList([conv()]),
        table=nn.ModuleDict({"one": conv()}),
        settings={"on": True},
        mode=Mode.ON,
    )
    assert steps(check(model, image())) == ["conv2d+relu"]


def reads_everything(self, x):
    y = self.function(self.a(x)) * self.gain * self.gains[0] * self.table["gain"] * self.mask
    return helper(y) * getattr(self, "extra", 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda m, patch: setattr(m, "gain", 3.0),
        lambda m, patch: setattr(m, "gain", torch.tensor(3.0)),
        lambda m, patch: setattr(m, "mask", torch.zeros(5)),
        lambda m, patch: setattr(m, "function", torch.tanh),
        lambda m, patch: setattr(m, "extra", 4),
        lambda m, patch: m.register_buffer("extra", torch.tensor(4.0)),
        lambda m, patch: m.gains.insert(0, 5),
        lambda m, patch: m.table.update(gain=7),
        lambda m, patch: setattr(m.a, "forward", lambda x: x),
        lambda m, patch: patch.setitem(globals(), "GAIN", 9.0),
        lambda m, patch: patch.setitem(globals(), "helper", torch.sin),
        lambda m, patch: patch.setattr(helper, "__defaults__", (8,)),
        lambda m, patch: patch.setattr(helper, "__kwdefaults__", {"shift": 8}),
        lambda m, patch: patch.setitem(helper.__kwdefaults__, "shift", 8),
        lambda m, patch: patch.setattr(helper, "__code__", (lambda y, gain=3: -y).__code__),
        lambda m, patch: patch.setattr(F, "relu", torch.cos),
        lambda m, patch: patch.setattr(torch.Tensor, "__mul__", torch.Tensor.add),
        lambda m, patch: patch.setattr(nn.Conv2d, "__call__", lambda self, x: x),
        lambda m, patch: patch.setattr(nn.Conv2d, "_call_impl", lambda self, x: x),
        lambda m, patch: patch.setattr(nn.Conv2d, "bias", property(lambda _: None), raising=False),
        lambda m, patch: patch.setattr(type(m), "gain", property(lambda _: 7), raising=False),
        lambda m, patch: patch.setitem(globals(), "getattr", lambda *_: 3),
        lambda m, patch: vars(m.a).update(bias=None),
        lambda m, patch: patch.setattr(nn.Conv2d, "forward", lambda self, x: x),
        lambda m, patch: patch.setattr(type(m), "forward", lambda self, x: self.b(x)),
    ],
)
def test_whatever_a_trace_read_may_change(no_grad, monkeypatch, change):
    values = {"gain": 2.0, "gains": [2], "table": {"gain": 2}, "mask": torch.ones(5)}
    model = block(reads_everything, function=torch.sigmoid, **values)
    optimized, x = intel_ext.optimize(model), image()
    before = optimized(x)
    assert steps(optimized) == ["conv2d+sigmoid"]
    change(model, monkeypatch)
    change(optimized, monkeypatch)
    assert not torch.allclose(model(x), before)
    assert_same(optimized(x), model(x))


def test_an_equal_number_of_another_type_is_a_change():
    model = block(lambda s, x, counts: (s.a(x).relu(), counts * s.gain), gain=2)
    inputs = image(), torch.arange(3)
    optimized = check(model, *inputs)
    assert steps(optimized, *inputs) == ["conv2d+relu"]
    model.gain = optimized.gain = 2.0
    assert_same(optimized(*inputs), model(*inputs))


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize(
    ("activation", "owner", "name", "patch"),
    [
        (F.relu, torch, "relu", torch.tanh),
        (F.silu, torch._C._nn, "silu", lambda x: x.tanh()),
        (F.sigmoid, torch.Tensor, "sigmoid", torch.Tensor.tanh),
        (lambda y: y.relu(), nn.Parameter.__base__, "relu", lambda self: -self),
    ],
)
def test_a_patch_of_what_a_fused_op_would_call_takes_effect(
    no_grad, monkeypatch, activation, owner, name, patch, early
):
    model, x = block(lambda s, x: activation(s.a(x))), image()
    optimized = intel_ext.optimize(model, sample_input=None if early else x)
    with monkeypatch.context() as patches:
        patches.setattr(owner, name, patch, raising=False)
        assert_same(optimized(x), model(x))
    assert "+" in steps(optimized, x)[0]


def sets_a_sibling(self, x):
    self.others[0].negative_slope = -self.others[0].negative_slope
    return x


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m[0].register_forward_hook(lambda *_: m.add_module("3", nn.Tanh())),
        lambda m: m[0].register_forward_pre_hook(lambda *_: setattr(m[3], "negative_slope", 2.0)),
        lambda m: m[0].register_forward_hook(lambda *_, last=m[3]: last.__init__(0.5)),
        lambda m: m.add_module("1", block(sets_a_sibling, others=[m[3]])),
    ],
)
def test_what_untraced_code_changes_takes_effect_in_the_same_call(no_grad, change):
    model, x = nn.Sequential(conv(), nn.Identity(), conv(), nn.LeakyReLU()), image()
    optimized = intel_ext.optimize(model, sample_input=x)
    for contender in (model, optimized):
        torch.manual_seed(1)
        change(contender)
    for _ in range(3):
        assert_same(optimized(x), model(x))


def test_a_hook_that_only_watches_costs_only_its_own_layer(no_grad):
    model, seen = nn.Sequential(conv(), nn.ReLU(), conv(), nn.ReLU()), []
    model[0].register_forward_hook(lambda module, args, y: seen.append(y))
    assert steps(check(model, image()), image()) == ["conv2d+relu"]


def test_a_replaced_child_is_not_kept_by_the_plans_of_other_calls(no_grad):
    optimized = intel_ext.optimize(net())
    optimized.train()(image())
    old = weakref.ref(optimized.head)
    optimized.head = nn.Linear(8, 2)
    optimized.eval()(image())
    gc.collect()
    assert old() is None


def test_closures_are_read_under_guard_and_never_written(no_grad):
    gain, calls = 2, 0

    def counting(self, x):
        nonlocal calls
        calls += 1
        return self.a(x)

    model, x = block(lambda s, x: F.relu(s.a(x)) * gain), image()
    optimized = check(model, x)
    assert steps(optimized) == ["conv2d+relu"]
    gain = 5
    assert_same(optimized(x), model(x))
    check(block(counting), x)
    assert calls == 10


class Standardized(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean(), self.bias)


class Shifted(nn.Conv2d):
    def forward(self, x):
        return super().forward(x + 1) * 2


class CalledTwice(nn.Conv2d):
    def __call__(self, x):
        return super().__call__(super().__call__(x))


@pytest.mark.parametrize("cls", [Standardized, Shifted, CalledTwice])
def test_subclasses_keep_their_own_behaviour(cls):
    optimized = check(nn.Sequential(cls(8, 8, 1), nn.ReLU()), image())
    assert runs_our_kernels(optimized, image())


# As text, since pytest rewrites the `assert` statements in this file.
CHECKS_INPUT = """
def checks_input(self, x):
    assert x.dim() == 4, f"rank {x.dim()}"
    if x.shape[0] > 2:
        raise ValueError(f"batch of {x.shape[0]}")
    y = self.a(x)
    torch._assert(x.shape[2] == 6, f"height {x.shape[2]}")
    return F.relu(y)
"""


def test_checks_in_forward_still_raise_their_own_errors():
    scope = {"torch": torch, "F": F}
    exec(CHECKS_INPUT, scope)
    optimized = check(block(scope["checks_input"]), image())
    assert steps(optimized) == ["conv2d+relu"]
    with pytest.raises(AssertionError, match="rank 3"):
        optimized(image(8, 6, 5))
    with pytest.raises(ValueError, match="batch of 3"):
        optimized(image(3, 8, 6, 5))
    with pytest.raises(AssertionError, match="height 7"):
        optimized(image(2, 8, 7, 5))
    with pytest.raises(ValueError, match="expected 4D input"):
        intel_ext.optimize(net())(image(8, 8, 8))


def sometimes_none(self, x):
    self.last = x.mean()
    return None if x.sum() > -1e9 else x


def asks_if_none(self, x):
    y = self.child(x)
    return self.a(x) if y is None else self.b(y)


def reads_what_child_stored(self, x):
    self.child(x)
    return self.a(x) if self.child.last is None else self.b(x) + self.child.last


@pytest.mark.parametrize("forward", [asks_if_none, reads_what_child_stored])
def test_nothing_is_assumed_of_an_untraced_child(forward):
    check(block(forward, child=block(sometimes_none, last=None)), image())


def test_a_parent_may_read_what_its_hook_stored(no_grad):
    def forward(self, x):
        self.a(x)
        return self.b(self.kept["a"])

    optimized = intel_ext.optimize(block(forward, kept={"a": 0}))
    optimized.a.register_forward_hook(lambda module, args, y: optimized.kept.update(a=y))
    for x in (image(), image()):
        torch.testing.assert_close(optimized(x), optimized.b(optimized.a(x)))


def test_state_that_untraced_code_writes_is_never_stale(no_grad):
    store, shared = {}, {}

    def fills_buffer(self, x):
        self.gain = x.mean()
        return x

    def writes_shared(self, x):
        shared["skip"] = x
        return self.a(x)

    hooked = block(lambda s, x: (s.a(x), s.b(store["y"]))[1])
    hooked.a.register_forward_hook(lambda module, args, y: store.update(y=y))
    child = block(fills_buffer)
    child.register_buffer("gain", None)
    buffered = block(
        lambda s, x: s.a(s.child(x)) * (1 if s.child.gain is None else s.child.gain), child=child
    )
    siblings = nn.Sequential(
        block(writes_shared), block(lambda s, x: s.a(x) + shared.get("skip", 0))
    )
    for model in (hooked, buffered, siblings):
        optimized = intel_ext.optimize(model)
        for x in (image(), image(), image()):
            assert_same(optimized(x), model(x))


def test_fusion_goes_on_around_an_untraced_child():
    model = nn.Sequential(conv(), nn.ReLU(), block(counts_calls, count=0), conv(), nn.Tanh())
    assert steps(check(model, image()), image()) == ["conv2d+relu", "conv2d+tanh", "conv2d"]


def test_attributes_that_never_settle_cost_few_traces(no_grad, monkeypatch):
    traces = count_traces(monkeypatch)
    model = block(lambda s, x: s.a(x) * s.gain, gain=0)
    optimized, x = intel_ext.optimize(model), image()
    for model.gain in range(300):
        optimized.gain = model.gain
        assert_same(optimized(x), model(x))
    assert len(traces) < 30


class Marked(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs or {})
        return result + 1 if function is F.conv2d else result


def test_tensor_subclasses_see_stock_ops(no_grad):
    model = net()
    optimized, x = intel_ext.optimize(model), image()
    assert_same(optimized(x.as_subclass(Marked)), model(x.as_subclass(Marked)))
    for contender in (model, optimized):
        contender.body.conv._parameters["weight"] = model.body.conv.weight.as_subclass(Marked)
    assert_same(optimized(x), model(x))


def test_tools_that_watch_ops_see_stock_ones(no_grad):
    model = net()
    optimized, x = intel_ext.optimize(model), image()
    counts = []
    for contender in (model, optimized):
        with FlopCounterMode(display=False) as counter:
            contender(x)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0
    assert_same(torch.vmap(optimized)(x[None]), torch.vmap(model)(x[None]))
    assert torch.fx.symbolic_trace(optimized).code == torch.fx.symbolic_trace(model).code
    with torch.device("cpu"):
        assert runs_our_kernels(optimized, x)


def test_graph_modules_and_lazy_modules(no_grad):
    traced = check(torch.fx.symbolic_trace(net()), image())
    assert runs_our_kernels(copy.deepcopy(traced), image())
    lazy = intel_ext.optimize(nn.Sequential(nn.LazyConv2d(4, 3), nn.ReLU()), inplace=True)
    x = image()
    torch.testing.assert_close(lazy(x), F.conv2d(x, lazy[0].weight, lazy[0].bias).relu())
    assert steps(lazy) == ["conv2d+relu"]


def test_guards_that_have_failed_do_not_read_a_tensor_that_has_gone_since():
    script = """
import torch
from intel_ext import _C

# Its neighbours go first, so that its memory is unmapped.
before = [torch.empty(0) for _ in range(60000)]
state = {"weight": torch.ones(3), "flag": 2}
after = [torch.empty(0) for _ in range(60000)]
del before, after
entries = "weight", _C.TensorKind(state["weight"]), "flag", 1
groups, seen = ((), ((state, entries),), (), ()), _C.Seen()
assert not _C.guards_hold(None, groups, seen)
state["weight"] = None
assert not _C.guards_hold(None, groups, seen)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
