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
    arguments   stand-ins for a call's arguments, and the stores to them
    library     the functions whose code is not traced
    calls       calls of all other functions, and of modules
"""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.fx import Graph

from ...fusion import Options
from ...ops.lowering import LowerLayers
from ..guards import Guard
from ..tracebacks import Line, users_line
from .calls import Caller
from .decline import Decline, Interrupted, declining
from .examples import Examples
from .interfaces import Interfaces
from .recording import Recording, TracedGlobals, computed_of, map_values
from .records import with_records_made


@dataclass(frozen=True)
class Call:
    signature: tuple[Any, ...]  # as `_C.take_apart` gives it
    values: tuple[Any, ...] | None  # likewise; without them, answers are assumed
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
    refused_at: Line | None = None


def trace(
    module: nn.Module, call: Call, options: Options, has_own_settings: Callable[[nn.Module], bool]
) -> Trace:
    examples = None if call.values is None else Examples(LowerLayers(options.policy()))
    recording = Recording(examples, call.may_check, call.is_jit_trace)
    caller = Caller(recording, module, has_own_settings, call.interfaces)
    try:
        args, kwargs = declining(lambda: caller.arguments.take(call.signature, call.values))
        result = caller.inline(module, args, kwargs)
        caller.arguments.commit()
        result = with_records_made(recording, result, caller.arguments.reals)
        recording.graph.output(map_values(lambda value: computed_of(value).node, result))
        return Trace(recording.graph, recording.guards, *recording.conditions())
    except Decline as decline:
        guards = [guard for guard in recording.guards if guard.structural]
        passed = traceback.walk_tb(decline.__traceback__)
        frames = [(f.f_code, line) for f, line in passed if type(f.f_globals) is TracedGlobals]
        return Trace(None, guards, *recording.conditions(), str(decline), users_line(frames))
    except Interrupted as interrupted:
        error: BaseException = interrupted.args[0]
    finally:
        # They and the stand-ins refer to one another, and would keep the model alive.
        for part in (caller.arguments, caller.world, caller, recording):
            vars(part).clear()
    raise error
