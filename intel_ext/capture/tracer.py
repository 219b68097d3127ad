"""Runs a module's `forward` on stand-ins, and records an FX graph and the guards that it needs.

Children are inlined where they can be traced too, and are called as they are where not. Nodes have
the innermost module in `meta["module"]`, weakly. A `get_attr` node's tensor comes from
`meta["read"]()`, or faster, if they are there, from `meta["entries"]` (None for the root's
`__dict__`) and `meta["key"]`. A `call_module` node has the child in `meta["callee"]`.
"""

import functools
import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node

from .. import _C
from ..fusion.vocabulary import describe, is_bookkeeping
from . import bytecode, guesses, library
from .decline import Decline
from .guards import Guard
from .standins import is_constant, real_of
from .value import Value
from .world import World

# A loop on a shape is guessed to go on for ever.
_MOST_GUESSES = 256
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


@dataclass
class Trace:
    graph: Graph | None  # None if the module declined
    guards: list[Guard]
    refusal: str | None = None


def trace(
    module: nn.Module,
    signature: tuple[Any, ...],
    has_own_settings: Callable[[nn.Module], bool],
    may_guess: bool,
) -> Trace:
    """`signature` is that of `_C.signature`."""
    tracer = Tracer(module, has_own_settings, may_guess)
    try:
        return Trace(tracer.run(signature), tracer.guards)
    except Exception as error:
        return Trace(None, [guard for guard in tracer.guards if guard.structural], _reason(error))
    finally:
        # Stand-ins and the tracer refer to one another, and would keep the model alive.
        vars(tracer.world).clear()
        vars(tracer).clear()


def is_input(kind: object) -> bool:
    """Whether an argument of this kind is a placeholder, rather than a constant of the trace."""
    return kind in (_C.TENSOR, _C.NUMBER, _C.PAIR) or isinstance(kind, type)


def _reason(error: Exception) -> str:
    if isinstance(error, Decline):
        return str(error)
    return f"raised {type(error).__name__} while it was traced: {error}"


def _leaves(value: Any) -> list[Any]:
    if type(value) in (tuple, list, dict):
        items = value.values() if type(value) is dict else value
        return [value, *(leaf for item in items for leaf in _leaves(item))]
    return [value]


def _result_type(node: Node, args: Any) -> type | None:
    types = [a._type for a in _leaves(tuple(args)) if type(a) is Value]
    # Under `torch.jit.trace`, sizes are tensors.
    if node.target is operator.getitem and types == [torch.Size] and not torch._C._is_tracing():
        return torch.Size if type(args[1]) is slice else int
    if types == [torch.Tensor] and (node.target, *args[1:]) in (("size",), (getattr, "shape")):
        return torch.Size
    if types[:1] == [torch.Tensor] and describe(node) and not is_bookkeeping(node):
        return torch.Tensor
    return None


class Tracer:
    def __init__(
        self, root: nn.Module, has_own_settings: Callable[[nn.Module], bool], may_guess: bool
    ) -> None:
        self.graph = Graph()
        self.guards: list[Guard] = []
        self.unexplained_texts = 0  # values formatted, other than for an assertion's message
        self.world = World(self)
        self._root = root
        self._guesses_left = _MOST_GUESSES if may_guess else 0
        self._has_own_settings = has_own_settings
        self._stack: list[nn.Module] = []
        self._called: list[nn.Module] = []  # the children that are called rather than inlined
        self._unsettled: set[int] = set()  # the modules that those may have written to

    def run(self, signature: tuple[Any, ...]) -> Graph:
        def argument(kind: object) -> Any:
            if not is_input(kind):
                return kind
            node = self.graph.placeholder("input")
            node.meta["about_shapes"] = kind is _C.NUMBER
            if kind is _C.PAIR:
                items = [self.graph.call_function(operator.getitem, (node, i)) for i in (0, 1)]
                return tuple(Value(self, item, torch.Tensor, False) for item in items)
            known = kind if isinstance(kind, type) else torch.Tensor if kind is _C.TENSOR else None
            return Value(self, node, known, False)

        args = [argument(kind) for kind in signature if not isinstance(kind, tuple)]
        kwargs = {pair[0]: argument(pair[1]) for pair in signature if isinstance(pair, tuple)}
        self.graph.output(self._argument(self._inline(self._root, args, kwargs)))
        return self.graph

    def guard(self, guard: Guard) -> None:
        self.guards.append(guard)

    def take_guess(self) -> bool:
        """Whether another may be made."""
        self._guesses_left -= 1
        return self._guesses_left >= 0 and all(map(guesses.has_no_effect, self.graph.nodes))

    def _argument(self, value: Any) -> Any:
        if type(value) is Value:
            return value._node
        if is_constant(value):
            return value
        if type(value) in (tuple, list):
            return type(value)(map(self._argument, value))
        if type(value) is dict and all(map(is_constant, value)):
            return {key: self._argument(item) for key, item in value.items()}
        if type(value) is slice:
            return slice(*map(self._argument, (value.start, value.stop, value.step)))
        raise Decline("passes on something other than tensors and constants")

    def _node(self, op: str, target: Any, args: Any = (), kwargs: Any = None) -> Node:
        node = self.graph.create_node(
            op, target, self._argument(tuple(args)), self._argument(kwargs or {}), name="value"
        )
        node.meta["module"] = weakref.ref(self._stack[-1])
        return node

    def record(
        self, target: Any, args: Any, kwargs: Any = None, may_be_none: bool = False
    ) -> Value:
        op = "call_method" if isinstance(target, str) else "call_function"
        node = self._node(op, target, args, kwargs)
        if target in library.RECORDED:
            node.meta.update(rank=library.RECORDED[target], is_pure=True)
            return Value(self, node, torch.Tensor, False)
        return Value(self, node, _result_type(node, args), may_be_none)

    def read_tensor(self, entries: dict[Any, Any], key: Any, owner: object) -> Value:
        node = self._node("get_attr", "tensor")
        if owner is None:
            node.meta.update(entries=entries, key=key, read=functools.partial(entries.get, key))
        elif owner is self._root:
            read = functools.partial(getattr, weakref.proxy(owner), key)
            node.meta.update(entries=None, key=key, read=read)
        else:
            node.meta["read"] = lambda: vars(owner).get(key)  # its `__dict__` may be replaced
        return Value(self, node, torch.Tensor, False)

    def note_plain_read(self, owner: object, name: str) -> None:
        """Guards are checked before the block starts, so they miss what its children write."""
        if id(owner) in self._unsettled or (self._called and not isinstance(owner, nn.Module)):
            raise Decline(f"reads `.{name}` after calling a child that may have changed it")

    def note_global_read(self, name: str) -> None:
        if self._called:
            raise Decline(
                f"reads the global `{name}` after calling a child that may have changed it"
            )

    def guard_definition(self, function: FunctionType) -> None:
        definition = function.__code__, function.__defaults__, function.__kwdefaults__
        self.guard(Guard("items", function, None, definition, structural=True))

    def run_function(self, function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        code = function.__code__
        self.guard_definition(function)
        if (unwrap := library.UNWRAPPERS.get(code)) and (equal := unwrap(function, args, kwargs)):
            return self.run_function(equal[0], *equal[1], **kwargs)
        scan = bytecode.scan(code)
        if scan.refusal:
            raise Decline(scan.refusal)
        defaults = self.world.wrap(function.__defaults__, code.co_name)
        scope, closure = self.world.globals_of(function), self.world.closure_of(function)
        cells = dict(zip(code.co_freevars, closure, strict=True))
        for name in scan.compared_with:
            # Only these are never seen but through their one stand-in.
            other = real_of(cells[name].cell_contents if name in cells else scope[name])
            is_module_class = issubclass(type(other), type) and issubclass(other, nn.Module)
            if type(other) is not FunctionType and not is_module_class:
                raise Decline("compares objects with `is`")
        guarded = FunctionType(code, scope, code.co_name, defaults, closure)
        keywords = (function.__kwdefaults__ or {}).items()
        guarded.__kwdefaults__ = {name: self.world.wrap(value, name) for name, value in keywords}

        given_none = any(type(a) is Value and a._may_be_none for a in _leaves((args, kwargs)))
        called, last = len(self._called), self.graph._root.prev
        try:
            result = guarded(*args, **kwargs)
        finally:
            # The graph has no handlers, so they must have had nothing of it to catch.
            if scan.catches and self.graph._root.prev is not last:
                raise Decline("uses `try`")
        made_none = len(self._called) > called
        if (scan.tests_arguments and given_none) or (
            scan.tests_results and (given_none or made_none)
        ):
            raise Decline("tests whether the result of an untraced child is None")
        return result

    def _inline(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        state = vars(module)
        hooked = [name for name in _HOOKS if state[name]]
        for name in _HOOKS:
            expected = _C.NOT_EMPTY if name in hooked else _C.EMPTY
            self.guard(Guard("object", module, name, expected, structural=True))
        self.guard(Guard("object", module, "forward", state.get("forward", _C.ABSENT), True))
        if hooked:
            raise Decline("has hooks")

        self._stack.append(module)
        copies = self.world.checkpoint()
        try:
            result = self.world.instance(module).forward(*args, **kwargs)
        finally:
            self._stack.pop()
        self.world.check_copies(copies, after_untraced_call=bool(self._called))
        if self.unexplained_texts:
            raise Decline("makes text from a computed value")
        return result

    def _check_called_plainly(self, module: nn.Module) -> None:
        compiled = vars(module).get("_compiled_call_impl", _C.ABSENT)
        self.guard(Guard("object", module, "_compiled_call_impl", compiled, structural=True))
        if compiled not in (None, _C.ABSENT) or isinstance(module, torch.jit.ScriptModule):
            raise Decline("is compiled")
        if runner := vars(module).get("_call_impl"):
            self.guard(Guard("object", module, "_call_impl", runner, structural=True))
        if self._has_own_settings(module):
            raise Decline("was restored, or optimized with other settings")
        cls = type(module)
        if cls.__call__ is not nn.Module.__call__ or cls._call_impl is not nn.Module._call_impl:
            raise Decline("has its own `__call__`")

    def call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        last, guards, called = self.graph._root.prev, len(self.guards), len(self._called)
        copies, texts = self.world.checkpoint(), self.unexplained_texts
        try:
            self._check_called_plainly(module)
            return self._inline(module, args, kwargs)
        except Exception as error:
            reason = _reason(error)
        # The child could keep or change a list, or may have changed it just now.
        if any(type(a) in (list, dict) for arg in (*args, *kwargs.values()) for a in _leaves(arg)):
            raise Decline(f"passes a list or dict to a child that {reason}")
        if module in self._stack:
            raise Decline("calls itself")

        while self.graph._root.prev is not last:
            self.graph.erase_node(self.graph._root.prev)
        self.guards[guards:] = [guard for guard in self.guards[guards:] if guard.structural]
        del self._called[called:]
        self.world.roll_back(copies)
        self.unexplained_texts = texts

        node = self._node("call_module", "child", args, kwargs)
        node.meta.update(callee=module, left=f"it {reason}")
        self._called.append(module)
        # A child's code writes to itself, and a hook to the modules that registered it.
        self._unsettled.update(map(id, (*module.modules(), *self._stack)))
        return Value(self, node, None, True)
