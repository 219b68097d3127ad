"""Compare a model with its optimized copy."""

import argparse
import json
import statistics
import sys
import time
from contextlib import redirect_stdout
from typing import Any

import torch

from .. import _C
from ..explain import explain
from ..inspection.difference import relative_difference
from ..optimize import optimize
from . import models, zoo
from .arguments import DTYPES, positive
from .info import cpu_name
from .timing import clear_progress, progress, turn

_TOKENS = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument(
        "model",
        nargs="?",
        help="a torchvision, timm or Hugging Face name, or a folder of the last kind; "
        "a prefix 'torchvision:', 'timm:' or 'hf:' picks the source",
    )
    what.add_argument(
        "--zoo",
        nargs="*",
        metavar="NAME",
        help="run the model zoo, or those of its entries that match a name or a pattern with *",
    )
    parser.add_argument(
        "--dtype", choices=DTYPES, default="float32", help="ours; stock stays as it is"
    )
    parser.add_argument("--batch", type=positive, default=1)
    parser.add_argument("--size", type=positive, help="of an image's side (default: the model's)")
    parser.add_argument("--tokens", type=positive, default=_TOKENS)
    parser.add_argument("--threads", type=positive, help="(default: torch's)")
    parser.add_argument("--rounds", type=positive, default=10, help="turns that each model takes")


@torch.no_grad()
def _measure(options: argparse.Namespace) -> dict[str, Any]:
    progress(f"loading {options.model}")
    torch.manual_seed(0)
    loaded = models.load(options.model, options.batch, options.size, options.tokens)
    try:
        expected = loaded.model(*loaded.args, **loaded.kwargs)
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        raise models.ModelError(
            f"'{options.model}' refuses an input of this size: {error}"
        ) from error

    progress("optimizing")
    start = time.perf_counter()
    optimized = optimize(loaded.model, dtype=DTYPES[options.dtype])
    actual = optimized(*loaded.args, **loaded.kwargs)
    first_result = time.perf_counter() - start

    stock, ours = [], []
    for index in range(options.rounds):
        progress(f"round {index + 1} of {options.rounds}")
        stock.append(turn(lambda: loaded.model(*loaded.args, **loaded.kwargs)))
        ours.append(turn(lambda: optimized(*loaded.args, **loaded.kwargs)))
    clear_progress()
    return {
        "model": options.model,
        "source": loaded.source,
        "input_shape": list(next(iter((*loaded.args, *loaded.kwargs.values()))).shape),
        "dtype": str(DTYPES[options.dtype]).removeprefix("torch."),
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


def run(options: argparse.Namespace) -> int:
    if options.threads:
        torch.set_num_threads(options.threads)
    if options.zoo is not None:
        asked = DTYPES[options.dtype], options.batch, options.size, options.tokens
        if asked != (torch.float32, 1, None, _TOKENS):
            raise models.ModelError(
                "the zoo runs in fp32 on inputs of its own, "
                "and takes no --dtype, --batch, --size or --tokens"
            )
        return zoo.run(options.zoo, options.rounds, options.json)
    with redirect_stdout(sys.stderr):
        result = _measure(options)
    if options.json:
        print(json.dumps(result, indent=2))
        return 0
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
    return 0
