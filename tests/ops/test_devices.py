"""The ops and whole models on each device. This file needs nothing but torch and pytest."""

import copy
import itertools
import json
import random

import devices
import pytest
import reference
import torch
import torch.nn.functional as F
from blocks import block, image, net, ops_run, randomize
from reference import ACTIVATIONS, DTYPES, assert_close, assert_same, rms_error
from torch import nn

import intel_ext
from intel_ext import _C
from intel_ext.cli import main

ops = torch.ops.intel_ext
device = devices.fixture(*devices.SIMULATED, *devices.REAL)
with_kernels = devices.fixture("simulated cuda", "cuda")
real = devices.fixture(*devices.REAL)
cuda = devices.fixture("cuda")
old_gpu = devices.fixture(devices.OLD_GPU)
faulty_gpu = devices.fixture(devices.FAULTY_GPU)
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def random_call(op, activation, seed):
    pick = random.Random(seed).choice
    channels, rows = pick([1, 3, 8, 20]), pick([3, 5, 70])
    shape = [rows, channels] if op == "linear" else [2, channels, rows, 3]
    shapes = {"input": [rows, 6], "weight": [channels, 6]}
    call = {"activation": activation, "activation_args": ACTIVATIONS[activation][0]}
    if op == "convolution":
        shapes = {"input": [2, 6, rows, 3], "weight": [channels, 6, 1, 1]}
    for names in (["bias"], ["norm_mean", "norm_var", "norm_weight", "norm_bias"]):
        shapes |= dict.fromkeys(names * pick([0, 1]), (channels,))
    for name in ["before"] * pick([0, 1]) + ["after"] * pick([0, 1]):
        shapes[name] = pick([shape, shape, shape[-1:]])
    if activation == "prelu":
        shapes["slope"] = [pick([1, channels])]
    call |= {name: torch.randn(sizes) / 2 for name, sizes in shapes.items()}
    if "norm_var" in call:
        call.update(norm_var=call["norm_var"].abs() + 0.5, norm_eps=1e-3)
    return call | {"after_op": pick(["add", "mul"])}


def moved(call, where, gradients=False):
    def move(name, value):
        # One element in, so that a residual is not aligned.
        shifted = torch.cat([value.flatten()[:1], value.flatten()]).to(where)[1:].view(value.shape)
        value = shifted if name == "after" else value.to(where, copy=True)
        return value.requires_grad_(gradients and name not in ("norm_mean", "norm_var"))

    return {k: move(k, v) if torch.is_tensor(v) else v for k, v in call.items()}


def derivatives(function, call, order, **settings):
    leaves = [v for v in call.values() if torch.is_tensor(v) and v.requires_grad]
    result = function(**call, **settings)
    for step in range(order):
        found = torch.autograd.grad(result.sin().sum(), leaves, create_graph=step + 1 < order)
        result = torch.cat([gradient.flatten() for gradient in found])
    return result.cpu()


@pytest.mark.parametrize("order", [0, 1, 2])
@pytest.mark.parametrize("op", ["linear", "convolution"])
def test_every_epilogue_and_its_derivatives(device, op, order):
    layout = {"channels_last": True} if op == "convolution" else {}
    for seed, (activation, _) in enumerate(itertools.product(ACTIVATIONS, range(8))):
        if (activation, order) == ("hardsigmoid", 2):  # stock has no such derivative
            continue
        call = random_call(op, activation, seed)
        actual = derivatives(getattr(ops, op), moved(call, device, order > 0), order, **layout)
        exact = derivatives(getattr(reference, op), moved(call, torch.float64, True), order)
        assert (actual - exact).abs().max() <= 2e-5 * 10**order * exact.abs().max(), seed


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_in_stock_is_not_finite(device, value):
    for seed, activation in enumerate(ACTIVATIONS):
        call = random_call("linear", activation, seed)
        call["input"][0, 0] = value
        finite = ops.linear(**moved(call, device)).isfinite().cpu()
        assert not (finite & ~reference.linear(**call).isfinite()).any(), activation


def test_empty_input(device):
    call = moved(random_call("linear", "gelu", 0) | {"input": torch.zeros(0, 6)}, device)
    call = {name: call[name] for name in ("input", "weight", "activation")}
    assert ops.linear(**call).shape == (0, len(call["weight"]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rms", [False, True])
@pytest.mark.parametrize("columns", [1, 33, 768])
def test_add_norm(device, columns, rms, dtype):
    x, residual, weight = (torch.randn(*s, columns).to(device, dtype) for s in ([2, 5], [2, 5], []))
    normalized, total = ops.add_norm(x, residual, weight, None if rms else weight, 1e-3, rms)
    assert torch.equal(total, x + residual)
    exact = total.double(), [columns], *[weight.double()] * (2 - rms), 1e-3
    expected = (F.rms_norm if rms else F.layer_norm)(*exact)
    assert rms_error(normalized, expected) <= 2 * torch.finfo(dtype).eps * expected.abs().max()


@pytest.mark.parametrize("value", [0.7, -1000.1, 1e30])
def test_add_norm_of_a_constant_is_its_bias(with_kernels, value):
    x, bias = torch.full((2, 771), value).to(with_kernels), torch.randn(771).to(with_kernels)
    assert torch.equal(ops.add_norm(x, x / 3, None, bias, 1e-12)[0], bias.expand_as(x))


@pytest.mark.parametrize("norm", [nn.LayerNorm(8), nn.RMSNorm(8, 1e-5)])
def test_a_residual_joins_the_norm_after_it(with_kernels, norm):
    def forward(self, x):
        total = self.linear(x) + x
        return self.norm(total), total

    model = block(forward, linear=nn.Linear(8, 8), norm=copy.deepcopy(norm)).to(with_kernels)
    optimized, x = intel_ext.optimize(model), torch.randn(3, 8, device=with_kernels)
    assert_same(optimized(x), model(x))
    with torch.no_grad():
        assert_same(optimized(x), model(x))
        names = ops_run(optimized, x)
    assert "intel_ext::add_norm" in names
    assert not {"aten::layer_norm", "aten::rms_norm"} & set(names)


def test_the_tail_is_one_pass(with_kernels):
    model = intel_ext.optimize(net().to(with_kernels))
    with torch.no_grad():
        names = set(ops_run(model, image().to(with_kernels)))
    assert not names & {"aten::batch_norm", "aten::relu_", "aten::leaky_relu", "aten::add"}
    assert {group.kernel for group in intel_ext.explain(model).fused} == {"intel_ext"}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("moved_first", [False, True])
def test_models_infer_train_and_freeze(device, moved_first, dtype):
    stock, x = net(), image(16, 8, 9, 9).to(device)
    model = copy.deepcopy(stock).to(device if moved_first else "cpu")
    model, optimizer = intel_ext.optimize(model, torch.optim.SGD(model.parameters(), 0.1), dtype)
    model.to(device)
    stock.to(device)

    def check(actual, run):
        with intel_ext.autocast(device, dtype):
            rounded = run()
        exact = run()
        assert (
            rms_error(actual, exact) <= 1.25 * rms_error(rounded, exact) + 2e-5 * exact.abs().max()
        )

    with torch.no_grad():
        check(model(x), lambda: stock(x))
        with intel_ext.autocast(device, dtype, cache_enabled=False):
            frozen = torch.jit.freeze(torch.jit.trace(model, x, check_trace=False))
        for _ in range(3):
            check(frozen(x), lambda: stock(x))
    check_training(model, optimizer, stock, x, dtype)


def check_training(model, optimizer, stock, x, dtype):
    for contender in (model, stock):
        torch.manual_seed(1)
        contender.train()(x).square().mean().backward()
    ours, exact = (torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, stock))
    assert rms_error(ours, exact) <= max(2e-5, torch.finfo(dtype).eps) * exact.abs().max()
    before = model.head.weight.detach().clone()
    optimizer.step()
    assert_close(model.head.weight, before - 0.1 * model.head.weight.grad)


def test_a_stock_archive_is_fused(device):
    model, x = net().to(device), image().to(device)
    fused = intel_ext.optimize(torch.jit.freeze(torch.jit.script(model)))
    assert len(intel_ext.explain(fused).fused) == 3
    for _ in range(3):
        assert_same(fused(x), model(x))


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [-1, 2])
def test_roi_align(device, ratio, aligned):
    x, corners = torch.randn(2, 5, 11, 13), torch.rand(30, 2, 2).mul(18).sub(3).sort(1).values
    rois = torch.cat([torch.randint(2, (30, 1)), corners.flatten(1)], 1)
    results = []
    for where in (device, torch.float64):
        input = x.to(where, copy=True).requires_grad_()
        pooled = intel_ext.ops.roi_align(input, rois.to(where), (3, 2), 0.9, ratio, aligned)
        pooled.square().sum().backward()
        results.append((pooled.cpu(), input.grad.cpu()))
    for pair in zip(*results, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("count", [0, 1, 64, 65, 2200])
def test_nms(device, count):
    # Whole numbers, so that float64 sees the same ties.
    boxes = torch.randint(40, (count, 2, 2)).sort(1).values.flatten(1).float()
    scores = torch.randint(50, (count,)).float()
    kept = intel_ext.ops.nms(boxes.to(device), scores.to(device), 0.5)
    assert torch.equal(kept.cpu(), intel_ext.ops.nms(boxes.double(), scores, 0.5))


def test_a_tensor_on_another_device_is_named(real):
    with pytest.raises(RuntimeError, match=f"'weight' on the input's device, {real}.*but got cpu"):
        ops.linear(torch.ones(2, 3, device=real), torch.ones(4, 3))


def test_a_side_stream_and_a_cuda_graph(cuda):
    stock, x = net().cuda(), image().cuda()
    model, graph, stream = intel_ext.optimize(stock), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.no_grad():
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            warm = model(x)
        stream.synchronize()
        assert_same(warm, stock(x))
        with torch.cuda.graph(graph):
            result = model(x)
        x.normal_()
        graph.replay()
        assert_same(result, stock(x))


def test_a_gpu_that_cannot_run_our_kernels_gets_stock_ops(old_gpu, capfd, recwarn):
    stock, x = net(), image()
    model = intel_ext.optimize(stock)
    assert_same(model(x), stock(x))
    model(x).sum().backward()
    rows, boxes = torch.randn(3, 8), torch.tensor([[0.0, 1, 1, 3, 3], [0, 1, 1, 3, 3.1]])
    assert_close(ops.add_norm(rows, rows)[0], F.layer_norm(2 * rows, [8]))
    assert_close(ops.roi_align(x**0, boxes, 1, 2, 2), torch.ones(2, 8, 2, 2))
    assert ops.nms(boxes[:, 1:], torch.tensor([0.1, 0.2]), 0.5).tolist() == [1]
    told = capfd.readouterr().err + "".join(str(warning.message) for warning in recwarn)
    assert told.count("stock ops on cuda:1") == 1
    assert "twin (our kernels: no kernel image" in str(intel_ext.explain(model, x))


def test_a_gpu_whose_kernels_err_gives_right_answers_and_one_notice(faulty_gpu, capfd, recwarn):
    stock, x = net(), image()
    model = intel_ext.optimize(stock)
    for _ in range(2):
        assert_same(model(x), stock(x))
    told = capfd.readouterr().err + "".join(str(warning.message) for warning in recwarn)
    assert told.count("stock ops on cuda:2") == 1
    assert "wrong answer on a small input" in told


@pytest.mark.filterwarnings("ignore:intel_ext runs stock ops")
@torch.no_grad()
def test_each_gpu_of_a_mixed_machine_takes_its_own_route(old_gpu):
    stock, x = net(), image()
    model = intel_ext.optimize(stock)
    for index in (0, 1, 0):
        _C.simulate_device(torch.device("cuda", index))
        assert_same(model(x), stock(x))
        assert ("aten::batch_norm" in ops_run(model, x)) == (index == 1)


@pytest.mark.parametrize(
    ("obstacles", "line"),
    [
        (["", ""], "2 devices, route intel_ext"),
        (["old"], "1 devices, route twin (our kernels: old)"),
        (["", "old"], "2 devices, cuda:0 route intel_ext; cuda:1 route twin (our kernels: old)"),
    ],
)
def test_info_names_each_gpu_that_gets_stock_ops(monkeypatch, capsys, obstacles, line):
    monkeypatch.setattr(intel_ext._build_info, "CUDA", None)
    monkeypatch.setattr(_C, "load_device_library", lambda device: "")
    monkeypatch.setattr(_C, "device_obstacle", lambda device: obstacles[device.index])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(obstacles))
    main(["info", "--json"])
    assert json.loads(capsys.readouterr().out)["cuda"] == line


@pytest.mark.parametrize("kind", ["cuda", "xpu", "cpu", "meta"])
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_the_route_depends_on_the_device_the_dtype_and_what_is_there(kind, dtype):
    for kernels, onednn in itertools.product([False, True], repeat=2):
        best = {"cuda": "intel_ext" * kernels, "xpu": "onednn" * onednn}.get(kind)
        expected = best if best and dtype != torch.float64 else "twin"
        assert _C.device_route(torch.device(kind), dtype, kernels, onednn) == expected


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("training", [False, True])
def test_the_front_end_runs_on_meta_tensors(training, dtype):
    layers = nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1), nn.GELU()
    stock = randomize(nn.Sequential(*layers)).train(training).to("meta")
    model, x = intel_ext.optimize(stock, dtype), image().to("meta")
    result, expected = model(x), stock(x)
    assert (result.dtype, result.shape, result.stride()) == (
        x.dtype,
        expected.shape,
        expected.stride(),
    )
    assert ops_run(model, x).count("intel_ext::convolution") == 2
    first = intel_ext.explain(model).fused[0]
    assert first.kernel == "twin"
    inner = first.module(x)
    assert inner.is_contiguous(memory_format=torch.channels_last)
    assert inner.dtype == dtype
    result.sum().backward()
    assert model[0].weight.grad.dtype == torch.float32


def test_autocast_names_what_is_missing():
    for kind in devices.REAL:
        if not torch.get_device_module(kind).is_available():
            with pytest.raises(RuntimeError, match=f"'{kind}' is not available"):
                intel_ext.autocast(kind)
    with pytest.raises(ValueError, match=r"but got torch\.int8"):
        intel_ext.autocast("cpu", torch.int8)
    with intel_ext.autocast("cpu", torch.float16):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float16


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_xpus_old_autocast_is_back():
    with torch.xpu.amp.autocast(enabled=True, dtype=torch.bfloat16, cache_enabled=False):
        assert torch.get_autocast_dtype("xpu") == torch.bfloat16
        assert not torch.is_autocast_cache_enabled()
    assert torch.is_autocast_cache_enabled()


def test_the_cuda_library_loads_and_registers_its_kernels():
    if intel_ext._build_info.CUDA:
        pytest.skip(f"the CUDA kernels were {intel_ext._build_info.CUDA}")
    assert _C.load_device_library(torch.device("cuda")) == ""
    for name in ("linear", "convolution"):
        assert torch._C._dispatch_has_kernel_for_dispatch_key(f"intel_ext::{name}", "CUDA")
    if not torch.cuda.is_available():
        assert _C.device_obstacle(torch.device("cuda", 0))
