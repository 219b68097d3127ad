"""Checks what `explain` says against a profile of an ordinary call."""

from collections import Counter

import torch

OURS = ("intel_ext::", "program::")


def assert_claims_hold(report, call):
    assert len(str(report).splitlines()) <= 40
    with torch.autograd.profiler.profile() as profile:
        call()
    seen = Counter(event.name for event in profile.function_events)
    claimed = Counter()
    for work in report.work:
        assert work.kernel.startswith("ours") <= (work.op or "").startswith(OURS)
        assert work.kernel != "stock" or not work.op.startswith(OURS)
        claimed[work.op] += work.calls
    claimed.pop(None, None)
    assert claimed and not claimed - seen

    def outermost(event):
        parent = event.cpu_parent
        return parent is None or (not parent.name.startswith(OURS) and outermost(parent))

    ran = Counter(
        e.name for e in profile.function_events if e.name.startswith(OURS) and outermost(e)
    )
    assert {op for op in claimed if op.startswith(OURS)} <= ran.keys()
    # One stock op may call several of ours, and is named for the first.
    assert sum(claimed[op] for op in ran) >= 0.7 * ran.total()
