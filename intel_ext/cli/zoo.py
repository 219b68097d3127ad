"""`intel-ext bench --zoo`: compares many architectures with their optimized copies."""

import dataclasses
import fnmatch
import gc
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .. import _C
from ..inspection.difference import relative_difference
from ..inspection.timing import clear_progress, progress, turn
from ..optimize import optimize, restore
from .info import cpu_name
from .models import ModelError
from .zoo_entries import ENTRIES, Workload

# One op may be off by 2e-5 of its largest output, and these models are some 50 ops deep.
_MOST_DIFFERENCE = 1e-3
_OUR_EVENTS = ("intel_ext::", "program::")


@dataclasses.dataclass
class Row:
    model: str
    source: str
    task: str
    input: str | None = None
    share: float | None = None
    difference: float | None = None
    stock_ms: float | None = None
    optimized_ms: float | None = None
    first_call_ms: float | None = None
    speedup: float | None = None
    error: str | None = None


def _select(patterns: Sequence[str]) -> list[str]:
    names = []
    for pattern in patterns or ["*"]:
        if not (found := fnmatch.filter(ENTRIES, pattern)):
            raise ModelError(f"the zoo has no '{pattern}'; it has {', '.join(ENTRIES)}")
        names += found
    return list(dict.fromkeys(names))


def _share(call: Callable[[], Any]) -> float:
    """Of the time spent in ops. What an op of ours hands to torch or oneDNN is not ours."""
    with torch.autograd.profiler.profile() as profile:
        call()
    events = profile.function_events
    ours = sum(e.self_cpu_time_total for e in events if e.name.startswith(_OUR_EVENTS))
    return float(ours / sum(event.self_cpu_time_total for event in events))


def _compare(actual: Any, expected: Any, row: Row) -> None:
    difference = relative_difference(actual, expected)
    if difference is None or difference == float("inf"):
        row.error = "wrong answer: its shapes, or which values are finite, are not stock's"
        return
    row.difference = difference
    pairs = zip(tree_leaves(actual), tree_leaves(expected), strict=True)
    exact = [(a, b) for a, b in pairs if torch.is_tensor(b) and not b.is_floating_point()]
    if not all(torch.equal(*pair) for pair in exact):
        row.error = "wrong answer: its tokens or labels are not stock's"
    elif difference > _MOST_DIFFERENCE:
        row.error = f"wrong answer: the difference is above {_MOST_DIFFERENCE:g}"


def _measure(workload: Workload, rounds: int, row: Row) -> None:
    row.input = workload.input
    stock, call = workload.model.eval(), workload.call
    ours = optimize(stock)
    try:
        expected = call(stock)
        start = time.perf_counter()
        call(ours)  # traces and packs
        row.first_call_ms = (time.perf_counter() - start) * 1e3
        call(ours)  # binds its programs
        times = [(turn(lambda: call(stock)), turn(lambda: call(ours))) for _ in range(rounds)]
        row.stock_ms = statistics.median(a for a, _ in times) * 1e3
        row.optimized_ms = statistics.median(b for _, b in times) * 1e3
        row.speedup = statistics.median(a / b for a, b in times)
        if workload.answer:
            _compare(workload.answer(ours), workload.answer(stock), row)
        else:
            _compare(call(ours), expected, row)
        row.share = _share(lambda: call(ours))
    finally:
        restore(ours)


@torch.no_grad()
def _row(name: str, rounds: int) -> Row:
    entry = ENTRIES[name]
    row = Row(name, entry.source, entry.task)
    torch.manual_seed(0)
    try:
        _measure(entry.build(), rounds, row)
    except Exception as error:  # whatever one model raises, the rest still run
        stage = "cannot be had" if row.input is None else "failed"
        reason = str(error).strip().partition("\n")[0]
        row.error = f"{stage}: {type(error).__name__}: {reason}"
    return row


def _table(rows: list[Row]) -> str:
    def number(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    titles = ["Model", "Task", "Input", "On our kernels", "Difference", "Stock, ms", "Speed-up"]
    has_errors = any(row.error for row in rows)
    lines = [titles + ["Error"] * has_errors]
    for row in rows:
        cells = [row.model, row.task, row.input or "", number(row.share, ".0%")]
        cells += [number(row.difference, ".0e"), number(row.stock_ms, ".1f")]
        cells += [number(row.speedup, ".2f")] + [(row.error or "").replace("|", r"\|")] * has_errors
        lines.append(cells)
    text = ["| " + " | ".join(cells) + " |" for cells in lines]
    text.insert(1, "|---" * 3 + "|--:" * 4 + "|---" * has_errors + "|")
    return "\n".join(text)


def run(patterns: Sequence[str], rounds: int, as_json: bool) -> int:
    """Returns the exit status, which is 1 if any model is missing, fails or answers wrongly."""
    names, rows = _select(patterns), []
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with redirect_stdout(sys.stderr):
        for index, name in enumerate(names):
            progress(f"{index + 1} of {len(names)}: {name}")
            rows.append(_row(name, rounds))
            gc.collect()
    clear_progress()
    machine = {
        "cpu": cpu_name(),
        "threads": torch.get_num_threads(),
        "target": _C.active_target(),
        "torch": str(torch.__version__),
    }
    if as_json:
        print(json.dumps({**machine, "models": list(map(dataclasses.asdict, rows))}, indent=2))
    else:
        print("{cpu}, {threads} threads, {target}, torch {torch}\n".format(**machine))
        print(_table(rows))
    return int(any(row.error for row in rows))
