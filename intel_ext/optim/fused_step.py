"""Has SGD, Adam, AdamW and Adagrad update each parameter in one pass over memory.

Torch has those kernels, behind each group's `fused` setting. Hooks turn it on for the length of one
step, so the optimizer's class, its groups and its `state_dict` stay stock's.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from .. import _C

Group = dict[str, Any]


class _ForThisStep(int):
    """True, as a value of `fused` that no user has set."""


def _is_like(tensor: object, parameter: Tensor) -> bool:
    """The kernels walk all their tensors in memory order, and check none of this."""
    return (
        _C.is_plain_tensor(tensor)
        and isinstance(tensor, Tensor)
        and tensor.is_cpu
        and not tensor.is_neg()
        and (tensor.dtype, tensor.shape) == (parameter.dtype, parameter.shape)
        and (
            tensor.is_contiguous()
            if parameter.is_contiguous()
            else tensor.is_contiguous(memory_format=torch.channels_last)
        )
    )


def _is_counter(step: object) -> bool:
    """Checkpoints hold other kinds too, which only the plain steps take."""
    floats = torch.float32, torch.float64
    return type(step) is Tensor and step.is_cpu and step.dtype in floats and step.dim() == 0


def _overlap(tensors: Iterable[Tensor]) -> bool:
    """Each is dense. The kernels order their reads and writes otherwise than the plain steps do."""
    spans = sorted((tensor.data_ptr(), tensor.nbytes) for tensor in tensors)
    return any(a + size > b for (a, size), (b, _) in itertools.pairwise(spans))


def _can_fuse(optimizer: Optimizer, group: Group) -> bool:
    # A choice of the user's stands.
    if group["fused"] is not None or group["foreach"] is not None:
        return False
    if group["differentiable"] or group.get("capturable"):
        return False
    if any(isinstance(value, Tensor) for value in (*group.values(), *group.get("betas", ()))):
        return False
    is_sgd = type(optimizer) is SGD
    has_momentum = set()
    tensors: list[Tensor] = []
    for parameter in group["params"]:
        if parameter.grad is None:
            continue
        # In low precision they round otherwise than the plain steps do.
        if parameter.dtype not in (torch.float32, torch.float64):
            return False
        state = optimizer.state.get(parameter, {})
        buffers = [value for name, value in state.items() if name != "step" and value is not None]
        own = parameter, parameter.grad, *buffers
        if not all(_is_like(tensor, parameter) for tensor in own):
            return False
        tensors += own
        if is_sgd:
            has_momentum.add(state.get("momentum_buffer") is not None)
        elif _is_counter(state.get("step")):
            tensors.append(state["step"])
        elif state or torch.get_default_dtype() is torch.float64:  # a new one would be float32
            return False
    # SGD's kernel starts the momentum of all parameters, or of none.
    return len(has_momentum) < 2 and not _overlap(tensors)


def _turn_on(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        if _can_fuse(optimizer, group):
            group["fused"] = _ForThisStep(True)


def _turn_off(optimizer: Optimizer) -> list[Group]:
    groups = [g for g in optimizer.param_groups if type(g.get("fused")) is _ForThisStep]
    for group in groups:
        group["fused"] = None
    return groups


def _runs_last(optimizer: Optimizer) -> bool:
    return next(reversed(optimizer._optimizer_step_pre_hooks.values())) is _before_step


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    _turn_off(optimizer)  # after a step that raised
    # A later hook may yet change the gradients.
    if torch.compiler.is_compiling() or not _runs_last(optimizer):
        return None
    closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        return _turn_on(optimizer)

    def then_turn_on() -> Any:
        loss = closure()
        _turn_on(optimizer)
        return loss

    if len(args) > 1:
        return (args[0], then_turn_on, *args[2:]), kwargs
    return args, {**kwargs, "closure": then_turn_on}


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    # Unlike the plain steps, the kernels do not tell autograd that earlier graphs are now stale.
    for group in _turn_off(optimizer):
        torch.autograd.graph.increment_version([p for p in group["params"] if p.grad is not None])
    hooks: Any = optimizer._optimizer_step_pre_hooks
    for key in [key for key, hook in hooks.items() if hook is _before_step]:
        hooks.move_to_end(key)


def _before_saving(optimizer: Optimizer) -> None:
    _turn_off(optimizer)


def set_fused_step(optimizer: Optimizer, enabled: bool) -> None:
    state = vars(optimizer)
    for name in ("step_pre", "step_post", "state_dict_pre"):
        hooks = state.get(f"_optimizer_{name}_hooks", {})
        for key, hook in list(hooks.items()):
            if hook in (_before_step, _after_step, _before_saving):
                del hooks[key]
    if enabled and type(optimizer) in (SGD, Adam, AdamW, Adagrad):
        optimizer.register_step_pre_hook(_before_step)
        handle = optimizer.register_step_post_hook(_after_step)
        # First, so that no other hook sees the setting.
        state["_optimizer_step_post_hooks"].move_to_end(handle.id, last=False)
        optimizer.register_state_dict_pre_hook(_before_saving)
