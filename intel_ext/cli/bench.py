"""Compare a model with its optimized copy."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import torch

from .. import _C
from ..difference import relative_difference
from ..explain import explain
from ..optimize import optimize
from . import models
from .info import cpu_name

_DTYPES = {
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, but got '{text}'")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        help="a torchvision, timm or Hugging Face name, or a folder of the last kind; "
        "a prefix 'torchvision:', 'timm:' or 'hf:' picks the source",
    )
    parser.add_argument(
        "--dtype", choices=_DTYPES, default="float32", help="ours; stock stays as it is"
    )
    parser.add_argument("--batch", type=_positive, default=1)
    parser.add_argument("--size", type=_positive, help="of an image's side (default: the model's)")
    parser.add_argument("--tokens", type=_positive, default=128)
    parser.add_argument("--threads", type=_positive, help="(default: torch's)")
    parser.add_argument("--rounds", type=_positive, default=10, help="turns that each model takes")


def _progress(text: str) -> None:
    end = "\r" if sys.stderr.isatty() else "\n"
    print(f"{text:40}" if end == "\r" else text, end=end, file=sys.stderr, flush=True)


def _turn(call: Callable[[], Any]) -> float:
    """The median time of as many calls as fit in a tenth of a second."""
    times: list[float] = []
    while sum(times) < 0.1:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@torch.no_grad()
def _measure(options: argparse.Namespace) -> dict[str, Any]:
    _progress(f"loading {options.model}")
    torch.manual_seed(0)
    loaded = models.load(options.model, options.batch, options.size, options.tokens)
    try:
        expected = loaded.model(*loaded.args, **loaded.kwargs)
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        raise models.ModelError(
            f"'{options.model}' refuses an input of this size: {error}"
        ) from error

    _progress("optimizing")
    start = time.perf_counter()
    optimized = optimize(loaded.model, dtype=_DTYPES[options.dtype])
    actual = optimized(*loaded.args, **loaded.kwargs)
    first_result = time.perf_counter() - start

    stock, ours = [], []
    for index in range(options.rounds):
        _progress(f"round {index + 1} of {options.rounds}")
        stock.append(_turn(lambda: loaded.model(*loaded.args, **loaded.kwargs)))
        ours.append(_turn(lambda: optimized(*loaded.args, **loaded.kwargs)))
    if sys.stderr.isatty():
        _progress("")
    return {
        "model": options.model,
        "source": loaded.source,
        "input_shape": list(next(iter((*loaded.args, *loaded.kwargs.values()))).shape),
        "dtype": str(_DTYPES[options.dtype]).removeprefix("torch."),
        "cpu": cpu_name(),
        "target": _C.active_target(),
        "threads": torch.get_num_threads(),
        "fused_groups": len(explain(optimized).fused),
        "stock_ms": statistics.median(stock) * 1e3,
        "optimized_ms": statistics.median(ours) * 1e3,
        "speedup": statistics.median(a / b for a, b in zip(stock, ours, strict=True)),
        "first_result_seconds": first_result,
        "difference": relative_difference(actual, expected),
    }


def run(options: argparse.Namespace) -> None:
    if options.threads:
        torch.set_num_threads(options.threads)
    with redirect_stdout(sys.stderr):
        result = _measure(options)
    if options.json:
        print(json.dumps(result, indent=2))
        return
    print(
        "{model} ({source}), input {input_shape}\n"
        "{cpu}, {threads} threads, {target}\n"
        "stock      {stock_ms:9.2f} ms\n"
        "optimized  {optimized_ms:9.2f} ms in {dtype}, {fused_groups} fused groups, "
        "first result after {first_result_seconds:.2f} s\n"
        "speed-up   {speedup:9.2f} times".format(**result)
    )
    if result["difference"] is not None:
        print(f"difference {result['difference']:9.1e} of stock's largest output")
