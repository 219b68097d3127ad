"""Compare a model with its optimized copy."""

import argparse
import json
import statistics
import sys
import time
from contextlib import redirect_stdout
from typing import Any

import torch
from torch import nn

from .. import _C
from ..explain import explain
from ..inspection.difference import relative_difference
from ..inspection.timing import clear_progress, progress
from ..llm import optimize as optimize_generation
from ..optimize import optimize
from ..quantization.calibration import needs_calibration
from ..quantization.configs import CALIBRATED, UNCALIBRATED
from ..quantization.conversion import quantize
from . import jobs, models, zoo
from .arguments import DTYPES, positive
from .info import cpu_name

_TOKENS = 128
_CONFIGS = UNCALIBRATED | CALIBRATED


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
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--quantize", choices=_CONFIGS, help="ours; calibrated on the timed input")
    how.add_argument("--train", action="store_true", help="time a step of SGD")
    parser.add_argument("--batch", type=positive, default=1)
    parser.add_argument("--size", type=positive, help="of an image's side (default: the model's)")
    parser.add_argument("--tokens", type=positive, default=_TOKENS)
    parser.add_argument("--threads", type=positive, help="(default: torch's)")
    parser.add_argument("--rounds", type=positive, default=10, help="turns that each model takes")


def _optimized(loaded: models.Loaded, options: argparse.Namespace) -> nn.Module:
    model, dtype = loaded.model, DTYPES[options.dtype]
    if config := _CONFIGS.get(options.quantize):
        batches = [loaded.args or loaded.kwargs] if needs_calibration(config) else None
        try:
            model = quantize(model, config, batches)
        except ValueError as error:
            raise models.ModelError(str(error)) from error
    verb: Any = optimize_generation if loaded.generates and not options.train else optimize
    optimized: nn.Module = verb(model, dtype=dtype, inplace=config is not None)
    return optimized


def _measure(options: argparse.Namespace) -> dict[str, Any]:
    progress(f"loading {options.model}")
    torch.manual_seed(0)
    loaded = models.load(options.model, options.batch, options.size, options.tokens)
    try:
        with torch.no_grad():
            expected = loaded.model(*loaded.args, **loaded.kwargs)
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        raise models.ModelError(
            f"'{options.model}' refuses an input of this size: {error}"
        ) from error

    progress("optimizing")
    start = time.perf_counter()
    optimized = _optimized(loaded, options)
    with torch.no_grad():
        actual = optimized(*loaded.args, **loaded.kwargs)
    first_result = time.perf_counter() - start
    groups = len(explain(optimized).fused)

    job = "training" if options.train else "generation" if loaded.generates else "inference"
    if options.train:
        trained = optimize(optimized, jobs.sgd(optimized), DTYPES[options.dtype])
        both = [
            jobs.training(loaded.model, jobs.sgd(loaded.model), loaded),
            jobs.training(*trained, loaded),
        ]
    else:
        make = jobs.generating if loaded.generates else jobs.calling
        both = [make(model, loaded) for model in (loaded.model, optimized)]
    rounds = []
    for index in range(options.rounds + (job != "inference")):  # the first of those warms up
        progress(f"round {max(1, index + (job == 'inference'))} of {options.rounds}")
        try:
            rounds.append([take_turn() for take_turn in both])
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            raise models.ModelError(f"{job} failed on '{options.model}': {error}") from error
    clear_progress()
    rounds = rounds[-options.rounds :]

    def figures(name: str, prefix: str = "") -> dict[str, float]:
        stock, ours = ([turns[side][name] for turns in rounds] for side in (0, 1))
        return {
            f"stock_{prefix}ms": statistics.median(stock) * 1e3,
            f"optimized_{prefix}ms": statistics.median(ours) * 1e3,
            f"{prefix}speedup": statistics.median(a / b for a, b in zip(stock, ours, strict=True)),
        }

    *others, last = rounds[0][0]
    return {
        "model": options.model,
        "source": loaded.source,
        "job": job,
        "input_shape": list(next(iter((*loaded.args, *loaded.kwargs.values()))).shape),
        "stock_dtype": str(next(loaded.model.parameters()).dtype).removeprefix("torch."),
        "dtype": str(DTYPES[options.dtype]).removeprefix("torch."),
        "quantize": options.quantize,
        "cpu": cpu_name(),
        "target": _C.active_target(),
        "threads": torch.get_num_threads(),
        "fused_groups": groups,
        **figures(last),
        **(figures(others[0], f"{others[0]}_") if others else {}),
        "first_result_seconds": first_result,
        "difference": relative_difference(actual, expected),
    }


def _show(result: dict[str, Any]) -> None:
    def timing(side: str) -> str:
        text = f"{side:10} {result[f'{side}_ms']:9.2f} ms"
        if result["job"] != "generation":
            return text
        rate = result["input_shape"][0] * 1e3 / result[f"{side}_ms"]
        first = result[f"{side}_first_token_ms"]
        return f"{text} a step, {rate:.1f} tokens/s, first token after {first:.0f} ms,"

    print("{model} ({source}), {job}, input {input_shape}".format(**result))
    print("{cpu}, {threads} threads, {target}".format(**result))
    print(f"{timing('stock')} in {result['stock_dtype']}")
    precision = " with ".join(filter(None, (result["dtype"], result["quantize"])))
    print(
        f"{timing('optimized')} in {precision}, {result['fused_groups']} fused groups, "
        f"first result after {result['first_result_seconds']:.2f} s"
    )
    print(f"speed-up   {result['speedup']:9.2f} times")
    if result["difference"] is not None:
        print(f"difference {result['difference']:9.1e} of stock's largest output")


def run(options: argparse.Namespace) -> int:
    if options.threads:
        torch.set_num_threads(options.threads)
    if options.zoo is not None:
        asked = DTYPES[options.dtype], options.batch, options.size, options.tokens
        if asked != (torch.float32, 1, None, _TOKENS) or options.quantize or options.train:
            raise models.ModelError(
                "the zoo runs in fp32 on inputs of its own, "
                "and takes no --dtype, --quantize, --train, --batch, --size or --tokens"
            )
        return zoo.run(options.zoo, options.rounds, options.json)
    with redirect_stdout(sys.stderr):
        result = _measure(options)
    if options.json:
        print(json.dumps(result, indent=2))
    else:
        _show(result)
    return 0
