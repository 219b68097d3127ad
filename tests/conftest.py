"""Seeds, and the fixtures that choose a target, a route or the number of threads."""

import sys

import pytest
import torch
from devices import TARGETS
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from intel_ext import _C

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Or the examples would include constants from whichever of our modules were imported before.
providers._get_local_constants = lambda: providers._local_constants


def pytest_report_header():
    return f"intel_ext targets: {', '.join(TARGETS)}"


def pytest_collectstart():
    """For the tensors and layers that a file makes as it is imported."""
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    """The files that compile come first, so that the others run beside them.

    The rest go by name, whatever their folder.
    """
    items.sort(key=lambda item: (item.path.name != "test_cpp.py", item.path.name))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Dynamo limits how often it compiles a function, and all models of one class share theirs."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def process_wide():
    """TorchScript's executor fuses every graph, as in a linked C++ program."""
    _C.set_jit_fusion(True)
    yield
    _C.set_jit_fusion(False)


@pytest.fixture
def threads():
    """Sets the number of threads until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def route():
    """Forces a route until the test ends."""
    yield _C.force_route
    _C.force_route(None)


@pytest.fixture
def our_kernels(route):
    route("intel_ext")


@pytest.fixture(params=TARGETS)
def target(request, route):
    """Our own kernels, on each target that this machine can run."""
    before = _C.active_target()
    _C.select_target(request.param)
    route("intel_ext")
    yield request.param
    _C.select_target(before)


# Without VNNI, AVX-512 has no integer tiles.
@pytest.fixture(params=[t for t in TARGETS if "512" not in t or _C.has_vnni(True)])
def integers(request, route):
    """The same, in 16-bit integers wherever they can run."""
    before = _C.active_target()
    _C.select_target(request.param)
    route("int16")
    yield
    _C.select_target(before)
