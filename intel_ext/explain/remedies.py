"""What would help with each part of a call that stayed slow."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from ..capture.runner import runner_of
from ..inspection.report import Advice, Report, Work
from ..optimize import is_captured

# Of the call's time. Less is not worth the user's.
_LEAST_SHARE = 0.02
_PRODUCTS = ("intel_ext::linear", "intel_ext::convolution", "program::linear_stage")

# By a part of the reason, the first that fits.
_REMEDIES = {
    "hooks": "remove the hook while you do not need it",
    "`with`": "enter the `with` outside the model",
    "`try`": "move the tensor ops out of the `try`",
    "stores state": "return the value rather than keep it on the module",
    "restored": "optimize that child as its parent is",
    "DynamicCache": "pass use_cache=False, or a cache of your own",
    "collects": "ask for hidden states or attentions only when you need them",
    "branches": "use torch.where in place of the branch",
    "contents": "keep the value in a tensor",
    "arguments": "pass tensors, numbers and strings rather than lists or objects",
    "splits": "write it with tensor ops that draw nothing and change no outside tensor",
    "": "move that line into a small module of its own, so that the rest is traced",
}


def _diagnosis(work: Work) -> tuple[str, str] | None:
    if work.reason:
        remedy = next(text for part, text in _REMEDIES.items() if part in work.reason)
        return f"{work.name}: {work.reason}", remedy
    if work.kernel == "stock":
        return f"`{work.what}` ran as a stock op", "to fuse it, try torch.compile on that module"
    return None


def _padding(model: nn.Module, keywords: dict[str, Any]) -> float:
    """The share of the tokens that `skip_padding` could leave out."""
    mask, runner = keywords.get("attention_mask"), runner_of(model)
    if not isinstance(mask, torch.Tensor) or mask.dim() != 2 or not mask.numel():
        return 0
    if mask.is_floating_point():  # it may be one to add
        return 0
    return 0 if not runner or runner.options.skip_padding else float((mask == 0).float().mean())


def advice_for(report: Report, model: nn.Module, keywords: dict[str, Any]) -> tuple[Advice, ...]:
    total = sum(work.seconds for work in report.work)
    shares: dict[tuple[str | None, str, str], float] = defaultdict(float)
    for work in report.work:
        if found := _diagnosis(work):
            shares[(work.source, *found)] += work.seconds / total
    is_packed = any("packed" in (work.op or "") for work in report.work)
    attends = any("attention" in (work.op or "") for work in report.work)
    if attends and not is_packed:
        remedy = "try passing skip_padding=True to optimize, unless you read those rows"
        shares[None, "the tokens that the mask hides are computed", remedy] = _padding(
            model, keywords
        )
    advice = [Advice(share, *key) for key, share in shares.items() if share >= _LEAST_SHARE]
    advice.sort(key=lambda each: -each.share)
    products = sum(work.seconds for work in report.work if work.op in _PRODUCTS)
    is_wide = all(p.element_size() > 2 for p in model.parameters() if p.dim() > 1)
    if products > total / 2 and is_wide and not (report.dtype or report.quantized):
        remedy = "intel_ext.tune finds the fastest precision within an error that you allow"
        remedy += "; call it before you trace or export" * is_captured(model)
        advice.append(Advice(products / total, None, "products in full precision", remedy))
    return tuple(advice)
