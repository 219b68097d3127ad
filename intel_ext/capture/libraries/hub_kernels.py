"""Lets a trace see through the wrappers by which transformers can swap a function for a kernel
from its hub. They keep their state in a context variable, which no trace can follow.

We know them by their code, which we get by wrapping something of our own. If a release of
transformers makes them otherwise, attention blocks are merely not traced.
"""

import inspect
from functools import partial
from types import CodeType
from typing import Any

from torch import nn
from transformers import integrations

from ..tracer.decline import Decline
from ..tracer.interfaces import Unwrapper
from ..tracer.objects import real_of


def _plain_function(forward: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    return inspect.getclosurevars(forward).nonlocals["func"], args[1:]


def _plain_forward(plain: CodeType, forward: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    # These reads leave guards, so a later swap takes effect.
    for wrapper in args[0]._kernel_funcs.values():
        if real_of(wrapper.forward).__code__ != plain:
            raise Decline("uses a kernel from the hub")
    return forward.__wrapped__, args


def unwrappers() -> dict[CodeType, Unwrapper]:
    if not hasattr(integrations, "use_kernelized_func"):
        return {}

    def function() -> None: ...

    class Block(nn.Module):
        def forward(self) -> None: ...

    wrapper = integrations.use_kernel_forward_from_hub("probe")(function)
    if not isinstance(wrapper, nn.Module):
        return {}
    plain = type(wrapper).forward.__code__
    block = integrations.use_kernelized_func(wrapper)(Block)
    return {plain: _plain_function, block.forward.__code__: partial(_plain_forward, plain)}
