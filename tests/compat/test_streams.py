"""Tasks and streams give the model's own answer, or refuse."""

import copy
import dataclasses
import threading
import time
from collections import UserDict, namedtuple

import pytest
import torch
from blocks import randomize
from devices import CPUS, where
from processes import python
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import intel_ext as ipex
from intel_ext.cpu.runtime import CPUPool, MultiStreamModule, MultiStreamModuleHint, Task
from intel_ext.topology import Cpu, Topology


@pytest.fixture
def model():
    return randomize(nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Linear(7, 7))).eval()


@pytest.fixture
def x():
    return torch.randn(5, 8, 9, 9)


def two_streams(function, **settings):
    """On a machine with one CPU, they share it."""
    pool = CPUPool(CPUS)
    pool.core_ids = (2 * CPUS)[:2]
    return MultiStreamModule(function, 2, pool, **settings)


def test_a_task_runs_on_its_pool_in_the_callers_modes(model, x):
    before, pool = where(), CPUPool(core_ids=CPUS[-1:])
    assert Task(where, pool).run_sync() == (CPUS[-1:], 1)
    assert where() == before
    task = Task(ipex.optimize(model), pool)
    assert task(x).get().requires_grad
    with torch.no_grad(), torch.autocast("cpu"):
        pending = task(x)
    assert (pending.get().requires_grad, pending.get().dtype) == (False, torch.bfloat16)
    with pytest.raises(RuntimeError, match="channels"):
        task(x[:, :3]).get()


def test_a_task_does_not_wait_for_its_call():
    gate = threading.Event()
    pending = Task(gate.wait, CPUPool(node_id=ipex.topology.read_topology().cpus[0].node))(30)
    gate.set()
    assert pending.get()


@pytest.mark.parametrize("batch", [0, 1, 5])
def test_streams_give_the_models_answer(no_grad, model, x, batch):
    streams = MultiStreamModule(ipex.optimize(model), num_streams=9, cpu_pool=CPUPool(CPUS))
    assert streams.get_stream_number() == len(CPUS)
    for each in (streams, copy.deepcopy(streams)):
        torch.testing.assert_close(each(x[:batch]), model(x[:batch]))


def test_a_trace_goes_inside_the_streams_and_never_around_them(no_grad, model, x):
    streams = MultiStreamModule(torch.jit.trace(ipex.optimize(model), x))
    torch.testing.assert_close(streams(x), model(x))
    for threaded in (streams, lambda x: Task(torch.relu, CPUPool()).run_sync(x)):
        with pytest.raises(RuntimeError, match="cannot be traced"):
            torch.jit.trace(threaded, x)


def test_each_stream_has_its_own_cores_and_share(x):
    streams = MultiStreamModule(lambda x: (len(x), *where()), "AUTO", CPUPool(CPUS), False)
    shares = x.tensor_split(len(CPUS))
    assert streams(x) == [(len(share), [cpu], 1) for share, cpu in zip(shares, CPUS, strict=True)]


def test_streams_stay_on_the_first_node_by_default(x, monkeypatch):
    machine = Topology(tuple(Cpu(cpu, cpu, 0, node) for node, cpu in enumerate(CPUS, 1)), None)
    for module in (ipex.compat.pinning, ipex.compat.streams):
        monkeypatch.setattr(module, "read_topology", lambda: machine)
    assert MultiStreamModule(lambda x: where(), concat_output=False)(x) == [(CPUS[:1], 1)]


def test_a_tuple_of_results_takes_a_tuple_as_its_hint(x):
    hints = MultiStreamModuleHint(0, 0), MultiStreamModuleHint((0, 1))
    streams = MultiStreamModule(lambda a, b: (a + b, b.transpose(0, 1)), 2, None, True, *hints)
    torch.testing.assert_close(streams(x, 2 * x), (3 * x, 2 * x.transpose(0, 1)))


def test_hints_say_what_to_split_and_join():
    def function(a, table, *, b):
        return {"sum": a + b["value"].T, "both": (a @ table, table)}

    a, table, b = torch.randn(4, 3), torch.randn(3, 2), {"value": torch.randn(3, 4)}
    streams = MultiStreamModule(
        function,
        cpu_pool=CPUPool(CPUS),
        input_split_hint=MultiStreamModuleHint(0, None, b={"value": 1}),
        output_concat_hint=MultiStreamModuleHint({"sum": 0, "both": (0, None)}),
    )
    torch.testing.assert_close(streams(a, table, b=b), function(a, table, b=b))
    with pytest.raises(ValueError, match=r"one batch size to split, but got sizes \[3, 4\]"):
        MultiStreamModule(function)(a, table, b=b)


@dataclasses.dataclass(frozen=True)
class Record:
    rows: list
    note: str = "same"


Pair = namedtuple("Pair", ["first", "second"])
TABLE = torch.ones(4, 2)


def plain(value):
    if isinstance(value, Record):
        return "Record", plain(value.rows), value.note
    if isinstance(value, dict):
        return plain(list(value.items()))
    if isinstance(value, list | tuple):
        return type(value), [plain(item) for item in value]
    return (type(value), value.tolist()) if hasattr(value, "tolist") else value


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.argmax(-1).tolist(),
        lambda x: x.tolist(),
        lambda x: tuple(f"label {i}" for i in x.argmax(-1)),
        lambda x: list(x),
        lambda x: [{"boxes": row[row > 0]} for row in x],
        lambda x: [x, 2 * x, 3 * x, 4 * x],
        lambda x: {"names": list("abcd"), "x": x, "table": TABLE, "loss": None},
        lambda x: Pair(x.numpy(), Record(x[:, 0].tolist())),
    ],
)
@pytest.mark.parametrize("batches", [(8, 8, 2, 7, 1), (2, 1, 4, 8)])
def test_results_of_any_kind_are_joined(function, batches):
    calls = []
    streams = two_streams(lambda x: (calls.append(len(x)), function(x))[1])
    for batch in batches:
        x = torch.randn(batch, 4)
        assert plain(streams(x)) == plain(function(x))
    assert calls.count(4) >= 2 and 8 not in calls


@pytest.mark.parametrize(
    "function",
    [
        torch.sum,
        len,
        lambda x: x.mean(0),
        lambda x: x.sum(0).tolist(),
        lambda x: x @ x.T,
        lambda x: "x" * len(x),
        lambda x: set(x[:, 0].tolist()),
        lambda x: x.flatten().tolist(),
        lambda x: {str(value): None for value in x[:, 0]},
        lambda x: x if len(x) > 4 else None,
        lambda x: Record(x.mean().item()),
    ],
)
def test_results_that_cannot_be_joined_are_refused(function):
    with pytest.raises(ValueError, match="output_concat_hint"):
        two_streams(function)(torch.randn(8, 4))


def test_a_result_that_a_hint_leaves_out_is_not_dropped():
    streams, x = two_streams(lambda x: (x.T, x, 7)), torch.randn(6, 4)
    with pytest.raises(ValueError, match=r"result\[0\] has shapes"):
        streams(x)
    hint = MultiStreamModuleHint({"columns": 1, "version": None})
    streams = two_streams(lambda x: {"columns": x.T, "x": x, "version": 7}, output_concat_hint=hint)
    assert plain(streams(x)) == plain(streams.model(x))


@pytest.mark.parametrize(
    ("pack", "unpack", "hint", "is_split"),
    [
        (torch.Tensor.tolist, torch.tensor, None, False),
        (torch.Tensor.tolist, torch.tensor, (0, 0), True),
        (torch.Tensor.numpy, torch.tensor, None, False),
        (torch.Tensor.numpy, torch.tensor, (0, 0), True),
        (torch.clone, torch.clone, (0,), False),
        (Record, lambda record: record.rows, None, True),
        (lambda y: UserDict(y=y), lambda batch: batch["y"], None, False),
        (lambda y: (3, "mode"), lambda settings: settings[0], None, True),
    ],
)
def test_each_sample_meets_its_own_entry_of_every_input(pack, unpack, hint, is_split):
    def function(x, y):
        calls.append(len(x))
        return x + unpack(y)

    calls, x, y = [], torch.randn(6), pack(torch.randn(6))
    streams = two_streams(function, input_split_hint=hint and MultiStreamModuleHint(*hint))
    result = streams(x, y)
    assert len(calls) == 1 + is_split
    torch.testing.assert_close(result, function(x, y))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.BatchNorm1d(4),
        lambda: nn.BatchNorm1d(4, track_running_stats=False).eval(),
        lambda: nn.TransformerEncoderLayer(4, 1, 4).eval(),
    ],
)
def test_layers_that_mix_the_rows_get_them_all(layer):
    layer, x = layer(), torch.randn(6, 4, 4)
    twin = copy.deepcopy(layer)
    torch.testing.assert_close(two_streams(layer)(x), twin(x))
    torch.testing.assert_close(layer.state_dict(), twin.state_dict())


def test_streams_run_the_model_that_they_hold_now(x):
    streams = two_streams(nn.ReLU())
    streams.model = nn.Tanh()
    torch.testing.assert_close(streams(x), x.tanh())


def test_no_stream_still_runs_when_another_has_raised():
    def function(x):
        if x[0] == 0:
            raise KeyError
        time.sleep(0.1)
        ended.append(True)

    ended = []
    with pytest.raises(KeyError):
        two_streams(function)(torch.arange(5))
    assert ended


def test_a_task_takes_the_default_device_and_refuses_what_would_miss_it():
    task = Task(lambda x: x * torch.ones(()), CPUPool(CPUS))
    with torch.device("meta"):
        assert task.run_sync(1).is_meta
    assert task.run_sync(1).is_cpu
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.func.grad(task.run_sync)(torch.ones(()))
    with pytest.raises(RuntimeError, match="dispatch mode"), FlopCounterMode(display=False):
        task(1)


def test_a_task_works_after_a_fork():
    script = """
import os, signal
from intel_ext.cpu.runtime import CPUPool, Task
task = Task(abs, CPUPool())
task.run_sync(-1)
if os.fork() == 0:
    signal.alarm(20)
    os._exit(task.run_sync(-7))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert python(script) == "7\n"


def test_a_bad_number_of_streams_is_named():
    with pytest.raises(ValueError, match="num_streams must be"):
        MultiStreamModule(abs, 0)
