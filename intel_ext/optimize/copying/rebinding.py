"""Points functions and weak references at a model's copy, which `deepcopy` does not."""

import copy
import functools
import weakref
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from ...inspection.reach import are_same, globals_used, names_used, own_dict, weak_target


class _Globals(dict[str, Any]):
    """Holds the names that stand for parts of the copy, and reads all others live."""

    def __init__(self, scope: dict[str, Any], rebound: dict[str, Any]) -> None:
        super().__init__({k: v for k, v in scope.items() if k.startswith("__")} | rebound)
        self._scope = scope

    def __missing__(self, name: str) -> Any:
        return self._scope[name]


class Rebinder:
    def __init__(self, memo: dict[int, Any]) -> None:
        self._memo = memo
        self._done: dict[int, tuple[Any, Any]] = {}  # with the old value, so that its id stays its

    def rebind_entries(self, container: Any) -> None:
        """`container` must belong to the copy."""
        for entries in (container, own_dict(container)):
            if issubclass(type(entries), dict):
                items = list(dict.items(entries))
            else:
                items = list(enumerate(entries)) if type(entries) is list else []
            for key, value in items:
                if (new := self._rebound(value)) is not value:
                    entries[key] = new

    def _rebound(self, value: Any) -> Any:
        """`value` itself, unless it has to change."""
        if id(value) not in self._done:
            self._done[id(value)] = value, value  # for a function that refers to itself
            self._done[id(value)] = value, self._rebuilt(value)
        return self._done[id(value)][1]

    def _rebuilt(self, value: Any) -> Any:
        cls = type(value)
        if cls is FunctionType:
            return self._function(value)
        if cls is MethodType:
            return self._of_parts(value, (value.__func__, value.__self__), MethodType)
        if cls is BuiltinFunctionType:
            return self._of_parts(value, [value.__self__], lambda s: getattr(s, value.__name__))
        if cls is tuple:
            return self._of_parts(value, value, lambda *items: items)
        if cls is weakref.ref or cls in weakref.ProxyTypes:
            refer = weakref.ref if cls is weakref.ref else weakref.proxy
            target = self._memo.get(id(weak_target(value)))
            return value if target is None else refer(target)
        if id(value) in self._memo:
            return self._memo[id(value)]
        if cls is functools.partial:
            return self._partial(value)
        if callable(value) and not issubclass(cls, nn.Module) and "torch.nn." in cls.__module__:
            # The hooks of pruning, weight_norm and `load_state_dict` belong to their module.
            hook = copy.copy(value)
            self.rebind_entries(hook)
            return hook
        return value

    def _of_parts(self, value: Any, old: Any, build: Any) -> Any:
        new = list(map(self._rebound, old))
        return value if are_same(old, new) else build(*new)

    def _with_attributes(self, old: Any, new: Any) -> Any:
        vars(new).update({name: self._rebound(value) for name, value in vars(old).items()})
        return new

    def _partial(self, partial: "functools.partial[Any]") -> Any:
        def build(function: Any, args: Any, keywords: Any) -> Any:
            new = functools.partial(function, *args, **dict(keywords))
            return self._with_attributes(partial, new)

        old = partial.func, partial.args, tuple(partial.keywords.items())
        return self._of_parts(partial, old, build)

    def _cell(self, cell: CellType) -> CellType:
        try:
            contents = cell.cell_contents
        except ValueError:  # it is empty
            return cell
        return self._of_parts(cell, [contents], CellType)  # type: ignore[no-any-return]

    def _function(self, function: FunctionType) -> FunctionType:
        code, scope, cells = function.__code__, function.__globals__, function.__closure__ or ()
        used = {} if names_used(code, "STORE_GLOBAL") else globals_used(function)
        rebound = {
            name: new for name, old in used.items() if (new := self._rebound(old)) is not old
        }
        closure = tuple(map(self._cell, cells))
        old = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
        defaults, keywords = map(self._rebound, old)
        if not rebound and are_same((*cells, *old), (*closure, defaults, keywords)):
            return function
        scope = _Globals(scope, rebound) if rebound else scope
        new = FunctionType(code, scope, function.__name__, defaults, closure)
        new.__kwdefaults__ = dict(keywords)
        for name in ("__module__", "__qualname__", "__doc__"):
            setattr(new, name, getattr(function, name))
        return self._with_attributes(function, new)  # type: ignore[no-any-return]
