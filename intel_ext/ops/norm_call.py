"""The calls of our norms: `intel_ext::batch_norm` in training mode, and `sample_norm`."""

from typing import Any

import torch
import torch.nn.functional as F

from .. import _C
from .fused_call import Policy, StockTail, Tail

_BATCH_NORM = torch.ops.intel_ext.batch_norm.default


class NormCall:
    """Like `FusedCall`, with the norm's momentum and eps in place of a layer's weight and bias."""

    def __init__(self, tail: Tail, policy: Policy, stock_tail: StockTail) -> None:
        self._tail = tail
        self._policy = policy
        self._stock_tail = stock_tail
        self.at_once = self._at_once  # one object, by which `explain` finds it in a plan
        self.ran_in_steps = False

    def route(self, momentum: object) -> str:
        return "intel_ext"

    def run(self, *operands: Any) -> Any:
        result = self.at_once(*operands)
        return result if result is not None else self.run_in_steps(*operands)

    def _at_once(self, input: Any, momentum: Any, eps: Any, *tensors: Any) -> Any:
        *norm, before, slope, after = tensors
        if not _fits(input, momentum, norm):
            return None
        if slope is not None and not (_C.is_plain_tensor(slope) and slope.dtype == input.dtype):
            return None
        t = self._tail
        for residual, order in ((before, t.before_order), (after, t.after_order)):
            if residual is not None and not (
                _C.is_plain_tensor(residual)
                and (residual.shape, residual.dtype, residual.device)
                == (input.shape, input.dtype, input.device)
                and (order != "first" or residual.stride() == input.stride())
            ):
                return None
        tail = before, t.activation, t.activation_args, slope, after, t.after_op
        result = _BATCH_NORM(input, *norm, True, momentum, eps, *tail)
        # A residual on the left has the input's strides, and stock's result takes them from it.
        is_led = "first" in (t.before_order, t.after_order) and not input.is_contiguous()
        return result if is_led else self._laid_out(result)

    def run_in_steps(self, input: Any, momentum: Any, eps: Any, *tensors: Any) -> Any:
        self.ran_in_steps = True
        norm: Any = _BATCH_NORM if _fits(input, momentum, tensors[:4]) else F.batch_norm
        y = norm(input, *tensors[:4], True, momentum, eps)
        return self._stock_tail(self._laid_out(y) if norm is _BATCH_NORM else y, *tensors)

    def _laid_out(self, y: Any) -> Any:
        """Our op keeps channels-last. Stock does so for 2 and 3 axes, unless both layouts fit."""
        if self._policy.channels_last or y.dim() == 2:
            return y
        return y if y.dim() in (4, 5) and not y.is_contiguous() else _C.restore_layout(y, None)


def _fits(input: Any, momentum: Any, tensors: Any) -> bool:
    """Otherwise `F.batch_norm` has work of its own to do, or an error to raise."""
    return (
        _C.is_plain_tensor(input)
        and input.is_cpu
        and type(momentum) in (int, float)
        and not torch._C._is_tracing()
        and input.dim() > 1
        and input.numel() > input.size(1)
        and all(tensor is None or _C.is_plain_tensor(tensor) for tensor in tensors)
    )


def sample_norm(input: Any, groups: int, *rest: Any) -> Any:
    """`intel_ext::sample_norm`, after the checks of torch's wrappers."""
    checks: Any = F
    if groups:
        checks._verify_batch_size(
            [input.size(0) * input.size(1) // groups, groups, *input.shape[2:]]
        )
    else:
        checks._verify_spatial_size(input.size())
    return torch.ops.intel_ext.sample_norm(input, groups, *rest)
