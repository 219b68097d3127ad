"""The graph that a trace builds, with the guards and checks that make it right for later calls.

A question about a computed value is answered by its example. Its *kind* (dtype, device, rank and
class) follows from the kinds of the inputs and weights upstream, which are then guarded. Any other
answer leaves a *check* in the graph. A call whose check fails starts again, so no check may follow
a node that cannot be taken back.
"""

import dataclasses
import enum
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Graph, Node

from ... import _C
from ...fusion.facts import facts
from ...fusion.vocabulary import Kind, check, describe, is_native_op
from ..effects import Effects, effects_of
from ..guards import Guard
from .decline import Decline
from .examples import MISSING, Example, Examples

_CONSTANTS = (
    type(None), type(...), bool, int, float, complex, str, bytes, range,
    torch.dtype, torch.device, torch.memory_format, torch.layout, torch.finfo, torch.iinfo,
)  # fmt: skip
_MOST_CHECKS = 4096
# A loop on an assumption would never end.
_MOST_ASSUMPTIONS = 256

# The rank of these ops' results follows sizes.
_SQUEEZE = {"squeeze", "squeeze_copy", "cov", "corrcoef"}
# These take sizes or a list, and give the same kind whatever the sizes or the list's length are.
_TAKE_SIZES = set(
    """
    int float ceil floor sqrt getitem setitem unpack view reshape unflatten expand broadcast_to
    repeat tile narrow split chunk roll pad unfold fold topk interpolate cat stack zeros ones empty
    new_zeros new_ones new_empty new_full linspace layer_norm batch_norm conv1d conv2d conv3d
    avg_pool2d max_pool2d adaptive_avg_pool2d adaptive_max_pool2d scaled_dot_product_attention
    append_tokens
    """.split()  # noqa: SIM905
)
# For these it matters whether a number is an int or a float, but not what its value is.
_TAKE_NUMBERS = set(
    """
    add sub mul div truediv floordiv mod neg iadd isub imul itruediv ifloordiv full arange
    """.split()  # noqa: SIM905
)


def is_constant(value: Any) -> bool:
    if type(value) in (tuple, torch.Size, frozenset):
        return all(map(is_constant, value))
    if issubclass(type(value), enum.Enum):
        # Its own methods would run unwatched.
        own = [vars(cls) for cls in type(value).__mro__ if cls.__module__ != "enum"]
        code = (v for scope in own for v in scope.values() if type(v) in (FunctionType, property))
        return is_constant(value.value) and all(
            getattr(f, "__module__", "") == "enum" for f in code
        )
    return type(value) in _CONSTANTS


@dataclass(eq=False)
class Computed:
    """A node, and what is known of its value."""

    recording: "Recording"
    node: Node
    example: Example | None  # None after an untraced call, and after most random draws
    gives_tensor: bool = False  # for certain
    is_outside: bool = False  # it may share memory with an input or one of the model's tensors
    is_number: bool = False
    has_fixed_kind: bool = True
    rank: int | None = None  # of a tensor, or a shape's length, where that needs no example


def _has_fixed_kind(node: Node, name: str, operands: list[Computed]) -> bool:
    """Whether the kind of its result follows from those of the block's inputs and weights."""
    is_factory = is_native_op(node.target) and not any(o.gives_tensor for o in operands)
    if is_factory and node.kwargs.get("device") is None and torch._C._len_torch_function_stack():
        return False  # a default device may be set
    if name in _TAKE_SIZES:
        return all(operand.has_fixed_kind or operand.is_number for operand in operands)
    return name not in _SQUEEZE and all(
        operand.has_fixed_kind and (operand.gives_tensor or name in _TAKE_NUMBERS)
        for operand in operands
    )


class Value:
    """The base of the stand-ins for computed values."""

    __slots__ = ("_computed",)

    def __init__(self, computed: Computed) -> None:
        object.__setattr__(self, "_computed", computed)


def is_value(thing: object) -> bool:
    return issubclass(type(thing), Value)


def computed_of(value: object) -> Computed:
    computed: Computed = object.__getattribute__(value, "_computed")
    return computed


def map_values(function: Callable[[Any], Any], argument: Any) -> Any:
    if is_value(argument):
        return function(argument)
    if is_constant(argument):
        return argument
    if type(argument) in (tuple, list):
        return type(argument)(map_values(function, item) for item in argument)
    if type(argument) is dict and all(map(is_constant, argument)):
        return {key: map_values(function, item) for key, item in argument.items()}
    if type(argument) is slice:
        return slice(*map_values(function, (argument.start, argument.stop, argument.step)))
    raise Decline("passes on something other than tensors and constants")


class TracedGlobals(dict[str, Any]):
    """The globals of traced code, by which its frames are known. Python asks for each by `[]`."""

    def __init__(self, read: Callable[[str], Any], builtins: dict[str, Any]) -> None:
        super().__init__(__builtins__=builtins)
        self._read = read

    def __getitem__(self, name: str) -> Any:
        return self._read(name)


def traced_frames() -> list[tuple[CodeType, int]]:
    """With their lines, outermost first."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if type(frame.f_globals) is TracedGlobals:
            frames.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return frames[::-1]


@dataclass
class State:
    """What goes back to as it was, when a child turns out not to be traceable."""

    is_reversible: bool = True
    checks: int = 0
    untraced_calls: int = 0
    may_be_none: int = 0  # how many stand-ins were made for what may be None
    uncalled_methods: int = 0  # attributes of unknowns that were taken for methods
    has_hidden_constants: bool = False  # whether one was made for what may be a bool or a dtype
    hooks_are_idle: bool = False  # those of `Interfaces.idle_hooks`
    unexplained_texts: int = 0  # values formatted, other than for an assertion's message


@dataclass
class Mark:
    last: Node
    guards: int
    state: State


class Recording:
    def __init__(self, examples: Examples | None, may_check: bool, is_jit_trace: bool) -> None:
        """Without `examples`, answers are assumed. The graph is then fit only to be looked at."""
        self.graph = Graph()
        self.guards: list[Guard] = []
        self.state = State()
        self.modules: list[nn.Module] = []  # those being inlined
        self.is_jit_trace = is_jit_trace
        self.reads_kinds = self.missed_examples = False
        self.grad_mode: bool | None = None  # if it was asked for
        self._examples = examples
        self._may_check = may_check
        self._kind_is_guarded: set[Node] = set()
        self._assumed: dict[Any, list[Any]] = {}  # by place in the code: the answers left to try

    def guard(self, guard: Guard) -> None:
        self.guards.append(guard)

    def conditions(self) -> tuple[bool, bool, bool | None]:
        return self.reads_kinds, self.missed_examples, self.grad_mode

    def mark(self) -> Mark:
        return Mark(self.graph._root.prev, len(self.guards), dataclasses.replace(self.state))

    def roll_back(self, mark: Mark) -> None:
        while self.graph._root.prev is not mark.last:
            self.graph._root.prev.meta.clear()  # or it keeps a weight until it is collected
            self.graph.erase_node(self.graph._root.prev)
        self.guards[mark.guards :] = [g for g in self.guards[mark.guards :] if g.structural]
        self.state = dataclasses.replace(mark.state)

    def node(self, op: str, target: Any, args: Any = (), kwargs: Any = None) -> Node:
        args, kwargs = map_values(lambda v: computed_of(v).node, (tuple(args), kwargs or {}))
        node = self.graph.create_node(op, target, args, kwargs, name="value")
        if self.modules:
            known = facts(node)
            known.module, known.frames = weakref.ref(self.modules[-1]), traced_frames()
        return node

    def record(self, target: Any, args: Any, kwargs: Any, given: Effects | None = None) -> Computed:
        node = self.node(
            "call_method" if type(target) is str else "call_function", target, args, kwargs
        )
        name = target if type(target) is str else target.__name__
        if (effects := given or effects_of(node)) is None:
            raise Decline(f"calls `{name}`")
        operands: list[Computed] = []
        map_values(lambda value: operands.append(computed_of(value)), (tuple(args), kwargs))
        if effects.writes and not (args and is_value(args[0])):
            raise Decline(f"calls `{name}` on several tensors")
        written = operands[0] if effects.writes else None
        is_irreversible = effects.is_irreversible or (written is not None and written.is_outside)
        self.state.is_reversible &= not is_irreversible

        example = None
        if all(operand.example for operand in operands):
            example = self._example(node, (tuple(args), kwargs), operands, effects, is_irreversible)
        sources = [written] if written else [] if effects.is_fresh else operands
        return Computed(
            self,
            node,
            example,
            effects.gives_tensor,
            is_outside=any(source.is_outside for source in sources),
            has_fixed_kind=_has_fixed_kind(node, name, operands),
        )

    def _example(
        self,
        node: Node,
        arguments: Any,
        operands: list[Computed],
        effects: Effects,
        is_irreversible: bool,
    ) -> Example | None:
        if self._examples is None:
            return Example()
        args, kwargs = map_values(lambda value: computed_of(value).example, arguments)
        if not is_irreversible:
            return self._examples.later(node.target, args, kwargs)
        # No check can follow, so any tensor of the right kind will do.
        if node.target is F.scaled_dot_product_attention:
            kept = {name: value for name, value in kwargs.items() if name != "dropout_p"}
            return self._examples.later(node.target, args[:4], kept)
        call = describe(node)
        is_like_input = effects.writes or (call and call.kind is Kind.BATCH_NORM)
        if operands and (is_like_input or "dropout" in getattr(node.target, "__name__", "")):
            return self._examples.later("clone", (operands[0].example,), {})
        return None

    def example_of(self, computed: Computed) -> Any:
        """MISSING if there is none."""
        if computed.example is None or self._examples is None:
            self.missed_examples |= computed.example is not None
            return MISSING
        return self._examples.value_of(computed.example)

    def ask(
        self,
        value: Value,
        question: Callable[[Any], Any],
        guesses: Sequence[Any],
        of_kind: bool = False,
    ) -> Any:
        """`question(value)`, a constant. `guesses` are for a trace without examples."""
        computed = computed_of(value)
        is_static = of_kind and computed.has_fixed_kind
        if not is_static and not (self.state.is_reversible and self._may_check):
            raise Decline(
                "branches on a shape or a value after an effect that cannot be taken back"
                if self._may_check
                else "branches one way or another with each input"
            )
        if (example := self.example_of(computed)) is not MISSING:
            answer = question(example)
        elif self._examples is None and computed.example is not None:
            answer = self._assume(guesses)
        else:
            raise Decline("asks about the result of an untraced child or of a random draw")

        if is_static:
            self._guard_kinds(computed.node)
        else:
            arguments: Any = computed.node, question, answer
            self.node("call_function", check).args = arguments
            self.state.checks += 1
            if self.state.checks > (_MOST_CHECKS if self._examples else _MOST_ASSUMPTIONS):
                raise Decline("branches too often")
        return answer

    def _guard_kinds(self, node: Node) -> None:
        self.reads_kinds = True
        pending = [node]
        while pending:
            if (node := pending.pop()) not in self._kind_is_guarded:
                self._kind_is_guarded.add(node)
                pending += node.all_input_nodes
                if (known := facts(node)).read:
                    kind = _C.TensorKind(known.read())
                    self.guard(dataclasses.replace(known.guard, expected=kind, structural=True))

    def _assume(self, guesses: Sequence[Any]) -> Any:
        place = (*traced_frames()[-1:], tuple(guesses))
        left = self._assumed[place] = self._assumed.pop(place, list(guesses))
        return left[0]

    def revise_last_assumption(self) -> bool:
        """Returns whether there was another answer to try."""
        left = next(reversed(self._assumed.values()), [])
        if len(left) < 2:
            return False
        del left[0]
        return True
