"""The interfaces of Hugging Face's diffusers."""

import functools
from typing import Any

from diffusers.configuration_utils import FrozenDict
from diffusers.utils import outputs, peft_utils

from ... import _C
from ..tracer.attributes import read_own
from ..tracer.bytecode import defined_by
from ..tracer.decline import Decline
from ..tracer.interfaces import Interfaces
from ..tracer.objects import InstanceStandIn
from ..tracer.world import World


def _read_setting(world: World, config: Any, name: str) -> Any:
    """A config holds each of its items as an attribute too."""
    if hasattr(FrozenDict, name):
        raise Decline(f"reads `.{name}` of a config")
    if (found := read_own(world, config, name)) is _C.ABSENT:
        raise AttributeError(name)
    return found


INTERFACES = Interfaces(
    instances={
        FrozenDict: lambda world, c: InstanceStandIn(c, functools.partial(_read_setting, world, c))
    },
    records=(outputs.BaseOutput,),
    tidy=defined_by(peft_utils, "apply_lora_scale"),
)
