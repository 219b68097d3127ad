"""What programs have done, and what Python was left to do."""

import gc
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import torch

import intel_ext
from intel_ext import _C


@contextmanager
def counted():
    """Gains programs' `calls`, those that `failed`, and kernels' nodes `bound` and `repeated`.

    Calls that need a gradient count as `dispatched` alone.
    """
    counts, before = SimpleNamespace(), _C.program_counts()
    yield counts
    counts.calls, counts.failed, counts.bound, counts.repeated, counts.dispatched = (
        now - then for now, then in zip(_C.program_counts(), before, strict=True)
    )


def python_calls(function):
    """How many of Python's functions and of native ones it calls."""
    events = []
    gc.disable()  # or other tests' finalizers, and the collector's callbacks, would be counted
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
        gc.enable()
    return events.count("call") + events.count("c_call")


def in_python(model, *inputs):
    return intel_ext.optimize(model)


def in_script(model, *inputs):
    """Its executor has made its programs."""
    with torch.no_grad():
        copies = tuple(x.clone() for x in inputs)
        script = intel_ext.optimize(
            torch.jit.freeze(torch.jit.trace(model, copies, check_trace=False))
        )
        for _ in range(2):
            script(*(x.clone() for x in inputs))
    return script


HOSTS = [in_python, in_script]
