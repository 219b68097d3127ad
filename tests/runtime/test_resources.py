"""Memory stays lean and bounded, and threads may share a model."""

import io
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from blocks import conv, image, net
from processes import MEASURE, python
from reference import assert_same
from torch import nn

import intel_ext
from intel_ext import _C

pytestmark = pytest.mark.usefixtures("no_grad", "our_kernels")


def bytes_added(model, x):
    model(x)
    return intel_ext.explain(model).bytes_added


def test_a_weight_has_one_copy_at_most():
    layer, x = nn.Conv2d(64, 64, 3), image(1, 64, 5, 5)
    optimized = intel_ext.optimize(layer)
    assert bytes_added(optimized, x) == layer.weight.nbytes
    with torch.autocast("cpu", torch.bfloat16):
        assert bytes_added(optimized, x) == layer.weight.nbytes // 2
    assert bytes_added(intel_ext.optimize(layer, weights_prepack=False), x) == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 128])
def test_large_linear_weights_are_read_in_place(dtype, rows):
    optimized = intel_ext.optimize(nn.Linear(768, 768).to(dtype))
    assert bytes_added(optimized, image(rows, 768).to(dtype)) == 0


def test_a_packed_weight_is_reused_until_it_changes():
    optimized, x = intel_ext.optimize(nn.Conv2d(64, 64, 3)), image(1, 64, 3, 3)

    def allocates_a_copy():
        with torch.profiler.profile(profile_memory=True) as profile:
            optimized(x)
        return any(
            e.nbytes() >= optimized.weight.nbytes for e in profile.profiler.kineto_results.events()
        )

    assert [allocates_a_copy(), allocates_a_copy()] == [True, False]
    optimized.weight.sum()
    assert not allocates_a_copy()
    optimized.weight.data.add_(1)
    assert [allocates_a_copy(), allocates_a_copy()] == [True, False]


def test_overlapping_views_of_one_storage_keep_bounded_copies():
    storage, x = torch.randn(64, 16, 1, 1), image(1, 16, 2, 2)
    for start in range(32):
        torch.ops.intel_ext.convolution(x, storage[start : start + 32])
    assert 0 < _C.kept_bytes(storage) <= storage.nbytes


def test_mapped_weights_are_packed_once_and_otherwise_left_mapped(tmp_path):
    model, x = net(), image()
    model.large = nn.Linear(256, 256)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    expected = model(x)
    model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    assert not _C.can_be_watched(model.body.conv.weight)
    assert bytes_added(intel_ext.optimize(model, inplace=True), x) > 0
    assert not _C.can_be_watched(model.large.weight)
    assert_same(model(x), expected)


def test_saved_files_hold_no_packed_weights():
    optimized, sizes = intel_ext.optimize(nn.Conv2d(64, 64, 3)), []
    for _ in range(2):
        file = io.BytesIO()
        torch.save(optimized, file)
        sizes.append(file.tell())
        optimized(image(1, 64, 5, 5))
    assert sizes[0] == sizes[1] < optimized.weight.nbytes * 1.1


def test_memory_is_flat_over_a_thousand_shapes():
    script = """
layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 64, 1)
head = nn.Flatten(2), nn.AdaptiveAvgPool1d(300), nn.Linear(300, 300)
model = intel_ext.optimize(nn.Sequential(*layers, *head))
for side in (100, 20, 60, 100):
    model(torch.randn(2, 3, side, side))
before = megabytes()
for i in range(1000):
    model(torch.randn(1 + i % 2, 3, 20 + i % 40, 20 + i // 40))
print(megabytes() - before)
"""
    assert float(python(MEASURE + script)) < 4


def test_results_keep_their_memory_to_themselves():
    sizes = torch.randint(1, 3000, (400,)).tolist()
    kept = {}
    for index, rows in enumerate(sizes):
        kept[index] = torch.ops.intel_ext.linear(
            torch.full((rows, 1), index + 0.0), torch.ones(50, 1)
        )
        kept.pop(sizes[index - 1] % (index + 1), None)
    _C.trim_result_memory()
    assert all((result == index).all() for index, result in kept.items())
    assert kept[max(kept)].resize_(10**6)[0] == max(kept)


def test_the_memory_of_results_is_bounded_and_restore_frees_it():
    script = """
model = intel_ext.optimize(nn.Linear(1, 1000))
model(torch.ones(100, 1))
before = megabytes()
results = [model(torch.ones(10000, 1)) for _ in range(20)]
del results
kept = megabytes()
intel_ext.restore(model)
print(kept - before, megabytes() - before)
"""
    kept, restored = map(float, python(MEASURE + script).split())
    assert kept < 550
    assert restored < 8


def test_packed_weights_are_freed_with_their_model():
    script = """
def run():
    model = intel_ext.optimize(nn.Conv2d(1024, 1024, 3), inplace=True)
    model(torch.randn(1, 1024, 3, 3))
    return megabytes()
run()
before = megabytes()
print(run() - before, megabytes() - before)
"""
    alive, dropped = map(float, python(MEASURE + script).split())
    assert alive > 70
    assert dropped < 4


def test_float32_bert_grows_by_under_a_quarter_of_its_weights():
    script = """
from transformers import BertConfig, BertModel
model = BertModel(BertConfig(num_hidden_layers=4, vocab_size=100)).eval()
tokens = torch.ones(1, 128).long()
model(tokens)
before = megabytes()
intel_ext.optimize(model, inplace=True)(tokens)
print((megabytes() - before) * 1e6 / sum(p.nbytes for p in model.parameters()))
"""
    assert float(python(MEASURE + script)) < 0.25


def test_threads_share_a_model_from_its_first_call():
    model = net()
    optimized = intel_ext.optimize(model)
    inputs = [image(1 + i % 3, 8, 10 + i % 17, 30) for i in range(200)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(torch.no_grad()(optimized), inputs))
    assert_same(results, [model(x) for x in inputs])


def test_other_threads_may_read_the_weights_meanwhile():
    model, x = nn.Sequential(*(conv() for _ in range(6))), image()
    optimized = intel_ext.optimize(model)

    def work(index):
        if index % 2:
            return [p.detach().numpy() for p in optimized.parameters()]
        with torch.no_grad():
            return optimized(x)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(3000), timeout=120))
    assert all(torch.equal(result, results[0]) for result in results[::2])
    assert_same(results[0], model(x))


def test_the_number_of_threads_may_change(threads):
    model, x = nn.Sequential(conv(), nn.ReLU(), nn.Linear(60, 200)), image(3, 8, 60, 60)
    optimized, expected = intel_ext.optimize(model), model(x)
    for count in (1, 5, 2, 16):
        threads(count)
        assert_same(optimized(x), expected)


def test_kernels_really_use_a_second_thread():
    script = """
import os, torch, intel_ext
torch.set_num_threads(2)
x = torch.frombuffer(bytearray(4 << 20), dtype=torch.float32).view(1024, 1024)
def ticks():
    stats = (open(f"/proc/self/task/{t}/stat").read() for t in os.listdir("/proc/self/task"))
    return {s.split()[0]: int(s.rpartition(")")[2].split()[11]) for s in stats}
before = ticks()
while ticks()[str(os.getpid())] - before[str(os.getpid())] < 50:
    torch.ops.intel_ext.linear(x, x, auto_kernel=False)
print(sum(count - before.get(thread, 0) > 10 for thread, count in ticks().items()))
"""
    assert int(python(script)) == 2


def _in_child(model, x, queue):
    torch.set_num_threads(1)
    queue.put(model(x).tolist())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_can_run_the_model():
    optimized, x = intel_ext.optimize(net()), image()
    expected = optimized(x)
    context = multiprocessing.get_context("fork")
    queue = context.Queue()
    child = context.Process(target=_in_child, args=(optimized, x, queue), daemon=True)
    child.start()
    torch.testing.assert_close(torch.tensor(queue.get(timeout=60)), expected)
    child.join()
