"""The interfaces of Hugging Face's transformers 5. Its wrappers of `forward` are traced as written.

If a release makes one of these otherwise, the models that use it are traced from further down.
"""

from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel, cache_utils
from transformers.utils import generic, import_utils, output_capturing

from ..tracer.bytecode import defined_by
from ..tracer.decline import Decline
from ..tracer.interfaces import Interfaces
from ..tracer.objects import StandIn, fields, real_of
from ..tracer.world import World
from . import attention, hub_kernels


def _is_tracing(world: World) -> StandIn:
    def answer(tensor: object = None) -> bool:
        if torch.cuda.is_initialized() or torch.xpu.is_initialized():
            raise Decline("asks whether a GPU's graph is being captured")
        return False

    return StandIn(import_utils.is_tracing, call=answer)


def _constant(function: Callable[..., bool]) -> tuple[object, Callable[[World], StandIn]]:
    """Of a function whose answer is settled for the process."""
    return function, lambda world: StandIn(function, call=function)


def _collector(world: World) -> StandIn:
    """The context variable by which hooks gather hidden states. A trace cannot set it."""
    recording = world.recording

    def enter(wanted: dict[str, Any]) -> tuple[bool, int]:
        if wanted:
            raise Decline("collects hidden states or attentions")
        token = recording.state.hooks_are_idle, recording.state.untraced_calls
        recording.state.hooks_are_idle = True
        return token

    def leave(token: tuple[bool, int]) -> None:
        recording.state.hooks_are_idle = token[0]
        if recording.state.untraced_calls != token[1]:
            raise Decline("calls an untraced child, whose hooks may collect for an outer model")

    return StandIn(_COLLECTOR, fields(_COLLECTOR, set=enter, reset=leave))


def _registry(world: World) -> StandIn:
    """What each class can collect, which is settled when a model is made."""

    def get(key: object, *default: object) -> dict[str, StandIn]:
        found = _REGISTRY.get(real_of(key), *default) or {}
        return {name: StandIn(recorder) for name, recorder in found.items()}

    return StandIn(_REGISTRY, fields(_REGISTRY, get=get))


_COLLECTOR: Any = getattr(output_capturing, "_active_collector", object())
_REGISTRY: Any = getattr(output_capturing, "_CAN_RECORD_REGISTRY", object())
# It only logs, and transformers leaves it out of traces too.
_PADDING_ADVICE = getattr(PreTrainedModel, "warn_if_padding_and_no_attention_mask", object())
_CACHES = ("Cache", "CacheLayerMixin", "LinearAttentionCacheLayerMixin")

INTERFACES = Interfaces(
    recorded=attention.RECORDED,
    unwrappers=attention.unwrappers() | hub_kernels.unwrappers(),
    opened=(generic.ModelOutput, *filter(None, (getattr(cache_utils, n, None) for n in _CACHES))),
    modelled=[
        (import_utils.is_tracing, _is_tracing),
        (_PADDING_ADVICE, lambda world: StandIn(_PADDING_ADVICE, call=lambda *args: None)),
        _constant(import_utils.is_torch_less_or_equal),
        _constant(import_utils.is_torch_greater_or_equal),
        (_COLLECTOR, _collector),
        (_REGISTRY, _registry),
    ],
    records=(generic.ModelOutput,),
    tidy=defined_by(output_capturing, "capture_outputs")
    | defined_by(generic, "merge_with_config_defaults"),
    idle_hooks=defined_by(output_capturing, "install_output_capuring_hook"),
)
