"""The stand-in for a value that is known only when the block runs: usually a tensor."""

import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, cast

import torch
from torch.fx import Node

from .. import _C
from ..fusion.vocabulary import require, unpack
from . import bytecode, guesses
from .decline import Decline

if TYPE_CHECKING:
    from .tracer import Tracer

_READABLE = {"shape", "ndim", "dtype", "device", "T", "mT", "is_cuda", "is_cpu", "requires_grad"}


# What a value formats as: a character from Unicode's private area.
PLACEHOLDER_TEXT = "\ue000"


class Value:
    """Records what is done to it. Anything that would need its contents declines."""

    __slots__ = ("_may_be_none", "_node", "_tracer", "_type")
    _tracer: "Tracer"
    _node: Node
    _type: type | None  # where it is certain
    _may_be_none: bool

    def __init__(self, tracer: "Tracer", node: Node, known: type | None, may_be_none: bool) -> None:
        for name, value in zip(self.__slots__, (may_be_none, node, tracer, known), strict=True):
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if self._type in _C.HANDED_ON:
            if name not in _C.HANDED_ON[self._type]:
                raise Decline(f"reads `.{name}` of a {self._type.__name__}")
            return lambda *args, **kwargs: self._tracer.record(name, (self, *args), kwargs)
        if name in _READABLE:
            return self._tracer.record(getattr, (self, name))
        is_method = callable(getattr(torch.Tensor, name, None)) and name not in (
            "values",
            "indices",
        )
        if not is_method or name.startswith("_"):
            raise Decline(f"reads `.{name}` of a computed value")
        return lambda *args, **kwargs: self._tracer.record(name, (self, *args), kwargs)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise Decline(f"sets `.{name}` of a tensor")

    def __bool__(self) -> bool:
        outcome = bytecode.surviving_outcome(sys._getframe(1), self._node.target is operator.eq)
        if outcome is None:
            # Sizes are seldom equal to a constant or below one.
            usual = self._node.target not in (operator.eq, operator.lt, operator.le, operator.mod)
            return bool(self._guess(guesses.confirm_truth, usual, "branches on"))
        self._tracer.record(require, (self, outcome))
        return outcome

    def __iter__(self) -> Iterator["Value"]:
        count = bytecode.unpack_count(sys._getframe(1))
        if count is None:
            length = self._guess(guesses.confirm_length, 2, "loops over or star-unpacks")
            return iter([self[index] for index in range(length)])
        node = self._tracer.record(unpack, (self, count))._node
        known = torch.Size if self._type is torch.Size else None
        items = Value(self._tracer, node, known, self._may_be_none)
        return iter([items[index] for index in range(count)])

    def __len__(self) -> int:
        return self._guess(guesses.confirm_length, 2, "needs the length of")

    def _guess(self, confirm: Callable[..., None], usual: int, use: str) -> int:
        """For the code that called a special method."""
        if (
            confirm is guesses.confirm_length
            and (n := guesses.known_length(self._node)) is not None
        ):
            return n
        for check in self._node.users:
            if check.target is confirm:
                return cast(int, check.args[2])
        if not guesses.is_about_shapes(self._node) or not self._tracer.take_guess():
            raise Decline(f"{use} a tensor or its shape")
        site = guesses.site_of(sys._getframe(2))
        expected = guesses.guess(site, usual)
        self._tracer.record(confirm, (self, site, expected))
        return expected

    def __getitem__(self, index: object) -> "Value":
        return self._tracer.record(operator.getitem, (self, index), may_be_none=self._may_be_none)

    def __setitem__(self, index: object, value: object) -> None:
        self._tracer.record(operator.setitem, (self, index, value))

    def __format__(self, spec: str = "") -> str:
        self._tracer.unexplained_texts += 1
        return PLACEHOLDER_TEXT

    __str__ = __repr__ = __format__

    def _needs_contents(self, *args: object) -> NoReturn:
        raise Decline("needs the number of a computed value")

    __int__ = __float__ = __index__ = __contains__ = __round__ = _needs_contents
    __hash__ = _needs_contents


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Value]:
    def method(*operands: Any) -> Any:
        if reflected and function is operator.__add__ and type(operands[1]) is list:
            return NotImplemented  # so that `+=` extends the list itself
        tracer: Tracer = operands[0]._tracer
        return tracer.record(function, operands[::-1] if reflected else operands)

    return method


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():  # noqa: SIM905
    setattr(Value, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
    setattr(Value, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), reflected=True))
    setattr(Value, f"__i{_name}__", _operator(getattr(operator, f"__i{_name}__")))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "invert", "abs"):
    setattr(Value, f"__{_name}__", _operator(getattr(operator, _name)))
