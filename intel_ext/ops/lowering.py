"""Puts our ops into the graphs that `torch.compile` captures from an optimized model.

Dynamo traces the model's own code under `LowerLayers`, which turns each convolution and linear
layer into a private op that carries the model's options. Our backend fuses that op like the layer
that it stands for. For any other backend it decomposes into `intel_ext::convolution` or
`intel_ext::linear`, and the compiler fuses the tail by itself.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _C
from .fused_call import Policy

POLICY_FIELDS = ("dtype", "prepack", "auto_kernel", "winograd")
_POLICY = "ScalarType? dtype, bool prepack, bool auto_kernel, bool winograd"
_library = torch.library.Library("intel_ext", "FRAGMENT")
_library.define(f"_linear_layer(Tensor input, Tensor weight, Tensor? bias, {_POLICY}) -> Tensor")
_library.define(
    "_convolution_layer(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, "
    f"int[] dilation, int groups, {_POLICY}) -> Tensor"
)


def _policy(weight: Tensor, dtype: torch.dtype | None, *switches: bool) -> dict[str, Any]:
    policy: dict[str, Any] = dict(zip(POLICY_FIELDS[1:], switches, strict=True))
    # The compiled graph will have no autocast regions left in it.
    if dtype is not None and not _C.autocast_is_turned_off(weight.device):
        policy.update(dtype=dtype, as_written=1)
    return policy


def _linear_layer(input: Tensor, weight: Tensor, bias: Tensor | None, *policy: Any) -> Any:
    return torch.ops.intel_ext.linear(input, weight, bias, **_policy(weight, *policy))


def _convolution_layer(input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Any:
    stride, padding, dilation, groups, *policy = rest
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    settings = {**geometry, **_policy(weight, *policy)}
    suggested = map(torch._prims_common.suggest_memory_format, (input, weight))
    if input.dim() != 4 or weight.dim() != 4 or torch.channels_last in suggested:
        return torch.ops.intel_ext.convolution(input, weight, bias, **settings)
    # Spelled out, the changes of layout are the compiler's to fuse or drop.
    input = input.contiguous(memory_format=torch.channels_last)
    return torch.ops.intel_ext.convolution(input, weight, bias, **settings).contiguous()


_library.impl("_linear_layer", _linear_layer, "CompositeImplicitAutograd")
_library.impl("_convolution_layer", _convolution_layer, "CompositeImplicitAutograd")

LINEAR_LAYER = torch.ops.intel_ext._linear_layer.default
CONVOLUTION_LAYER = torch.ops.intel_ext._convolution_layer.default


def _is_ordinary(input: Any, weight: Any, bias: Any, rank: int) -> bool:
    for tensor in (input, weight, weight if bias is None else bias):
        if type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter:
            return False
        if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_nested:
            return False
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            return False
    return bool(weight.dim() == rank and (bias is None or bias.shape == weight.shape[:1]))


def _as_list(value: Any) -> list[int]:
    return [value] if isinstance(value, int) else list(value)


class LowerLayers(TorchFunctionMode):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = tuple(getattr(policy, name) for name in POLICY_FIELDS)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear:
            return self._linear(*args, **kwargs)
        if func is F.conv1d or func is F.conv2d:
            return self._convolution(func, *args, **kwargs)
        return func(*args, **kwargs)

    def _linear(self, input: Any, weight: Any, bias: Any = None) -> Any:
        if _is_ordinary(input, weight, bias, 2):
            return LINEAR_LAYER(input, weight, bias, *self.policy)
        return F.linear(input, weight, bias)

    def _convolution(
        self,
        stock: Callable[..., Any],
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Any:
        rank = 3 if stock is F.conv1d else 4
        if isinstance(padding, str) or not _is_ordinary(input, weight, bias, rank):
            return stock(input, weight, bias, stride, padding, dilation, groups)
        window = _as_list(stride), _as_list(padding), _as_list(dilation)
        return CONVOLUTION_LAYER(input, weight, bias, *window, groups, *self.policy)
