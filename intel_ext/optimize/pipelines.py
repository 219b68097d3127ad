"""The pipelines of transformers and diffusers, which hold models and are none themselves."""

import copy
import sys
from collections.abc import Callable
from inspect import BoundArguments
from typing import Any

from torch import nn

_CLASSES = (
    ("transformers.pipelines.base", "Pipeline"),
    ("diffusers.pipelines.pipeline_utils", "DiffusionPipeline"),
)


def is_pipeline(thing: object) -> bool:
    """Loads no library."""
    return any(
        isinstance(thing, getattr(sys.modules.get(home), name, ())) for home, name in _CLASSES
    )


def change_models(verb: Callable[..., nn.Module], call: BoundArguments) -> Any:
    """Makes `call` with each model in place of its pipeline, which is copied unless `inplace`."""
    pipeline, *rest = call.args
    held = {id(value): value for value in vars(pipeline).values() if isinstance(value, nn.Module)}
    changed: dict[int, Any] = {
        key: verb(model, *rest, **call.kwargs) for key, model in held.items()
    }
    if call.arguments.get("inplace"):
        return pipeline
    for key, model in held.items():  # a pipeline may hold these too
        for name in ("config", "generation_config"):
            if name in vars(model):
                changed[id(vars(model)[name])] = vars(changed[key])[name]
    return copy.deepcopy(pipeline, changed)
