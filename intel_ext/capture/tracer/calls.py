"""Calls in traced code: of a function, whose own code runs on stand-ins, and of a module."""

import abc
import builtins
import enum
import functools
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from ... import _C
from ...fusion.facts import facts
from ...inspection.reach import within_reach
from ..guards import Guard
from . import attributes, bytecode, library, stock
from .arguments import Arguments, refill
from .decline import Decline, Raised, declining, name_of
from .interfaces import Interfaces
from .objects import InstanceStandIn, Opened, StandIn, fields, real_of
from .recording import (
    Computed,
    Mark,
    Recording,
    TracedGlobals,
    Value,
    computed_of,
    is_constant,
    is_value,
)
from .records import make_record
from .values import Unknown, may_be_none
from .world import World

_MUTABLE = (list, dict, OrderedDict)
_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_HOOKS = (*_FORWARD_HOOKS, "_backward_hooks", "_backward_pre_hooks")
_MODULES_CALL = {"__call__": nn.Module._wrapped_call_impl, "_call_impl": nn.Module._call_impl}
# A function with this attribute may take the place of `nn.Module.__call__`: it adds nothing to a
# child's call.
PASSES_CALLS_ON = "_intel_ext_passes_calls_on"
# A forward pre-hook of ours is its own attribute of this name. A user's wrapper may have copied the
# attribute, and is not. It changes no result: a runner calls it first, and a trace leaves it out.
OUR_HOOK = "_intel_ext_hook"


def is_our_hook(hook: object) -> bool:
    return type(hook) is FunctionType and getattr(hook, OUR_HOOK, None) is hook


def _leaves(value: Any) -> list[Any]:
    """With the containers on the way to them."""
    if type(value) in (tuple, *_MUTABLE):
        items = value.values() if issubclass(type(value), dict) else value
        return [value, *(leaf for item in items for leaf in _leaves(item))]
    return [value]


def _passed(args: Any, kwargs: Any) -> list[Any]:
    return [leaf for argument in (*args, *kwargs.values()) for leaf in _leaves(argument)]


def _may_be_none(value: Any) -> bool:
    return is_value(value) and facts(computed_of(value).node).may_be_none


def _is_opaque(value: Any) -> bool:
    """As an iterator or a closure is, which may hold any stand-in."""
    cls = type(value)
    return not (cls in (tuple, *_MUTABLE) or issubclass(cls, StandIn | Value) or is_constant(value))


def _make_error(cls: type[Exception], /, *message: Any) -> Exception:
    if not is_constant(message):
        raise Raised(f"makes a {cls.__name__} of something other than constants")
    return cls(*message)


def _check_compared(scan: bytecode.Scan, read: Callable[[str], Any]) -> None:
    """What follows an `is` must be something that no other stand-in may be for."""
    for first, *rest in scan.compared_with:
        other = functools.reduce(getattr, rest, read(first))
        cls, real = type(other), real_of(other)
        if other is None or issubclass(cls, bool | enum.Enum | type | torch.dtype | torch.layout):
            continue
        is_class = issubclass(type(real), type) and not issubclass(real, nn.Module | torch.Tensor)
        if real is other or type(real) is MethodType or (is_class and scan.reads_classes):
            raise Decline("compares objects with `is`")


class Caller:
    def __init__(
        self,
        recording: Recording,
        root: nn.Module,
        has_own_settings: Callable[[nn.Module], bool],
        interfaces: Interfaces,
    ) -> None:
        self._recording, self._root = recording, root
        self.world = World(recording, root, self._stand_in_for)
        self.arguments = Arguments(self.world, interfaces.records)
        self._has_own_settings = has_own_settings
        self._interfaces = interfaces
        self._run_later: list[bytecode.Scan] = []  # the innermost module's generators and closures

    def _stand_in_for(self, value: Any) -> Any:
        world, cls = self.world, type(value)
        read = functools.partial(attributes.read_attribute, world, value)
        if issubclass(cls, nn.Module):
            return InstanceStandIn(value, read, functools.partial(self._call_module, value))
        for modelled, make in self._interfaces.modelled:
            if value is modelled:
                return make(world)
        if self.arguments.reals and issubclass(cls, self._interfaces.opened):
            return None  # it may be an argument too
        if model := self._interfaces.instances.get(cls):
            return model(world, value)
        if not callable(value):
            return InstanceStandIn(value, read) if attributes.is_plain_class(cls) else None
        is_python = type(stock.class_attribute(cls.__mro__, "__call__")) is FunctionType
        if is_python and attributes.is_plain_class(cls):
            return InstanceStandIn(value, read, functools.partial(self._call_object, value))
        if (known := library.stand_in_for(world, value, self._interfaces)) is not None:
            return known
        if cls is FunctionType:
            read = functools.partial(self._read_of_function, value)
            return StandIn(value, read, functools.partial(self._call_function, value))
        if cls is MethodType:
            return StandIn(
                value,
                call=functools.partial(self._call_bound, value.__func__, (value.__self__,), {}),
            )
        if cls is functools.partial:
            return StandIn(
                value,
                call=functools.partial(self._call_bound, value.func, value.args, value.keywords),
            )
        for base in self._interfaces.records if issubclass(cls, type) else ():
            if base in value.__mro__:
                return StandIn(value, call=functools.partial(make_record, world, value, base))
        if issubclass(cls, enum.EnumMeta):
            return StandIn(value, lambda name: world.wrap(getattr(value, name), name))
        if cls is type and issubclass(value, Exception) and value.__module__ == "builtins":
            return StandIn(value, call=functools.partial(_make_error, value))
        if cls in (type, abc.ABCMeta) and value.__module__ != "builtins":
            return StandIn(value, functools.partial(attributes.from_class, world, value))
        return StandIn(value)

    # Functions

    def _read_of_function(self, function: FunctionType, name: str) -> Any:
        if name == "__code__":
            stock.guard_definition(self._recording, function)
            code = function.__code__
            return StandIn(code, fields(code, co_varnames=code.co_varnames))
        kind = StandIn(FunctionType, fields(FunctionType, __name__=FunctionType.__name__))
        names = {"__name__": function.__name__, "__module__": function.__module__}
        return fields(function, **names, __class__=kind)(name)

    def _call_object(self, instance: object, /, *args: Any, **kwargs: Any) -> Any:
        attributes.class_of(self.world, instance)
        return attributes.from_class(self.world, type(instance), "__call__", instance)(
            *args, **kwargs
        )

    def _call_bound(
        self, function: Any, bound: Any, keywords: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        name = name_of(function)
        function, bound, keywords = (
            self.world.wrap(part, name) for part in (function, bound, keywords)
        )
        return function(*bound, *args, **{**keywords, **kwargs})

    def _read_global(self, scope: dict[str, Any], name: str) -> Any:
        if name not in scope:
            self._recording.guard(Guard("dict", scope, name, _C.ABSENT))
            scope = vars(builtins)
        elif is_constant(scope[name]):
            self.world.note_read(scope, name)
        return self.world.read_entry(scope, name)

    def _import(self, package: str | None, name: str, *rest: Any) -> Any:
        """Only what is loaded already."""
        *_, taken, level = rest
        if level:
            name = ".".join(filter(None, ((package or "").rsplit(".", level - 1)[0], name)))
        if name not in sys.modules:
            raise Decline("imports a module")
        return self.world.read_entry(sys.modules, name if taken else name.partition(".")[0])

    def _call_function(self, function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        recording, world, code = self._recording, self.world, function.__code__
        stock.guard_definition(recording, function)
        unwrap = self._interfaces.unwrappers.get(code)
        if unwrap and (equal := unwrap(function, args, kwargs)):
            return self._call_function(equal[0], *equal[1], **kwargs)
        scan = bytecode.scan(code, code in self._interfaces.tidy)
        if scan.tests_constants and recording.is_jit_trace:
            raise Decline("compares objects with `is`")

        home = function.__globals__
        load = functools.partial(self._import, home.get("__package__"))
        scope = TracedGlobals(functools.partial(self._read_global, home), {"__import__": load})
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        cells = {name: world.copy_cell(cell, name) for name, cell in cells.items()}
        _check_compared(scan, lambda n: cells[n].cell_contents if n in cells else scope[n])
        defaults = world.wrap(function.__defaults__, code.co_name)
        guarded = FunctionType(code, scope, code.co_name, defaults, tuple(cells.values()))
        if keywords := function.__kwdefaults__:
            guarded.__kwdefaults__ = {name: world.read_entry(keywords, name) for name in keywords}

        named = dict(zip(code.co_varnames[: code.co_argcount], args, strict=False)) | kwargs
        if any(_may_be_none(named.get(name)) for name in scan.tested_arguments):
            raise Decline("tests whether the result of an untraced child is None")
        if (
            scan.tests_results
            and recording.state.may_be_none
            and any(_may_be_none(leaf) or _is_opaque(leaf) for leaf in _leaves((args, kwargs)))
        ):
            raise Decline("tests whether the result of an untraced child is None")
        if scan.runs_later:
            self._run_later.append(scan)
        before = recording.mark()
        try:
            result = guarded(*args, **kwargs)
            if recording.state.uncalled_methods > before.state.uncalled_methods:
                raise Decline("reads an attribute of the result of an untraced child")
            return result
        finally:
            # The graph has no handlers, so they must have had nothing of it to catch.
            node = before.last.next
            while scan.tried_lines and node.op != "root":
                if any(c is code and line in scan.tried_lines for c, line in facts(node).frames):
                    raise Decline("uses `try`")
                node = node.next
            self._check_tests(scan, before)

    def _check_tests(self, scan: bytecode.Scan, before: Mark) -> None:
        """That no `is` in this code can have met a stand-in that may be for a constant."""
        state = self._recording.state
        if scan.tests_constants and state.has_hidden_constants:
            raise Decline("compares objects with `is`")
        if scan.tests_results and state.may_be_none > before.state.may_be_none:
            raise Decline("tests whether the result of an untraced child is None")

    # Modules

    def inline(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Traces its `forward`. If that declines, only some guards are left of the attempt."""
        recording, world = self._recording, self.world
        before, copies, outer = recording.mark(), world.count_copies(), self._run_later
        containers = [(c, c.copy()) for c in _passed(args, kwargs) if type(c) in _MUTABLE]

        restore_arguments = self.arguments.snapshot()

        def undo() -> None:
            recording.roll_back(before)
            world.forget_copies(copies)
            restore_arguments()
            for container, contents in containers:
                refill(container, contents)

        def attempt() -> Any:
            undo()
            self._run_later = []
            result = attributes.read_attribute(world, module, "forward")(*args, **kwargs)
            world.check_copies(copies, _leaves(result))
            if recording.state.unexplained_texts > before.state.unexplained_texts:
                raise Decline("makes text from a computed value")
            for scan in self._run_later:
                self._check_tests(scan, before)
            return result

        self._check_has_no_hooks(module)
        recording.modules.append(module)
        try:
            while True:
                try:
                    return declining(attempt)
                except Raised:
                    if not recording.revise_last_assumption():
                        raise
        except Decline:
            undo()
            raise
        finally:
            recording.modules.pop()
            self._run_later = outer

    def _check_has_no_hooks(self, module: nn.Module) -> None:
        state = vars(module)
        for name in _HOOKS:
            expected = _C.NOT_EMPTY if state[name] else _C.EMPTY
            self._recording.guard(Guard("object", module, name, expected, structural=True))
        self._recording.guard(
            Guard("object", module, "forward", state.get("forward", _C.ABSENT), True)
        )
        hooks, earlier = state["_forward_hooks"], state["_forward_pre_hooks"]
        for some in filter(None, (hooks, earlier)):
            self._recording.guard(Guard("items", some, None, tuple(some), structural=True))
        if hooks and self._recording.state.hooks_are_idle:
            idle = self._interfaces.idle_hooks
            hooks = [
                h for h in hooks.values() if type(h) is not FunctionType or h.__code__ not in idle
            ]
        if hooks or not all(map(is_our_hook, earlier.values())) or any(map(state.get, _HOOKS[2:])):
            raise Decline("has hooks")

    def _check_called_plainly(self, module: nn.Module) -> None:
        self.world.note_read(module, "forward")
        state = vars(module)
        for name in ("_compiled_call_impl", "_call_impl"):
            self._recording.guard(Guard("object", module, name, state.get(name, _C.ABSENT), True))
        if state.get("_compiled_call_impl") is not None or isinstance(
            module, torch.jit.ScriptModule
        ):
            raise Decline("is compiled")
        if self._has_own_settings(module):
            raise Decline("was restored, or optimized with other settings")
        for name, usual in _MODULES_CALL.items():
            found = attributes.look_up(self.world, type(module), name, structural=True)
            if not (found is usual and stock.is_torchs(found)) and not hasattr(
                found, PASSES_CALLS_ON
            ):
                raise Decline("has its own `__call__`")

    def _call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        recording = self._recording
        try:
            self._check_called_plainly(module)
            return self.inline(module, args, kwargs)
        except Decline as decline:
            reason = str(decline)
        # The child could keep or change a list.
        if any(type(a) in _MUTABLE for a in _passed(args, kwargs)):
            raise Decline(f"passes a list or dict to a child that {reason}")
        if any(module is outer for outer in recording.modules):
            raise Decline("calls itself")
        self._note_what_it_may_change(module)

        if any(type(a) is Opened for a in _passed(args, kwargs)):
            raise Decline(f"calls a {type(module).__name__} that {reason}")
        self.arguments.commit()
        node = recording.node("call_module", "child", args, kwargs)
        facts(node).callee, facts(node).left = module, f"it {reason}"
        recording.state.is_reversible = False
        recording.state.untraced_calls += 1
        return may_be_none(Unknown(Computed(recording, node, None, is_outside=True)))

    def _note_what_it_may_change(self, child: nn.Module) -> None:
        """Its code and hooks may write to any module that they can get at, unseen by the guards."""
        own = {id(module): module for module in child.modules()}
        code: list[Any] = [
            m
            for m in own.values()
            if not stock.is_torchs(inspect.getattr_static(type(m), "forward", None))
            or "forward" in vars(m)
        ]
        for module in own.values():
            for name in _FORWARD_HOOKS:
                hooks = vars(module).get(name, {})
                self._recording.guard(Guard("items", hooks, None, tuple(hooks), structural=True))
                code += hooks.values()
        reached = {id(found) for found in within_reach(code)} - own.keys()
        for module in self._root.modules():
            if id(module) in reached:
                raise Decline(f"calls a child that may change a {type(module).__name__} outside it")
        self.world.unsettled |= own.keys() | reached
