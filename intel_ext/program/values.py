"""What a program's registers hold, and the builder that makes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from .. import _C


class Type(Enum):
    """csrc/python/program.cpp knows an input's type by its letter."""

    TENSOR = "T"
    INT = "i"
    FLOAT = "f"
    BOOL = "b"
    SHAPE = "s"
    DTYPE = "d"
    TENSORS = "L"  # never an input


@dataclass(frozen=True)
class Value:
    register: int
    type: Type


class Floats(list[float]):
    """Any other list of constants is one of integers."""


class NeedsPython(Exception):
    """This call has no form as a program's nodes."""


_TYPES: dict[type, Type] = {int: Type.INT, float: Type.FLOAT, bool: Type.BOOL}


def type_of(argument: object) -> Type | None:
    """Of a value, or of a constant number."""
    return argument.type if isinstance(argument, Value) else _TYPES.get(type(argument))


def is_tensor(argument: object) -> bool:
    return type_of(argument) is Type.TENSOR


def require(condition: object) -> None:
    if not condition:
        raise NeedsPython


class Builder:
    def __init__(self) -> None:
        self.native = _C.Builder()

    def register(self, argument: Any) -> int:
        """Of a value, a constant, or a sequence of tensors, integers or floats."""
        if isinstance(argument, Value):
            return argument.register
        if isinstance(argument, tuple | list):
            if any(isinstance(item, Value) for item in argument):
                pack = _C.pack_op(is_tensor(argument[0]))
                return self.add(pack, argument, Type.SHAPE)[0].register
            if isinstance(argument, Floats):
                return self.native.floats(argument)
        items = argument if isinstance(argument, tuple | list) else [argument]
        require(all(-(2**63) <= item < 2**63 for item in items if type(item) is int))
        return self.native.literal(argument)

    def add(self, op: _C.Op | str, operands: Sequence[Any], *types: Type) -> list[Value]:
        """`op` may be the name of one of torch's, with its overload."""
        registers = [self.register(operand) for operand in operands]
        found = self.native.describe(op, registers) if isinstance(op, str) else op
        results = None if found is None else self.native.add(found, registers, len(types))
        if results is None:
            raise NeedsPython
        return list(map(Value, results, types))

    def unpack(self, sequence: Value, count: int) -> tuple[Value, ...]:
        item = Type.INT if sequence.type is Type.SHAPE else Type.TENSOR
        return tuple(self.add(_C.unpack_op(count), [sequence], *[item] * count))

    def check(self, value: Value, expected: bool | int) -> None:
        """Where it fails, Python makes the same calls."""
        self.add(_C.check_op(), [value, expected])

    def assume_rank(self, tensor: Any, rank: int) -> None:
        require(is_tensor(tensor))
        self.check(self.add("aten::dim", [tensor], Type.INT)[0], rank)
