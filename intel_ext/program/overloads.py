"""Which of an op's schemas a call from Python means, by the rules of torch's argument parser."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .values import Builder, Floats, NeedsPython, Type, Value, is_tensor, require, type_of

_NUMBERS = (Type.INT, Type.FLOAT, Type.BOOL)
_RESULTS = {
    "Tensor": Type.TENSOR,
    "List[Tensor]": Type.TENSORS,
    "List[int]": Type.SHAPE,
    "int": Type.INT,
    "float": Type.FLOAT,
    "bool": Type.BOOL,
}
_CONSTANTS = {
    "str": str,
    "ScalarType": torch.dtype,
    "Layout": torch.layout,
    "MemoryFormat": torch.memory_format,
}


@dataclass(frozen=True)
class _Parameter:
    name: str
    type: str
    is_optional: bool
    length: int | None  # of a list that one number may stand for
    is_keyword: bool
    default: tuple[Any, ...]  # empty if there is none

    def convert(self, value: Any) -> Any:
        kind, is_list = type_of(value), isinstance(value, tuple | list)
        if value is None:
            require(self.is_optional)
        elif self.type == "Tensor":
            require(kind is Type.TENSOR)
        elif self.type == "number":
            require(kind in _NUMBERS)
        elif self.type == "float" and type(value) is int:
            return float(value)
        elif self.type in ("int", "float", "bool"):
            require(kind is _RESULTS[self.type])
        elif self.type == "List[int]" and self.length and kind is Type.INT:
            return [value] * self.length
        elif self.type == "List[int]":
            require(kind is Type.SHAPE or (is_list and {*map(type_of, value)} <= {Type.INT}))
        elif self.type == "List[float]":
            require(is_list and {*map(type, value)} <= {int, float})
            return Floats(map(float, value))
        elif self.type == "List[Tensor]":
            require(kind is Type.TENSORS or (is_list and value and all(map(is_tensor, value))))
        elif self.type == "Device":
            require(isinstance(value, str | torch.device) and str(value) == "cpu")
            return torch.device("cpu")
        elif kind is Type.DTYPE:
            require(self.type == "ScalarType")
        else:
            require(type(value) is _CONSTANTS.get(self.type))
        return value


@dataclass(frozen=True)
class _Schema:
    name: str  # with its overload
    parameters: tuple[_Parameter, ...]
    results: tuple[Type, ...]

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        places = [p for p in self.parameters if not p.is_keyword and p.name not in kwargs]
        takes_sizes = len(places) == 1 and places[0].type == "List[int]"
        if takes_sizes and args and type_of(args[0]) is Type.INT:
            args = [args]  # as in `view(2, 3)`
        require(len(args) <= len(places) and set(kwargs) <= {p.name for p in self.parameters})
        given = {**kwargs, **{p.name: value for p, value in zip(places, args, strict=False)}}
        require(all(p.default or p.name in given for p in self.parameters))
        return [
            p.convert(given[p.name]) if p.name in given else p.default[0] for p in self.parameters
        ]


def _parameter(argument: Any) -> _Parameter:
    kind = str(argument.real_type).replace("SymInt", "int").replace("SymBool", "bool")
    is_optional = kind.startswith("Optional[")
    default = (
        Floats(argument.default_value or ()) if kind == "List[float]" else argument.default_value
    )
    return _Parameter(
        argument.name,
        kind[len("Optional[") : -1] if is_optional else kind,
        is_optional,
        argument.N,
        argument.kwarg_only,
        (default,) if argument.has_default_value() else (),
    )


@functools.cache
def _schemas(name: str, of_dispatcher: bool) -> list[_Schema]:
    found = []
    for schema in torch._C._jit_get_schemas_for_operator(name):
        full = name + (f".{schema.overload_name}" if schema.overload_name else "")
        results = [_RESULTS.get(str(result.type)) for result in schema.returns]
        if (
            torch._C._dispatch_has_kernel(full) == of_dispatcher
            and None not in results
            and not any(argument.is_out for argument in schema.arguments)
        ):
            parameters = tuple(map(_parameter, schema.arguments))
            found.append(_Schema(full, parameters, tuple(filter(None, results))))
    return found


def call(builder: Builder, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """The op of this name, in aten unless it says otherwise. Several results come as a tuple."""
    for schema in _schemas(name if "::" in name else f"aten::{name}", True):
        try:
            operands = schema.bind(args, kwargs)
        except NeedsPython:
            continue
        results = builder.add(schema.name, operands, *schema.results)
        return results[0] if len(results) == 1 else tuple(results)
    raise NeedsPython


def calculate(builder: Builder, name: str, *numbers: Any) -> Value:
    """TorchScript's op of this name for numbers of exactly these types."""
    types = [kind and kind.name.lower() for kind in map(type_of, numbers)]
    require({*types} <= {"int", "float"})
    for schema in _schemas(name, False):
        if [parameter.type for parameter in schema.parameters] == types:
            return builder.add(schema.name, numbers, *schema.results)[0]
    raise NeedsPython
