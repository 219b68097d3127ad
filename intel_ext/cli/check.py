"""Check every kernel and route of this machine against stock, and time them, with no network."""

import argparse
import copy
import dataclasses
import json
import math
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import _C
from ..capture import context
from ..inspection.difference import relative_rms
from ..inspection.report import table
from ..inspection.timing import clear_progress, progress, turn
from ..optimize import optimize
from ..quantization.calibration import needs_calibration
from ..quantization.conversion import quantize
from . import info
from .check_cases import CASES, OPERATORS, Case
from .models import ModelError

# Relative RMS, from float64: a few times what stock loses through these few layers.
_ALLOWED = {torch.float32: 2e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}
_SECONDS = 0.02  # of a turn
_ROUNDS = 3


@dataclasses.dataclass
class Row:
    case: str
    device: str
    dtype: str
    route: str  # "usual", or the one that was forced
    error: float | None = None
    allowed: float = 0
    speedup: float | None = None  # over stock in float32
    fault: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", type=Path, default=Path("intel-ext-check.json"), help="for the report"
    )


def _job(model: nn.Module, x: Tensor, trains: bool) -> Callable[[], Tensor]:
    """It gives the result, or all gradients end to end."""

    def run() -> Tensor:
        with torch.set_grad_enabled(trains):
            result: Tensor = model.train(trains)(x)
            if trains:
                weights = torch.arange(result.numel(), device=x.device).remainder(7).sub(3)
                gradients = torch.autograd.grad(
                    result, [*model.parameters()], weights.view(result.shape).to(result.dtype)
                )
                result = torch.cat([gradient.flatten() for gradient in gradients])
        return result.cpu()  # which waits for a GPU

    return run


def _optimized(case: Case, model: nn.Module, x: Tensor, dtype: torch.dtype) -> nn.Module:
    if case.config is None:
        return optimize(model, dtype)
    return quantize(model, case.config, [x] if needs_calibration(case.config) else None)


def _try(row: Row, case: Case, trains: bool) -> Row:
    torch.manual_seed(0)
    model, x, dtype = case.make().eval(), torch.randn(case.shape), getattr(torch, row.dtype)
    with context.observed(context.run_as_stock):
        exact = _job(copy.deepcopy(model).double(), x.double(), trains)()
    row.allowed = case.quantized_error or _ALLOWED[dtype]
    model, x = model.to(row.device), x.to(row.device)
    try:
        _C.force_route(None if row.route == "usual" else row.route)
        ours = _job(_optimized(case, model, x, dtype), x, trains)
        # The third call repeats a program's steps.
        error = max(relative_rms(ours(), exact) or 0 for _ in range(3))
        row.error = error if math.isfinite(error) else None
        if not error <= row.allowed:
            row.fault = "wrong answer"
        elif row.route == "usual":
            stock = _job(model, x, trains)
            ratios = (turn(stock, _SECONDS) / turn(ours, _SECONDS) for _ in range(_ROUNDS))
            row.speedup = statistics.median(ratios)
    except Exception as error:  # whatever one case raises, the rest still run
        row.fault = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    finally:
        _C.force_route(None)
    for route, fault in _C.take_failed_proofs().items():  # whose answers another route gave
        row.fault = f"{route} failed its proof: {fault}"
    return row


def _routes(case: Case, dtype: torch.dtype) -> list[str]:
    """Those that some shape takes on this CPU."""
    routes = ["usual", "intel_ext"]
    if case.config is None:
        routes += ["int16"] * (dtype != torch.float32 and _C.integer_rate() > 1)
        routes += ["onednn"] * _C.stock_is_native(dtype)
    return routes + ["tile"] * _C.has_amx(torch.int8 if case.config else dtype)


def _planned() -> Iterator[tuple[Row, Case, bool]]:
    gpus = [f"{kind}:0" for kind in ("cuda", "xpu") if torch.get_device_module(kind).is_available()]
    for device in ("cpu", *gpus):
        for name, case in (CASES | OPERATORS).items():
            has_dtypes = name in CASES and case.config is None
            for dtype in _ALLOWED if has_dtypes else [torch.float32]:
                for trains in (False, True)[: 1 + case.trains]:
                    for route in _routes(case, dtype) if device == "cpu" else ["usual"]:
                        label, kind = name + ", gradients" * trains, str(dtype)
                        yield Row(label, device, kind.removeprefix("torch."), route), case, trains


def _scaling() -> dict[str, dict[int, float]]:
    """The speed-up over one thread."""
    most, found = torch.get_num_threads(), {}
    counts = sorted({most, *(2**i for i in range(most.bit_length()))})
    try:
        for name, shape in (("convolution", (8, 3, 224, 224)), ("transformer", (8, 256, 256))):
            progress(f"scaling of {name}")
            job, seconds = _job(optimize(CASES[name].make()), torch.randn(shape), False), []
            for count in counts:
                torch.set_num_threads(count)
                seconds.append(min(turn(job) for _ in range(_ROUNDS)))
            found[name] = {n: seconds[0] / own for n, own in zip(counts, seconds, strict=True)}
    finally:
        torch.set_num_threads(most)
    return found


def _lines(rows: list[Row], scaling: dict[str, dict[int, float]]) -> list[str]:
    """A line for each case and device, with a column for each dtype."""
    dtypes = [*dict.fromkeys(row.dtype for row in rows)]
    cells: dict[tuple[str, str], dict[str, str]] = {}
    for row in rows:
        own = cells.setdefault((row.case, row.device), dict.fromkeys(dtypes, ""))
        if row.fault or row.speedup:
            own[row.dtype] = "FAILED" if row.fault else f"{row.error:.0e} {row.speedup:5.2f}x"
    lines = ["The error from float64, and the speed over stock's in float32:"]
    lines += table([["", "", *dtypes], *([*key, *own.values()] for key, own in cells.items())])
    for name, speedups in scaling.items():
        figures = ", ".join(f"{speedup:.2f}x on {n}" for n, speedup in speedups.items())
        lines.append(f"Threads, {name}: {figures}")
    for row in (faults := [row for row in rows if row.fault]):
        lines.append(
            f"FAILED {row.case}, {row.device}, {row.dtype}, {row.route} route: {row.fault}"
        )
    return [*lines, f"{len(rows) - len(faults)} of {len(rows)} checks passed"]


def run(options: argparse.Namespace) -> int:
    """Returns 1 if any answer is wrong."""
    try:
        options.output.touch()
    except OSError as error:
        raise ModelError(f"cannot write '{options.output}': {error.strerror}") from None
    planned, rows = list(_planned()), list[Row]()
    # TF32 would round a GPU's operands to 10 bits.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for index, (row, case, trains) in enumerate(planned):
            if not rows or rows[-1].case != row.case:
                progress(f"{index + 1} of {len(planned)}: {row.case}")
            rows.append(_try(row, case, trains))
    scaling = _scaling()
    clear_progress()
    machine = {name: fact for name, fact in info.facts().items() if name != "location"}
    report: Any = {**machine, "checks": list(map(dataclasses.asdict, rows)), "scaling": scaling}
    options.output.write_text(text := json.dumps(report, indent=2))
    if options.json:
        print(text)
    else:
        print("{cpu}, {threads} threads, {target}, torch {torch}".format(**machine))
        print(*_lines(rows, scaling), f"The report is in {options.output}", sep="\n")
    return int(any(row.fault for row in rows))
