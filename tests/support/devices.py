"""The devices that tests run on. A simulated one takes that device's routes with CPU tensors."""

import os

import pytest
import torch

from intel_ext import _C

# The CPU's instruction sets.
TARGETS = [name for name, supported in _C.targets().items() if supported]
# Two of those that this process may use, or its only one.
CPUS = sorted(os.sched_getaffinity(0))[:2]
REAL = ["cuda", "xpu"]
# "mps" has no kernels and no fused ops, and so stands for the twin route.
SIMULATED = ["simulated cuda", "simulated xpu", "simulated mps"]
# The simulated machine's second GPU cannot run our kernels.
OLD_GPU = "simulated cuda:1"
# Its third runs them, and leaves out a thread of each.
FAULTY_GPU = "simulated cuda:2"


def where():
    """The calling thread's CPUs, and its number of threads."""
    return sorted(os.sched_getaffinity(0)), torch.get_num_threads()


def use(name):
    """For a fixture: yields the device to put tensors on."""
    if name in REAL and not torch.get_device_module(name).is_available():
        pytest.skip(f"this machine has no {name} device")
    simulated = name.startswith("simulated")
    _C.simulate_device(torch.device(name.split()[1] if simulated else "cpu"))
    # TF32 would round the operands to 10 bits.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield "cpu" if simulated else name
    _C.simulate_device(torch.device("cpu"))


def fixture(*names):
    @pytest.fixture(params=names)
    def device(request):
        torch.manual_seed(0)
        yield from use(request.param)

    return device
