"""IPEX's names do their jobs."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch
from blocks import randomize, runs_our_kernels
from devices import CPUS, where
from processes import python
from torch import nn

import intel_ext as ipex
from intel_ext import _C
from intel_ext.capture.runner import runner_of
from intel_ext.cpu.runtime import CPUPool, pin
from intel_ext.optimize import defaults

OLD = "intel_extension_for_pytorch"


@pytest.fixture
def model(monkeypatch):
    for name in ("channels_last", "fp32_mode"):
        monkeypatch.setattr(defaults, name, getattr(defaults, name))
    return randomize(nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Linear(7, 7))).eval()


@pytest.fixture
def x():
    return torch.randn(5, 8, 9, 9)


def test_the_old_name_gives_our_modules_once_it_is_installed():
    script = f"""
import importlib, sys, torch, intel_ext
assert "torch._dynamo" not in sys.modules and importlib.util.find_spec("{OLD}") is None
intel_ext.compat.install()
intel_ext.compat.install()
import {OLD}.cpu.runtime
import {OLD} as ipex
from {OLD}.nn import FusedLinear
assert ipex is intel_ext and FusedLinear is intel_ext.nn.FusedLinear
assert sys.modules["{OLD}.cpu.runtime"] is sys.modules["intel_ext.cpu.runtime"]
assert ipex.cpu.runtime.__spec__.name == "intel_ext.cpu.runtime"
for absent in ("xpu", "optimize"):
    try:
        importlib.import_module("{OLD}." + absent)
    except ModuleNotFoundError as error:
        print(error.name)
assert callable(ipex.optimize)

layer, x = torch.nn.Linear(8, 8).eval(), torch.randn(3, 8)
frozen = torch.jit.freeze(torch.jit.script(layer))
for fast in (torch.compile(layer, backend="ipex"), frozen):
    with torch.no_grad():
        fast(x), fast(x)
        with torch.autograd.profiler.profile() as profile:
            torch.testing.assert_close(fast(x), layer(x))
    assert "intel_ext::linear" in [event.name for event in profile.function_events]
"""
    assert python(script).split() == [f"{OLD}.xpu", f"{OLD}.optimize"]


def test_install_says_so_if_intels_package_is_present(tmp_path, monkeypatch):
    (tmp_path / f"{OLD}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(ipex.compat.alias, "_register_backend", lambda: None)
    with monkeypatch.context() as imported:
        imported.setitem(sys.modules, OLD, os)
        with pytest.raises(RuntimeError, match="has been imported already"):
            ipex.compat.install()
    with pytest.warns(UserWarning, match=f"is installed, at {re.escape(str(tmp_path))}"):
        ipex.compat.install()


def test_optimize_takes_every_keyword_of_ipex(no_grad, model, x):
    switches = """conv_bn_folding linear_bn_folding weights_prepack replace_dropout_with_identity
    optimize_lstm split_master_weight_for_bf16 fuse_update_step auto_kernel_selection
    concat_linear"""
    keywords = dict.fromkeys(switches.split(), True) | {"sample_input": x, "graph_mode": False}
    fast = ipex.optimize(model, dtype=None, optimizer=None, level="O1", inplace=False, **keywords)
    torch.testing.assert_close(fast(x), model(x))
    with pytest.raises(TypeError, match="concat_linear must be True, False or None"):
        ipex.optimize(model, concat_linear="yes")


def test_auto_channels_last_sets_the_default(model):
    def is_on(**switch):
        return runner_of(ipex.optimize(model, **switch)).options.channels_last

    ipex.disable_auto_channels_last()
    assert (is_on(), is_on(channels_last=True)) == (False, True)
    ipex.enable_auto_channels_last()
    assert is_on()


@pytest.mark.parametrize(
    ("isa", "rate", "dtype"),
    [("avx512_bf16", 0, "bfloat16"), ("avx2", 1.45, "bfloat16"), ("avx2", 0.8, None)],
)
def test_bf32_computes_in_bf16_only_where_that_is_faster(model, x, monkeypatch, isa, rate, dtype):
    monkeypatch.setattr(_C, "active_target", lambda: isa)
    monkeypatch.setattr(_C, "integer_rate", lambda: rate)
    assert ipex.get_fp32_math_mode() is ipex.FP32MathMode.FP32
    ipex.set_fp32_math_mode(mode=ipex.FP32MathMode.BF32, device="cpu")
    assert ipex.get_fp32_math_mode(device="cpu") is ipex.FP32MathMode.BF32
    for fast in (ipex.optimize(model), ipex.optimize(model, torch.float32)):
        assert (ipex.explain(fast).dtype, fast(x).dtype) == (dtype, torch.float32)
    exact = ipex.optimize(model.double())(x.double())
    torch.testing.assert_close(exact, model(x.double()))
    ipex.set_fp32_math_mode(ipex.FP32MathMode.FP32)
    assert ipex.explain(ipex.optimize(model)).dtype is None


def test_fast_bert_optimizes_with_or_without_an_optimizer(no_grad, model, x):
    assert runs_our_kernels(ipex.fast_bert(model, unpad=True), x)
    optimizer = torch.optim.SGD(model.parameters())
    fast, optimizer = ipex.fast_bert(model, dtype=torch.bfloat16, optimizer=optimizer)
    assert ipex.explain(fast).dtype == "bfloat16"
    assert optimizer.param_groups[0]["params"][0] is fast[0].weight


def test_verbose_prints_our_ops(no_grad, model, x, capsys):
    fast = ipex.optimize(model)
    with ipex.verbose(ipex.VERBOSE_OFF):
        fast(x), fast(x)
    assert not capsys.readouterr().out
    with ipex.verbose(ipex.VERBOSE_ON):
        fast(x)
    assert "intel_ext_verbose,intel_ext::convolution,5x8x9x9 8x8x3x3" in capsys.readouterr().out


def test_pin_confines_the_thread_and_then_lets_it_go():
    before, pinned = where(), pin(CPUPool(CPUS[-1:]))
    with pytest.raises(KeyError), pinned:
        assert where() == (CPUS[-1:], 1)
        raise KeyError
    assert where() == before
    assert pinned(where)() == (CPUS[-1:], 1)
    assert where() == before


def test_workers_that_exist_already_are_moved_too(threads):
    def confined():
        tasks = [int(task.name) for task in Path("/proc/self/task").iterdir()]
        return {task for task in tasks if os.sched_getaffinity(task) == {CPUS[0]}}

    threads(2)
    torch.ones(1 << 20).sum()
    before, mask = confined(), os.sched_getaffinity(0)
    try:
        ipex.compat.pinning.move_team(CPUS[:1], 2)
        assert len(confined() - before) == (2 if len(mask) > 1 else 0)
    finally:
        ipex.compat.pinning.move_team(mask, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ipex.set_fp32_math_mode("bf32"), "mode must be"),
        (lambda: ipex.get_fp32_math_mode("xpu"), "device must be 'cpu'"),
        (lambda: ipex.verbose(7).__enter__(), "level must be"),
        (lambda: CPUPool([1 << 20]), "must be some of the CPUs"),
        (lambda: CPUPool([]), "must be some of the CPUs"),
        (lambda: CPUPool(node_id=999), "must be one of the NUMA nodes"),
        (lambda: CPUPool(CPUS, 0), "not both"),
        (lambda: pin(CPUS), "must be a CPUPool"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
