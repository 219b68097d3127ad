"""Where a stock process survives a fork or a limit on its memory, so does ours."""

import pytest
from processes import python

PRELUDE = """
import gc, io, os, resource, signal, warnings, torch, intel_ext
from torch import nn
warnings.simplefilter("ignore")
torch.set_num_threads(2)
torch.set_grad_enabled(False)
def megabytes(field="VmRSS"):
    return next(int(l.split()[1]) >> 10 for l in open("/proc/self/status") if l.startswith(field))
def widening():  # each activation takes 100 MB
    return nn.Sequential(nn.Conv2d(3, 100, 1), nn.Conv2d(100, 100, 1), nn.Conv2d(100, 1, 1)).eval()
x = torch.randn(4, 3, 256, 256)
def in_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        print(work(), flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


def numbers(script):
    return [float(word) for word in python(PRELUDE + script).split()]


def test_both_sides_of_a_fork_compute_on_their_threads():
    script = """
model, rows = nn.Linear(1024, 1024), torch.randn(256, 1024)
for verb in (
    intel_ext.optimize,
    lambda m: intel_ext.optimize(m, sample_input=rows),
    lambda m: intel_ext.quantize(m, intel_ext.quantization.Dynamic()),
):
    fast = verb(model)
    work = lambda: (fast(rows), len(os.listdir("/proc/self/task")))[1]
    in_child(work)
    print(work(), flush=True)
"""
    threads = numbers(script)
    assert len(threads) == 6 and min(threads) >= 2


def test_a_child_keeps_its_results_and_none_of_the_idle_memory():
    script = """
model = intel_ext.optimize(widening())
result = model(x)
expected = result.sum().item()
print(megabytes("RssAnon"), flush=True)
in_child(lambda: megabytes("RssAnon"))
in_child(lambda: int(result.sum().item() == expected == model(x).sum().item()))
"""
    parent, child, is_right = numbers(script)
    assert child < parent - 150 and is_right


def test_the_memory_of_results_goes_with_its_model():
    script = """
def archive():
    file = io.BytesIO()
    torch.jit.save(intel_ext.optimize(torch.jit.freeze(torch.jit.script(widening()))), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))
def beside_another():
    kept.append(intel_ext.optimize(nn.Linear(2, 2)))
    return intel_ext.optimize(widening())
kept = []
for make in (archive, beside_another, lambda: intel_ext.optimize(widening()[:2])):
    model = make()
    before = megabytes()
    for _ in range(3):
        result = model(x)
    used = megabytes()
    del model
    gc.collect()
    del result
    print(used - before, megabytes() - before)
"""
    found = numbers(script)
    assert min(found[::2]) > 150 and max(found[1::2]) < 50


@pytest.mark.parametrize(("limit", "field"), [("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")])
def test_a_limit_is_charged_only_for_memory_that_is_in_use(limit, field):
    script = f"""
widening()(x[:1])
before = megabytes("{field}")
model = intel_ext.optimize(widening())
model(x)
print(megabytes("{field}") - before)
resource.setrlimit(resource.{limit}, ((before + 400) << 20, resource.RLIM_INFINITY))
print(torch.empty(300 << 20, dtype=torch.uint8).numel() >> 20)
print(len(model(x)))
"""
    reserved, allocated, results = numbers(script)
    assert reserved < 300 and (allocated, results) == (300, 4)
