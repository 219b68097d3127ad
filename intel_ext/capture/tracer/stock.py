"""Guards that torch's own functions and methods are what their names say.

Fusion takes `F.relu` for a ReLU, and never calls it. That is wrong once it, or anything that it
calls, has been patched.
"""

import inspect
import os
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from ... import _C
from ..guards import Guard
from . import bytecode
from .decline import Decline
from .recording import Recording

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


def is_torchs(function: Any) -> bool:
    """Whether it is native, or its code lies in torch's folder."""
    return type(function) is not FunctionType or function.__code__.co_filename.startswith(
        _TORCH_FOLDER
    )


_METHODS = {
    name: method
    for name in dir(torch.Tensor)
    if inspect.isroutine(method := inspect.getattr_static(torch.Tensor, name, None))
    and callable(method)
    and is_torchs(method)
}
# The functions that are fused, and that torch writes as a formula, with the methods in it.
_FORMULAS = {"softsign": ("abs", "__add__", "__truediv__")}


def is_method(name: str) -> bool:
    return name in _METHODS


def class_attribute(classes: tuple[type, ...], name: str) -> Any:
    return next((vars(cls)[name] for cls in classes if name in vars(cls)), _C.ABSENT)


def guard_method(recording: Recording, name: str) -> None:
    for cls in (torch.Tensor, nn.Parameter):
        method = class_attribute(cls.__mro__, name)
        recording.guard(Guard("class", cls, name, method, structural=True))
        if method is not _METHODS.get(name, _C.ABSENT):
            raise Decline(f"calls `Tensor.{name}`, which has been patched")


def guard_definition(recording: Recording, function: FunctionType) -> None:
    definition = function.__code__, function.__defaults__, function.__kwdefaults__
    recording.guard(Guard("items", function, None, definition, structural=True))


def guard_function(recording: Recording, function: FunctionType) -> None:
    """For one of torch's wrappers in Python: the ops of `torch` and the methods that it calls."""
    guard_definition(recording, function)
    if function.__name__ in function.__code__.co_names and is_method(function.__name__):
        guard_method(recording, function.__name__)
    for name in _FORMULAS.get(function.__name__, ()):
        guard_method(recording, name)
    for cell in function.__closure__ or ():
        if type(cell.cell_contents) is FunctionType:
            guard_function(recording, cell.cell_contents)
    for path in bytecode.global_paths(function.__code__):
        found: Any = function.__globals__.get(path[0])
        for name in path[1:] if path[0] == "torch" else ():
            if not isinstance(found, ModuleType):
                break
            scope, found = vars(found), vars(found).get(name, _C.ABSENT)
            recording.guard(Guard("dict", scope, name, found, structural=True))
            is_renamed = type(found) is BuiltinFunctionType and found.__name__ != name
            is_op = hasattr(torch._C._VariableFunctions, name) or hasattr(torch._C._nn, name)
            is_object = type(found) not in (BuiltinFunctionType, FunctionType, type, ModuleType)
            if is_op and (is_renamed or not is_torchs(found) or (is_object and callable(found))):
                raise Decline(f"calls `{'.'.join(path)}`, which has been patched")
