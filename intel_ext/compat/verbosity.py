"""IPEX's `verbose`: a log of the kernels that ran."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

VERBOSE_OFF = 0
VERBOSE_ON = 1
VERBOSE_ON_CREATION = 2


@contextmanager
def verbose(level: int) -> Iterator[None]:
    """Turns on oneDNN's log within the block, and prints each call of our ops when it ends."""
    if level not in (VERBOSE_OFF, VERBOSE_ON, VERBOSE_ON_CREATION):
        raise ValueError(
            "verbose: level must be VERBOSE_OFF, VERBOSE_ON or VERBOSE_ON_CREATION, "
            f"but got {level!r}"
        )
    # A thread has one profiler at a time, and one that is running shows our ops already.
    listens = level != VERBOSE_OFF and not torch._C._autograd._profiler_enabled()
    with (
        torch.backends.mkldnn.verbose(level if torch.backends.mkldnn.is_available() else 0),
        torch.autograd.profiler.profile(listens, record_shapes=True) as profile,
    ):
        yield
    for event in profile.function_events if listens else ():
        if event.name.startswith("intel_ext::"):
            shapes = " ".join("x".join(map(str, shape)) for shape in event.input_shapes if shape)
            print(f"intel_ext_verbose,{event.name},{shapes},{event.cpu_time_total / 1e3:.3f}")
