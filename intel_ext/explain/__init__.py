"""`explain`: finds out what runs where, by tracing the model or by running it."""

import dataclasses
from typing import Any

from torch import nn

from ..capture import context
from ..inspection.difference import relative_difference
from ..inspection.rehearsal import rehearse
from ..inspection.report import Report
from ..optimize import check_model, torchscript
from ..quantization.errors import layer_errors
from .profile import Profile
from .remedies import advice_for
from .survey import Survey


def explain(model: nn.Module, /, *inputs: Any, **keywords: Any) -> Report:
    """Reports what `optimize` fused, what it left and why.

    Given the arguments of a call, it runs the model on them, and reports where the time goes, what
    would help, the difference from stock, and what rounding its input costs each quantized layer.
    The model and the inputs are left as they were.
    """
    check_model("explain", model)
    survey = Survey(model)
    quantized = layer_errors(model, inputs, keywords)
    if not inputs and not keywords:
        survey.walk(model)
        return survey.report(set(), quantized=quantized)

    def timed_call(observer: context.Observer) -> tuple[Any, float]:
        times: list[float] = []
        with context.observed(observer):
            return rehearse(model, inputs, keywords, times.append), times[0]

    # The first call of each traces, packs and warms the caches. TorchScript spends one on profiling
    # before that, and one on its plan.
    warm_ups = 3 if list(torchscript.outermost(model)) else 1
    expected = stock_seconds = None
    with torchscript.on_stock_graphs(model) as has_stock:
        for _ in range(warm_ups + 1 if has_stock else 0):
            expected, stock_seconds = timed_call(context.run_as_stock)
    for _ in range(warm_ups):
        rehearse(model, inputs, keywords)
    actual = timed_call(survey.observe)[0]
    times: list[float] = []
    for _ in range(2):  # the second finds the programs bound
        rehearse(model, inputs, keywords, times.append)
    profile = Profile(model, inputs, keywords, survey.methods, min(times))
    report = survey.report(
        profile.on_our_kernels,
        work=profile.work,
        quantized=quantized,
        seconds=min(times),
        stock_seconds=stock_seconds,
        difference=relative_difference(actual, expected) if has_stock else None,
    )
    return dataclasses.replace(report, advice=advice_for(report, model, keywords))
