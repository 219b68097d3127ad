"""Runs a module's `forward` on stand-ins, and records an FX graph and the guards that it needs.

Children are inlined where they can be traced too, and are called as they are where not. Whatever is
not modelled declines. Each file uses only those above it:

    decline     how the tracer gives up
    interfaces  what it may be told about a library
    bytecode    what a function does that running it would not reveal
    examples    each node's real value, computed when a question needs it
    recording   the graph, its guards and its checks
    stock       guards against patches of torch
    values      stand-ins for tensors, sizes, shapes and unknowns
    objects     stand-ins for modules, other objects and functions
    world       the data that traced code reads
    attributes  Python's lookup of an attribute
    records     a library's dataclasses of results
    library     the functions whose code is not traced
    calls       calls of all other functions, and of modules
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.fx import Graph

from ... import _C
from ...fusion import Options
from ...ops.lowering import LowerLayers
from ..guards import Guard
from .calls import Caller
from .decline import Decline, Interrupted
from .examples import Example, Examples
from .interfaces import Interfaces
from .recording import Computed, Recording, computed_of, map_values
from .records import with_records_made
from .values import HandedOn, Size, Tensor


@dataclass(frozen=True)
class Call:
    signature: tuple[Any, ...]  # as `_C.signature` gives it
    values: tuple[Any, ...] | None  # one for each of its entries; without them, answers are assumed
    is_jit_trace: bool = False
    may_check: bool = True
    interfaces: Interfaces = field(default_factory=Interfaces)


@dataclass
class Trace:
    graph: Graph | None  # None if the module declined
    guards: list[Guard]
    reads_kinds: bool  # whether it holds only for inputs of the call's kinds
    is_assumed: bool  # whether it needed the inputs that it was not given
    grad_mode: bool | None  # the one that it holds for, unless it holds for both
    refusal: str | None = None


def is_input(kind: object) -> bool:
    """Whether an argument of this kind is a placeholder, rather than a constant of the trace."""
    return kind in (_C.TENSOR, _C.NUMBER, _C.PAIR) or isinstance(kind, type)


def _argument(recording: Recording, kind: Any, value: Any, interfaces: Interfaces) -> Any:
    if not is_input(kind):
        return kind
    node = recording.node("placeholder", "input")
    if kind is _C.NUMBER:
        node.meta["example_value"] = value
        return Size(Computed(recording, node, Example(value)))
    if isinstance(kind, type):
        node.meta.update({"class": kind, "methods": interfaces.handed_on[kind]})
        return HandedOn(Computed(recording, node, None))
    if kind is _C.TENSOR:
        return Tensor(Computed(recording, node, Example(value), True, is_outside=True))
    items = [recording.graph.call_function(operator.getitem, (node, i)) for i in (0, 1)]
    return tuple(
        Tensor(Computed(recording, item, Example(value and value[i]), True, is_outside=True))
        for i, item in enumerate(items)
    )


def trace(
    module: nn.Module, call: Call, options: Options, has_own_settings: Callable[[nn.Module], bool]
) -> Trace:
    for kind in (entry[1] if isinstance(entry, tuple) else entry for entry in call.signature):
        # A signature has such a class as soon as its library is loaded.
        if isinstance(kind, type) and kind not in call.interfaces.handed_on:
            return Trace(None, [], False, False, None, f"takes a {kind.__name__}")
    examples = None if call.values is None else Examples(LowerLayers(options.policy()))
    recording = Recording(examples, call.may_check, call.is_jit_trace)
    caller = Caller(recording, module, has_own_settings, call.interfaces)
    args, kwargs = [], {}
    for kind, value in zip(
        call.signature, call.values or [None] * len(call.signature), strict=True
    ):
        if isinstance(kind, tuple):
            kwargs[kind[0]] = _argument(recording, kind[1], value, call.interfaces)
        else:
            args.append(_argument(recording, kind, value, call.interfaces))
    try:
        result = with_records_made(recording, caller.inline(module, args, kwargs))
        recording.graph.output(map_values(lambda value: computed_of(value).node, result))
        return Trace(recording.graph, recording.guards, *recording.conditions())
    except Decline as decline:
        guards = [guard for guard in recording.guards if guard.structural]
        return Trace(None, guards, *recording.conditions(), str(decline))
    except Interrupted as interrupted:
        error: BaseException = interrupted.args[0]
    finally:
        # They and the stand-ins refer to one another, and would keep the model alive.
        for part in (caller.world, caller, recording):
            vars(part).clear()
    raise error
