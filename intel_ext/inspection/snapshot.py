"""The state of a model, and of what its hooks fill, to be put back after a call."""

import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit._script import RecursiveScriptModule

from .. import _C
from .reach import (
    are_same,
    hook_tables,
    names_used,
    own_dict,
    parts,
    plain_data,
    slots,
    within_reach,
)

# Larger tensors are saved only once an op is about to write to them, or the weights would be held
# twice. Some small ones, such as a norm's statistics, are written to by ops that do not say so.
_SAVED_AT_ONCE = 1 << 20  # bytes

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes

Undo = Callable[[], object]


def _keep_entries(entries: dict[Any, Any]) -> Undo:
    before = dict(entries.items())

    def undo() -> None:
        if not are_same([*before, *before.values()], [*entries, *entries.values()]):
            # Never emptied, since other threads may be reading it.
            for key in entries.keys() - before.keys():
                del entries[key]
            for key, value in before.items():
                entries[key] = value
                if isinstance(entries, OrderedDict):  # the order of hooks, or of a cache's use
                    entries.move_to_end(key)

    return undo


def _keep_items(container: Any) -> Undo:
    before = list(container)

    def undo() -> None:
        if not are_same(before, list(container)):
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(before)

    return undo


def _keep(get: Callable[[], Any], put: Callable[[Any], object]) -> Undo:
    before = get()
    return lambda: put(before)


def _keep_attribute(owner: object, name: str) -> Undo:
    return _keep(lambda: getattr(owner, name), lambda value: setattr(owner, name, value))


def _keep_globals(function: FunctionType) -> Undo:
    scope, names = function.__globals__, names_used(function.__code__, "STORE_GLOBAL")
    return _keep(lambda: {name: scope[name] for name in names & scope.keys()}, scope.update)


def _keep_contents(data: Tensor) -> Undo:
    if data.is_floating_point() and not data.is_neg():  # NaNs are unequal, and float4 has no ops
        data = data.view(_INTEGERS[data.element_size()])
    before = data.clone()

    def undo() -> None:
        # A write, even of equal values, would drop a packed copy.
        if not torch.equal(data, before):
            once = tuple(slice(None if step else 1) for step in data.stride())  # if it is expanded
            with torch.inference_mode(data.is_inference()):
                data[once] = before[once]

    return undo


def _keep_tensor(tensor: Tensor, data: Tensor) -> Undo:
    """All but its elements."""
    version = None if tensor.is_inference() else tensor._version
    gradient, learns = tensor.grad if tensor.is_leaf else None, tensor.requires_grad

    def undo() -> None:
        if _C.address_of(tensor) != _C.address_of(data) or _geometry(tensor) != _geometry(data):
            tensor.data = data
        if tensor.is_leaf and (tensor.grad is not gradient or tensor.requires_grad != learns):
            tensor.requires_grad_(learns).grad = gradient
        if version is not None:  # or a backward pass that is still to come would refuse
            torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))

    return undo


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _keep_array(array: Any) -> Undo:
    return _keep(
        array.copy, lambda before: array.flags.writeable and array.__setitem__(..., before)
    )


def _script_attributes(script: Any) -> dict[str, Any]:
    names = torch._C._jit_debug_module_iterators(script._c)["named_attributes"]  # type: ignore[attr-defined]
    return {name: value for name, value in names if not isinstance(value, torch.ScriptModule)}


def _keep_script(script: Any) -> Undo:
    def put(attributes: dict[str, Any]) -> None:
        for name, value in attributes.items():
            script._c.setattr(name, value)

    return _keep(lambda: _script_attributes(script), put)


def _undos(value: Any) -> Iterator[Undo]:
    """For any object but a tensor."""
    cls, numpy = type(value), sys.modules.get("numpy")
    if cls.__dictoffset__:
        yield _keep_entries(own_dict(value))
    for slot, before in slots(value).items():
        yield lambda slot=slot, before=before: slot.__set__(value, before)  # type: ignore[misc]
    if issubclass(cls, dict):
        yield _keep_entries(value)
    elif issubclass(cls, list | set | deque):
        yield _keep_items(value)
    elif cls is CellType:
        with suppress(ValueError):  # it is empty
            yield _keep_attribute(value, "cell_contents")
    elif cls is FunctionType:
        yield _keep_globals(value)
    elif issubclass(cls, RecursiveScriptModule):
        yield _keep_script(value)
    elif cls is random.Random:
        yield _keep(value.getstate, value.setstate)
    elif cls is torch.Generator or (numpy and cls is numpy.random.RandomState):
        yield _keep(value.get_state, value.set_state)
    elif numpy and cls is numpy.random.Generator:
        yield _keep_attribute(value.bit_generator, "state")
    elif numpy and cls is numpy.ndarray:
        yield _keep_array(value)


class Snapshot:
    def __init__(self, but: Iterable[object]) -> None:
        self._left_out = {id(value): value for value in (*but, self)}
        self._seen = dict(self._left_out)
        self._undos: list[Undo] = [_keep(random.getstate, random.setstate)]
        self._large: list[Tensor] = []
        self.devices: set[torch.device] = set()
        if numpy := sys.modules.get("numpy"):
            self._undos.append(_keep(numpy.random.get_state, numpy.random.set_state))

    def add(self, root: object) -> None:
        own = parts(root, but=self._seen)
        modules = [part for part in own if issubclass(type(part), nn.Module)]
        tables = [table for module in modules for table in hook_tables(module).values()]
        functions = [part for part in own if type(part) is FunctionType]
        for value in (*own, *tables):
            if type(value) is not FunctionType:
                self._add_one(value)
        for code in (*functions, *(hook for table in tables for hook in table.values())):
            for value in within_reach([code], self._seen):
                self._add_one(value)
        for module in modules:
            if isinstance(module, RecursiveScriptModule):
                self.add(_script_attributes(module))

    def add_initialized(self, lazy: nn.Module, args: object) -> None:
        """A forward pre-hook, for a module that was left out."""
        if self._left_out.pop(id(lazy), None) is not None:
            del self._seen[id(lazy)]
            self.add(lazy)

    def _add_one(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        self._undos += _undos(value)
        if not issubclass(type(value), Tensor) or nn.parameter.is_lazy(value) or value.is_meta:
            return
        self.devices.add(value.device)
        if plain_data(value) is not None:
            data = value.data
            self._undos.append(_keep_tensor(value, data))
            if data.nbytes > _SAVED_AT_ONCE:
                self._large.append(data)
            else:
                self._undos.append(_keep_contents(data))

    @contextmanager
    def restored(self) -> Iterator[None]:
        large = self._large
        watch = _C.WriteWatch(large, lambda i: self._undos.append(_keep_contents(large[i])))
        try:
            yield
        finally:
            watch.close()
            for undo in reversed(self._undos):
                undo()
