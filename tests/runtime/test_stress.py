"""Models under strain: many threads and calls, workers, interrupts, no memory, and huge tensors."""

import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.multiprocessing
from blocks import conv, image, net, runs_our_kernels
from processes import MEASURE, python
from reference import assert_close, assert_same
from torch import nn

import intel_ext
from intel_ext import _C


def in_eight_threads(work):
    """They start together, and take turns far more often than Python's threads usually do."""
    barrier, interval = threading.Barrier(8), sys.getswitchinterval()

    def start(index):
        barrier.wait()
        return work(index)

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(start, range(8)))
    finally:
        sys.setswitchinterval(interval)


def smooth():
    """It has no kink for rounding to fall on either side of, and draws no random numbers."""
    return nn.Sequential(
        conv(bias=False), nn.BatchNorm2d(8), nn.SiLU(), conv(), nn.Tanh(), nn.Linear(5, 16)
    )


@pytest.mark.parametrize("training", [False, True])
def test_eight_threads_add_to_the_same_gradients(training):
    model, batches = smooth().train(training), [image(2, 8, 3 + i % 11, 5) for i in range(80)]
    optimized = intel_ext.optimize(model)

    def learn(contender, inputs):
        for x in inputs:
            contender(x).square().mean().backward()

    in_eight_threads(lambda index: learn(optimized, batches[index::8]))
    learn(model, batches)
    for ours, theirs in zip(optimized.parameters(), model.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)


def test_eight_threads_each_keep_their_own_modes():
    model, inputs = net(), [image(2, 8, 6, 5 + i) for i in range(3)]
    optimized, alone = intel_ext.optimize(model), intel_ext.optimize(model)
    modes = torch.no_grad, torch.inference_mode, torch.enable_grad, lambda: torch.autocast("cpu")

    def work(contender, index):
        with modes[index % 4]():
            return [contender(x) for x in inputs * 10]

    for index, results in enumerate(in_eight_threads(lambda index: work(optimized, index))):
        expected = work(alone, index)
        assert_same(results, expected)
        assert {y.requires_grad for y in results} == {expected[0].requires_grad}


def test_eight_threads_see_each_update_of_the_weights(no_grad):
    model, x = smooth().eval(), image()
    optimized = intel_ext.optimize(model)
    for _ in range(10):
        results = in_eight_threads(torch.no_grad()(lambda _: [optimized(x) for _ in range(4)]))
        assert_same(results, [[model(x)] * 4] * 8)
        for parameter in (*model.parameters(), *optimized.parameters()):
            parameter.data.mul_(-0.95)


@pytest.mark.full
def test_memory_is_flat_over_a_hundred_thousand_calls():
    script = """
import random
layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16)
head = nn.Conv2d(16, 32, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
model = intel_ext.optimize(nn.Sequential(*layers, *head).eval())
random.seed(0)
def serve(calls):
    # Each shape comes often enough to be bound and repeated, and some calls learn.
    for i in range(calls // 4):
        x = torch.randn(random.randint(1, 4), 3, random.randint(5, 44), random.randint(5, 44))
        for _ in range(4):
            with torch.set_grad_enabled(i % 32 == 0):
                y = model(x)
                if y.requires_grad:
                    y.sum().backward()
    return megabytes()
before = serve(20_000)
print(serve(100_000) - before)
"""
    # oneDNN, which has the grouped weight's gradient, would still be filling its 1024 entries.
    caches = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16", "LRU_CACHE_CAPACITY": "16"}
    assert float(python(MEASURE + script, **caches)) < 4


def _work_in_child(model, x, queue):
    torch.set_num_threads(1)
    with torch.no_grad():
        before = [model(x) for _ in range(3)][-1]
        for parameter in model.parameters():
            parameter.mul_(0.5)
        queue.put((before.tolist(), model(x).tolist(), runs_our_kernels(model, x)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("method", "shared"), [("fork", False), ("fork", True), ("spawn", True)])
def test_a_worker_runs_and_edits_a_warm_model(no_grad, method, shared):
    model, x = net(), image()
    optimized = intel_ext.optimize(model)
    before = [optimized(x) for _ in range(3)][-1]
    if shared:
        optimized.share_memory()
        optimized(x)
    context = torch.multiprocessing.get_context(method)
    queue = context.Queue()
    child = context.Process(target=_work_in_child, args=(optimized, x, queue), daemon=True)
    child.start()
    first, second, is_optimized = queue.get(timeout=120)
    child.join()
    for parameter in model.parameters():
        parameter.mul_(0.5)
    assert is_optimized
    assert_close(torch.tensor(first), before)
    assert_close(torch.tensor(second), model(x))
    assert_same(optimized(x), model(x) if shared else before)


def assert_left_as_it_was(optimized, model, x):
    assert _C.set_overrides(-1) == -1  # or this thread's other models would run on our kernels
    assert_same([optimized(x) for _ in range(3)], [model(x)] * 3)


def interrupt(function, place):
    """Presses Ctrl-C at one of the places where Python looks for it. Says if it got that far."""

    def count(frame, event, argument):
        nonlocal place
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__:
            place -= 1
            if place == -1:
                raise KeyboardInterrupt

    try:
        sys.setprofile(count)
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.fixture
def ctrl_c():
    """A job in the background starts with it ignored."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


# Python drops an interrupt that comes as a generator is being closed, and says so.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("earlier_calls", "places"), [(0, range(0, 20000, 331)), (1, range(50)), (2, range(25))]
)
def test_ctrl_c_while_tracing_binding_or_repeating(no_grad, earlier_calls, places):
    model, x, interrupted = net(), image(), 0
    for place in places:
        optimized = intel_ext.optimize(model)
        for _ in range(earlier_calls):
            optimized(x)
        interrupted += interrupt(lambda optimized=optimized: optimized(x), place)
        assert_left_as_it_was(optimized, model, x)
        assert len(intel_ext.explain(optimized).fused) == 3
    assert interrupted >= 3


def test_ctrl_c_at_any_moment_of_training(ctrl_c):
    model, x, rng = smooth(), image(4, 8, 40, 5), random.Random(0)
    optimized = intel_ext.optimize(model)
    optimized(x).sum().backward()
    for _ in range(30):
        timer = threading.Timer(rng.uniform(0, 0.01), os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            while True:
                optimized(x).sum().backward()
        timer.join()
        assert_left_as_it_was(optimized, model, x)
    found = [torch.autograd.grad(m(x).sum(), list(m.parameters())) for m in (optimized, model)]
    for pair in zip(*found, strict=True):
        assert_close(*pair)


def test_a_failed_allocation_leaves_the_model_usable():
    script = """
import resource
torch.set_num_threads(1)
torch.manual_seed(0)
layers = nn.Conv2d(8, 512, 1), nn.ReLU(), nn.Conv2d(512, 512, 3, padding=1), nn.Linear(8, 64)
stock, small = nn.Sequential(*layers), torch.randn(1, 8, 4, 8)
expected, limits = stock(small), resource.getrlimit(resource.RLIMIT_AS)
intel_ext.optimize(stock)(small)
# The first fails as weights are packed, and the second for want of room for a result.
for x, spare in [(small, 1 << 20), (torch.randn(1, 8, 1, 8).expand(1, 8, 1 << 20, 8), 1 << 30)]:
    for gradients in (False, True):
        model = intel_ext.optimize(stock)
        megabytes()
        size = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        resource.setrlimit(resource.RLIMIT_AS, (size + spare, limits[1]))
        for _ in range(3):
            try:
                with torch.set_grad_enabled(gradients):
                    model(x)
            except (RuntimeError, MemoryError) as error:
                print("alloc" in str(error))
        resource.setrlimit(resource.RLIMIT_AS, limits)
        for _ in range(3):
            torch.testing.assert_close(model(small), expected)
"""
    # With a fixed threshold, malloc keeps no freed block that could serve the request.
    assert python(MEASURE + script, MALLOC_MMAP_THRESHOLD_="131072").split() == ["True"] * 12


# Each has a little over 2^31 elements on one side, and rows that do not depend on each other.
HUGE = {
    "linear result": (lambda: nn.Linear(2, 1024), (2**21 + 64, 2)),
    "linear input": (lambda: nn.Linear(1024, 2), (2**21 + 64, 1024)),
    "convolution result": (lambda: nn.Conv2d(1, 64, (1, 3)), (1, 1, 2**15 + 8, 1026)),
    "convolution input": (lambda: nn.Conv2d(64, 1, 1), (1, 64, 2**15 + 8, 1024)),
}


@pytest.mark.full
@pytest.mark.parametrize("name", HUGE)
def test_a_tensor_of_over_two_billion_elements(no_grad, route, name):
    """In bf16 and channels-last, so that one such tensor of 4.3 GB is all that it takes."""
    route("intel_ext")
    make, shape = HUGE[name]
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    model = nn.Sequential(make(), nn.LeakyReLU()).to(torch.bfloat16, memory_format=layout)
    x = torch.empty(shape, dtype=torch.bfloat16, memory_format=layout).fill_(1)
    rows = shape[-2]
    places = [slice(start, start + 4) for start in (0, rows // 2, rows - 10, rows - 4)]
    for place in places:
        x[..., place, :].normal_()
    y = intel_ext.optimize(model)(x)
    assert max(x.numel(), y.numel()) > 2**31
    model.double()
    for place in [*places, slice(rows - 5, rows - 4)]:
        assert_close(y[..., place, :], model(x[..., place, :].double()))
