"""Timing a call, and saying how far a measurement has come."""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any


def progress(text: str) -> None:
    end = "\r" if sys.stderr.isatty() else "\n"
    print(f"{text:40}" if end == "\r" else text, end=end, file=sys.stderr, flush=True)


def clear_progress() -> None:
    if sys.stderr.isatty():
        progress("")


def turn(call: Callable[[], Any], seconds: float = 0.1) -> float:
    """The median time of as many calls as fit."""
    times: list[float] = []
    while sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
