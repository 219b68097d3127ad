"""What an object holds, and what a hook or another callable can get at."""

import dis
import functools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset
from torch.utils.hooks import RemovableHandle

from .. import _C

_ATOMS = {type(None), bool, int, float, complex, str, bytes}
_SEQUENCES = (list, tuple, set, frozenset, deque)
_CODE = (type, ModuleType, FunctionType, torch.ScriptMethod, torch.jit.ScriptFunction)


def are_same(old: Sequence[Any], new: Sequence[Any]) -> bool:
    return len(old) == len(new) and all(a is b for a, b in zip(old, new, strict=True))


def hook_tables(owner: object) -> dict[str, dict[Any, Any]]:
    """By attribute, the dicts in which a module, a tensor or an optimizer keeps hooks by id."""
    if isinstance(owner, Tensor):
        names: Iterable[str] = ("_backward_hooks", "_post_accumulate_grad_hooks")
    else:
        endings = ("_hooks", "_hooks_with_kwargs", "_hooks_always_called")
        names = [name for name in vars(owner) if name[:1] == "_" and name.endswith(endings)]
    return {name: table for name in names if isinstance(table := getattr(owner, name), dict)}


def plain_data(tensor: Tensor | None) -> Tensor | None:
    """Its elements, if they lie in ordinary memory, as those of a `Parameter` subclass do too."""
    with torch._C.DisableTorchFunction():
        data = tensor.data if isinstance(tensor, nn.Parameter) else tensor
    return data if _C.is_plain_tensor(data) else None


def slots(value: object) -> dict[MemberDescriptorType, Any]:
    """Those that are filled."""
    filled = {}
    for cls in type(value).__mro__:
        for slot in vars(cls).values() if "__slots__" in vars(cls) else ():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    filled[slot] = slot.__get__(value)
    return filled


def _is_closed(cls: type) -> bool:
    """Code, our plans, a trainer's data, and the insides of a queue or a logger."""
    home = str(cls.__module__)
    if issubclass(cls, nn.Module | SimpleNamespace) or home in ("argparse", "collections"):
        return False
    if issubclass(cls, _CODE) or home.startswith("intel_ext.capture"):
        return True
    if home.partition(".")[0] in sys.stdlib_module_names:
        # A class that `exec` or `make_dataclass` made only claims to be from there.
        return getattr(sys.modules.get(home), cls.__name__, None) is cls
    return DataLoader in cls.__mro__ or Dataset in cls.__mro__


def own_dict(value: object) -> dict[str, Any]:
    """Its `__dict__`, where that may hold a model's state."""
    if not type(value).__dictoffset__ or _is_closed(type(value)):
        return {}
    state: dict[str, Any] = object.__getattribute__(value, "__dict__")
    return state


def _attributes(value: object) -> dict[str, Any]:
    return own_dict(value) | {slot.__name__: item for slot, item in slots(value).items()}


def _items(value: Any) -> list[Any]:
    cls = type(value)
    if issubclass(cls, dict):
        return [*dict.keys(value), *dict.values(value)]
    if issubclass(cls, functools.partial):
        return [value.func, value.args, value.keywords]
    if cls in (MethodType, BuiltinFunctionType):
        return [value.__self__, getattr(value, "__func__", None)]
    if cls is CellType:
        with suppress(ValueError):  # it is empty
            return [value.cell_contents]
    return list(value) if issubclass(cls, _SEQUENCES) else []


def _walk(roots: Iterable[Any], children: Callable[[Any], Iterable[Any]]) -> list[Any]:
    found: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        if type(value) not in _ATOMS and id(value) not in found:
            found[id(value)] = value
            pending += children(value)
    return list(found.values())


def parts(root: object, but: Container[int] = ()) -> list[Any]:
    """`root` and all that its attributes hold, short of hooks and of the objects with those ids."""

    def children(value: Any) -> Iterator[Any]:
        attributes = _attributes(value)
        if issubclass(type(value), nn.Module | Optimizer):
            for name in hook_tables(value):
                del attributes[name]
        if issubclass(type(value), ScriptModule):  # its tensors lie in C++
            attributes |= value.named_parameters(recurse=False)
            attributes |= value.named_buffers(recurse=False)
        elif issubclass(type(value), Tensor) and value.is_leaf:
            attributes["grad"] = value.grad
        return (child for child in (*attributes.values(), *_items(value)) if id(child) not in but)

    return [] if id(root) in but else _walk([root], children)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of the functions that it defines too."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _instructions(constant)


@functools.lru_cache(maxsize=1024)
def names_used(code: CodeType, *operations: str) -> frozenset[str]:
    return frozenset(i.argval for i in _instructions(code) if i.opname in operations)


def globals_used(function: FunctionType) -> dict[str, Any]:
    """By name. Functions from other files are a library's, which knows no model of the user's."""
    scope = function.__globals__
    if str(scope.get("__name__")).startswith("intel_ext."):  # we only keep watch on models
        return {}
    used = {}
    for name in names_used(function.__code__, "LOAD_GLOBAL"):
        with suppress(KeyError):
            value = scope[name]
            if type(value) is not FunctionType or value.__module__ == scope.get("__name__"):
                used[name] = value
    return used


def weak_target(value: Any) -> Any:
    """What a weak reference or proxy refers to; None for anything else."""
    if type(value) in weakref.ProxyTypes:
        with suppress(ReferenceError):
            return value.__repr__.__self__
    return value() if issubclass(type(value), weakref.ref) else None


def within_reach(roots: list[Any], stop: Container[int] = ()) -> list[Any]:
    """What calls of `roots` may use. The search ends at the objects with those ids.

    A hook's owner often holds the model too, and does not touch it. So only the attributes that the
    code names are followed.
    """
    names: set[str] = set()
    called = set(map(id, roots))

    def children(value: Any) -> list[Any]:
        cls = type(value)
        if id(value) in stop or cls is RemovableHandle:
            return []
        if cls is FunctionType:
            names.update(names_used(value.__code__, "LOAD_ATTR", "LOAD_METHOD"))
            defaults = value.__defaults__, value.__kwdefaults__
            return [*(value.__closure__ or ()), *defaults, *globals_used(value).values()]
        if cls is property:
            return [value.fget]
        scopes = [_attributes(value)]
        if scopes[0]:
            scopes += map(vars, cls.__mro__)
        if issubclass(cls, nn.Module):
            # A script module's are no dicts.
            scopes += (dict(s.items()) for s in (value._modules, value._parameters, value._buffers))
        entry = "forward" if issubclass(cls, nn.Module) else "__call__"
        wanted = names | {entry} if id(value) in called else names
        named = [scope[name] for scope in scopes for name in wanted & scope.keys()]
        wrapped = value.__wrapped__ if hasattr(cls, "cache_info") else None  # by `lru_cache`
        return [*named, *_items(value), weak_target(value), wrapped]

    while True:
        known = len(names)
        found = _walk(roots, children)
        if len(names) == known:
            return found
