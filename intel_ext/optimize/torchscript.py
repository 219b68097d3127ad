"""TorchScript modules, which the C++ pass in csrc/jit fuses."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import setitem
from typing import Any

import torch
from torch import nn

from .. import _C
from ..fusion import Options
from ..inspection.report import FusedGroup, Left

# Where a traced module, or a subclass of `ScriptModule`, keeps the one that it is a shell of.
_INNER = "_actual_script_module"
# Where a fused module keeps what the compiler knew of its stock class.
_STOCK_TYPE = "_intel_ext_stock_type"


def enable_onednn_fusion(enabled: bool) -> None:
    """Turns the fusion of TorchScript graphs on or off for the whole process.

    It affects modules that have not yet been called twice. Only the name is IPEX's.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"enable_onednn_fusion: expected True or False, but got {enabled!r}")
    _C.set_jit_fusion(enabled)


def named_outermost(model: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """The script modules in `model` that are inside no other."""
    if isinstance(model, torch.jit.ScriptModule):
        yield path, vars(model).get(_INNER, model)
    else:
        for name, child in model.named_children():
            yield from named_outermost(child, f"{path}.{name}" if path else name)


def outermost(model: nn.Module) -> Iterator[Any]:
    return (script for _, script in named_outermost(model))


def _methods(script: Any, compiled: Any) -> dict[str, Any]:
    """Those of `compiled` that `script` holds in its `__dict__`, documented as those are."""
    methods = {}
    for name, held in vars(script).items():
        if isinstance(held, torch.ScriptMethod) and compiled._has_method(name):
            methods[name] = compiled._get_method(name)
            notes = vars(methods[name])
            notes.update(vars(held))
            # It is bound to the model that was scripted, whose weights a copy must not keep alive.
            if "__wrapped__" in notes:
                notes["__signature__"] = inspect.signature(notes.pop("__wrapped__"))
    return methods


def _follow_class(script: Any) -> None:
    """Has the Python object hold the methods and hooks of the class that its module now has."""
    compiled = script._c
    vars(script).update(_methods(script, compiled))
    for held, hooks in (
        (script._forward_pre_hooks, compiled._get_forward_pre_hooks()),
        (script._forward_hooks, compiled._get_forward_hooks()),
    ):
        by_name = {hook.name: hook for hook in hooks}
        for key, hook in held.items():
            if isinstance(hook, torch.jit.ScriptFunction):
                held[key] = by_name.get(hook.name, hook)


def _type_of(script: Any) -> Any:
    return torch._C.ConcreteModuleType.from_jit_type(script._c._type())


def fuse(script: Any, options: Options) -> None:
    _C.fuse_script(script._c, options)
    _follow_class(script)
    state = vars(script)
    state.setdefault(_STOCK_TYPE, state.get("_concrete_type"))
    state["_concrete_type"] = _type_of(script)


def options_of(script: Any) -> Options | None:
    """Those that it was fused with, as far as the pass reads them."""
    return Options(**found) if (found := _C.script_options(script._c)) else None


def unfuse(script: Any) -> None:
    if not _C.unfuse_script(script._c):
        return
    _follow_class(script)
    vars(script)["_concrete_type"] = vars(script).pop(_STOCK_TYPE, None) or _type_of(script)
    # A frozen module's weights are constants of its graphs.
    for name in script._c._method_names():
        for node in script._c._get_method(name).graph.findAllNodes("prim::Constant"):
            if _C.is_plain_tensor(constant := node.output().toIValue()):
                _C.drop_kept_copies(constant)


def _copy_tensor(tensor: torch.Tensor, memo: dict[int, Any]) -> Any:
    """TorchScript would `clone` a parameter, and its gradient would go to the original."""
    if id(tensor) not in memo:
        twin = copy.deepcopy(tensor.detach(), memo)  # those that share memory still do
        if isinstance(tensor, nn.Parameter):
            twin = nn.Parameter(twin, requires_grad=False)
        memo[id(tensor)] = twin
        memo[id(memo)].append(tensor)  # as deepcopy does, so that the id stays its own
        if tensor.is_leaf:
            twin.requires_grad_(tensor.requires_grad).grad = copy.deepcopy(tensor.grad, memo)
        vars(twin).update(copy.deepcopy(vars(tensor), memo))
    return memo[id(tensor)]


def copy_script(script: Any, memo: dict[int, Any]) -> Any:
    """Like `copy.deepcopy`, which for a script module ignores `memo` and drops what Python holds.

    A tensor or child that is already in `memo` is taken from there.
    """
    if id(script) in memo:
        return memo[id(script)]
    duplicate = memo[id(script)] = object.__new__(type(script))
    memo.setdefault(id(memo), []).append(script)
    if _INNER in vars(script):
        copy_script(vars(script)[_INNER], memo)
    else:
        children = {name: copy_script(child, memo) for name, child in script._modules.items()}
        compiled = _C.copy_script(
            script._c,
            {name: child._c for name, child in children.items()},
            partial(_copy_tensor, memo=memo),
        )
        vars(duplicate).update(_c=compiled, _initializing=True, _modules=children)
        vars(duplicate).update(_parameters={}, _buffers={}, **_methods(script, compiled))
        duplicate._finalize_scriptmodule(duplicate)

    rest = {name: value for name, value in vars(script).items() if name not in vars(duplicate)}
    for value in (
        *rest.values(),
        *script._forward_pre_hooks.values(),
        *script._forward_hooks.values(),
    ):
        if isinstance(value, torch.jit.ScriptFunction | torch._C.ConcreteModuleType):
            memo[id(value)] = value  # code, which never changes
    vars(duplicate).update(copy.deepcopy(rest, memo))
    return duplicate


@contextmanager
def on_stock_graphs(model: nn.Module) -> Iterator[bool]:
    """Has the script modules in `model` run on stock ops. Yields whether all of them can."""
    twins = [(script, _C.stock_script(script._c)) for script in dict.fromkeys(outermost(model))]
    with ExitStack() as stack:
        for script, twin in twins:
            if twin is None:
                continue
            for name in twin._method_names():
                stack.callback(setitem, vars(script), name, getattr(script, name))
                vars(script)[name] = twin._get_method(name)
        yield all(twin is not None for _, twin in twins)


def describe(script: Any, path: str) -> tuple[list[FusedGroup], list[Left], torch.dtype | None]:
    """What `forward` runs on our ops and on stock ones, and the dtype that it asks for, if any."""

    def named(name: str) -> str:
        return ".".join(filter(None, (path, name)))

    fused, left = _C.explain_script(script._c) if script._c._has_method("forward") else ([], [])
    return (
        [FusedGroup(named(n), tuple(steps), (), None, "torchscript", 0) for n, steps, _ in fused],
        [Left(named(name), op, reason) for name, op, reason in left],
        next((dtype for *_, dtype in fused if dtype), None),
    )
