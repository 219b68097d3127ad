"""What a user does after installing: `installed_job.py optimize`, or the name of a backend."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 14 * 14, 10)
)
x = torch.randn(4, 3, 16, 16)
model(x)  # gives the norm statistics of its own
model.eval()

if sys.argv[1] == "optimize":
    import intel_ext

    fast = intel_ext.optimize(model)
else:
    # Nothing has imported us, so only the entry point can lead torch here.
    fast = torch.compile(model, backend=sys.argv[1])

with torch.no_grad():
    expected = model(x)
    fast(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = fast(x)

assert (result - expected).abs().max() <= 2e-5 * expected.abs().max()
called = {event.name for event in profile.events()}
assert {"intel_ext::convolution", "intel_ext::linear"} <= called, called
assert sys.modules["intel_ext"].__file__.startswith(sys.prefix)

if sys.argv[1] == "optimize":
    from intel_ext.quantization import Static, WeightOnly, load, save

    for small in (intel_ext.quantize(model, Static(), x), intel_ext.quantize(model, WeightOnly())):
        save(small, "small.safetensors")
        with torch.no_grad():
            assert (
                torch.dist(load(model, "small.safetensors")(x), expected) < 0.05 * expected.norm()
            )
