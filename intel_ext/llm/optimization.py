"""`llm.optimize`: arguments and the order of steps."""

from typing import Any, TypeVar

import torch
from torch import nn

from ..nn.fused import check_dtype
from ..optimize import check_model
from ..optimize import optimize as optimize_module
from ..quantization.calibration import needs_calibration
from ..quantization.checkpoints import with_checkpoint
from ..quantization.conversion import quantize

Model = TypeVar("Model", bound=nn.Module)


def optimize(
    model: Model,
    dtype: torch.dtype | None = None,
    quantization_config: Any = None,
    inplace: bool = False,
    *,
    device: str = "cpu",
    deployment_mode: bool = True,
    sample_inputs: Any = None,
    cache_weight_for_large_batch: bool = False,
    low_precision_checkpoint: Any = None,
    qconfig_summary_file: None = None,
) -> Model:
    """Returns `model` in eval mode, with its own `generate` made fast.

    Args:
        model: a model of transformers, quantized already or not.
        dtype: as for `intel_ext.optimize`.
        quantization_config: a `WeightOnly` or `Dynamic` of `intel_ext.quantization`.
        inplace: change `model` itself rather than a copy.
        low_precision_checkpoint: the `state_dict` of a GPTQ or AWQ model, or a pair of that and
            its `quantization_config`. Its layers take the place of the model's.

    The other keywords are IPEX's. They change nothing, and the last must be None.
    """
    check_model("llm.optimize", model)
    check_dtype("llm.optimize", dtype)
    if qconfig_summary_file:
        raise ValueError(
            "llm.optimize: IPEX's qconfig_summary_file cannot be read: quantize the float model "
            "with a quantization_config"
        )
    config = quantization_config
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
    return model
