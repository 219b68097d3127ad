"""`llm.optimize`: arguments and the order of steps."""

import inspect
from typing import Any

import torch
from torch.optim import Optimizer

from ..nn.fused import check_dtype
from ..optimize import check_model
from ..optimize import optimize as optimize_module
from ..optimize.pipelines import change_models, is_pipeline
from ..optimize.weights import gather_into_huge_pages
from ..quantization.calibration import needs_calibration
from ..quantization.checkpoints import with_checkpoint
from ..quantization.conversion import quantize

_IPEXS_ORDER = (
    *("optimizer", "dtype", "inplace", "device", "quantization_config", "qconfig_summary_file"),
    *("low_precision_checkpoint", "sample_inputs", "deployment_mode"),
    "cache_weight_for_large_batch",
)


def optimize(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns `model` in eval mode, with its own `generate` made fast.

    Args:
        model: a model of transformers, quantized already or not, or a pipeline.
        dtype: as for `intel_ext.optimize`.
        quantization_config: a `WeightOnly` or `Dynamic` of `intel_ext.quantization`.
        inplace: change `model` itself rather than a copy.
        low_precision_checkpoint: the `state_dict` of a GPTQ or AWQ model, or a pair of that and
            its `quantization_config`. Its layers take the place of the model's.
        optimizer: with one, this is `intel_ext.optimize`, and returns both.

    The other keywords are IPEX's. They change nothing, and the last must be None. IPEX's orders
    work too: `(model, optimizer, dtype, inplace, ...)`, and the same without the optimizer.
    """
    first, second = (*args, ..., ...)[:2]
    names: tuple[str, ...] = ()
    if type(second) is bool:
        names = _IPEXS_ORDER[1:]
    elif isinstance(first, Optimizer) or (
        first is None and (isinstance(second, torch.dtype) or "dtype" in kwargs or len(args) > 3)
    ):
        names = _IPEXS_ORDER
    named = dict(zip(names, args, strict=False))
    try:
        bound = _SIGNATURE.bind(model, *args[len(named) :], **named, **kwargs)
    except TypeError as error:
        raise TypeError(f"llm.optimize: {error}") from None
    if is_pipeline(model):
        return change_models(_optimize, bound)
    return _optimize(*bound.args, **bound.kwargs)


def _optimize(
    model: Any,
    dtype: torch.dtype | None = None,
    quantization_config: Any = None,
    inplace: bool | None = None,
    *,
    low_precision_checkpoint: Any = None,
    optimizer: Optimizer | None = None,
    device: str = "cpu",
    deployment_mode: bool = True,
    sample_inputs: Any = None,
    cache_weight_for_large_batch: bool = False,
    qconfig_summary_file: None = None,
) -> Any:
    check_model("llm.optimize", model)
    check_dtype("llm.optimize", dtype)
    if qconfig_summary_file:
        raise ValueError(
            "llm.optimize: IPEX's qconfig_summary_file cannot be read: quantize the float model "
            "with a quantization_config"
        )
    config = quantization_config
    if optimizer is not None:
        if config is not None or low_precision_checkpoint is not None:
            raise ValueError("llm.optimize: quantized weights cannot be trained by an optimizer")
        return optimize_module(model, optimizer, dtype, inplace=inplace)
    if needs_calibration(config):
        raise ValueError(
            f"llm.optimize: {type(config).__name__} needs calibration: call intel_ext.quantize "
            "with it first, and pass the model that it returns"
        )
    if not hasattr(model, "set_attn_implementation"):
        raise TypeError(
            f"llm.optimize: expected a model of transformers 5, but got {type(model).__name__}; "
            "intel_ext.optimize takes any module"
        )
    from . import cache  # which imports transformers

    inplace = False if inplace is None else inplace
    if low_precision_checkpoint is not None:
        rounds = getattr(config, "round_inputs", True)
        try:
            model, inplace = with_checkpoint(model, low_precision_checkpoint, inplace, rounds), True
        except ValueError as error:
            raise ValueError(f"llm.optimize: low_precision_checkpoint: {error}") from None
    elif config is not None:
        model, inplace = quantize(model, config, inplace=inplace), True
    model = optimize_module(model, dtype=dtype, inplace=inplace).eval()
    cache.install(model)
    gather_into_huge_pages(model)
    return model


_SIGNATURE = inspect.signature(_optimize)
vars(optimize)["__signature__"] = _SIGNATURE
