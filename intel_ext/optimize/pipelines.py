"""The pipelines of transformers and diffusers, which hold models and are none themselves."""

import copy
import sys
from collections.abc import Callable
from inspect import BoundArguments
from typing import Any

from torch import nn

from .copying import check_not_shared, copy_model
from .copying.untrained import watch_optimizers

_CLASSES = (
    ("transformers.pipelines.base", "Pipeline"),
    ("diffusers.pipelines.pipeline_utils", "DiffusionPipeline"),
)


def is_pipeline(thing: object) -> bool:
    """Loads no library."""
    return any(
        isinstance(thing, getattr(sys.modules.get(home), name, ())) for home, name in _CLASSES
    )


def _models_of(pipeline: object) -> nn.ModuleList:
    held = {id(value): value for value in vars(pipeline).values() if isinstance(value, nn.Module)}
    return nn.ModuleList(held.values())


def change_models(verb: Callable[..., nn.Module], call: BoundArguments) -> Any:
    """Makes `call` with each model in place of its pipeline, which is copied unless `inplace`."""
    pipeline = call.args[0]
    models = _models_of(pipeline)
    if len(models) > 1 and call.arguments.get("sample_input") is not None:
        raise TypeError("optimize: sample_input is for one model, but this pipeline has several")
    if not call.arguments.get("inplace"):
        # At once, so that what they share with each other and with the pipeline stays shared.
        memo: dict[int, Any] = {}
        check_not_shared(models)
        # The list's own watch ends with the list.
        for model, duplicate in zip(models, copy_model(models, memo), strict=True):
            watch_optimizers(model, duplicate)
        pipeline = copy.deepcopy(pipeline, memo)
        call.arguments["inplace"] = True
    for model in _models_of(pipeline):
        verb(model, *call.args[1:], **call.kwargs)
    return pipeline
