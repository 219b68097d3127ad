"""Python's operators on tensors, shapes and numbers, and its functions of numbers, as nodes."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from .. import _C
from .overloads import calculate, call
from .values import Builder, Type, Value, is_tensor, require, type_of

OPERATORS: dict[Any, Callable[..., Any]] = {}

_OF_SHAPES = {"add": "aten::add.t", "eq": "aten::eq.int_list", "ne": "aten::ne.int_list"}
_OF_INTEGERS = {"add": "+", "sub": "-", "mul": "*", "floor_divide": "/", "remainder": "%"}


def _operator(name: str, reflected: str | None, in_place: bool, builder: Builder, *a: Any) -> Any:
    if is_tensor(a[0]):
        return call(builder, name + "_" * in_place, *a)
    if is_tensor(a[-1]) and name == "div":
        return call(builder, "mul", call(builder, "reciprocal", a[1]), a[0])
    if is_tensor(a[-1]):
        require(reflected)
        return call(builder, str(reflected), *reversed(a))
    if name in _OF_SHAPES and Type.SHAPE in map(type_of, a):
        sizes = (p for p in a if type_of(p) is not Type.SHAPE)
        require(all(isinstance(p, tuple) and {*map(type_of, p)} <= {Type.INT} for p in sizes))
        return builder.add(_OF_SHAPES[name], a, Type.SHAPE if name == "add" else Type.BOOL)[0]
    if name in _OF_INTEGERS and {*map(type_of, a)} == {Type.INT}:
        return builder.add(_C.integer_op(_OF_INTEGERS[name]), a, Type.INT)[0]
    # TorchScript rounds these two otherwise, makes a float of any power, and raises no errors.
    require(name not in ("floor_divide", "remainder") and (name != "pow" or type(a[1]) is float))
    if name in ("div", "pow"):
        builder.check(
            calculate(builder, "aten::ne", a[1], 0)
            if name == "div"
            else calculate(builder, "aten::gt", a[0], 0),
            True,
        )
    return calculate(builder, "aten::" + name, *a)


# Python's name, torch's, and torch's for a tensor on the right alone.
for _python, _name, _reflected in (
    ("add", "add", "add"),
    ("sub", "sub", "rsub"),
    ("mul", "mul", "mul"),
    ("truediv", "div", None),
    ("floordiv", "floor_divide", None),
    ("mod", "remainder", None),
    ("pow", "pow", None),
    ("matmul", "matmul", None),
    ("and_", "bitwise_and", "bitwise_and"),
    ("or_", "bitwise_or", "bitwise_or"),
    ("eq", "eq", "eq"),
    ("ne", "ne", "ne"),
    ("lt", "lt", "gt"),
    ("le", "le", "ge"),
    ("gt", "gt", "lt"),
    ("ge", "ge", "le"),
    ("neg", "neg", None),
    ("invert", "bitwise_not", None),
):
    OPERATORS[getattr(operator, _python)] = functools.partial(_operator, _name, _reflected, False)
    if _python in ("add", "sub", "mul", "truediv", "floordiv"):
        _spelling = functools.partial(_operator, _name, _reflected, True)
        OPERATORS[getattr(operator, "i" + _python)] = _spelling


def _of_numbers(name: str, builder: Builder, *numbers: Any) -> Value:
    require(len({*map(type_of, numbers)}) == 1)  # `max(2, 1.0)` is an int
    if name == "aten::sqrt":
        builder.check(calculate(builder, "aten::ge", numbers[0], 0), True)
    return calculate(builder, name, *numbers)


for _function, _name in (
    (min, "prim::min"),
    (max, "prim::max"),
    (math.sqrt, "aten::sqrt"),
    (math.ceil, "aten::ceil"),
    (math.floor, "aten::floor"),
    (float, "aten::Float"),
):
    OPERATORS[_function] = functools.partial(_of_numbers, _name)
