"""What programs have done."""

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
