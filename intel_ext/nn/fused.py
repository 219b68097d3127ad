"""A convolution or linear layer together with its epilogue, as one module."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeVar

import torch
from torch import Tensor, nn

from .. import _C
from ..ops.fused_call import FusedCall, Geometry, Policy, Tail, convolution_geometry

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)

# Module type -> the epilogue's name for it, and the attributes that are its arguments.
_ACTIVATIONS: dict[type, tuple[str, tuple[str, ...]]] = {
    type(None): ("none", ()),
    nn.Identity: ("none", ()),
    nn.ReLU: ("relu", ()),
    nn.ReLU6: ("hardtanh", ("min_val", "max_val")),
    nn.Hardtanh: ("hardtanh", ("min_val", "max_val")),
    nn.LeakyReLU: ("leaky_relu", ("negative_slope",)),
    nn.PReLU: ("prelu", ()),
    nn.ELU: ("elu", ("alpha",)),
    nn.SELU: ("selu", ()),
    nn.GELU: ("gelu", ()),
    nn.SiLU: ("silu", ()),
    nn.Sigmoid: ("sigmoid", ()),
    nn.Hardsigmoid: ("hardsigmoid", ()),
    nn.Hardswish: ("hardswish", ()),
    nn.Mish: ("mish", ()),
    nn.Tanh: ("tanh", ()),
    nn.Softplus: ("softplus", ("beta", "threshold")),
    nn.Softsign: ("softsign", ()),
}

Self = TypeVar("Self", bound="FusedLayer")


def check_dtype(caller: str, dtype: object) -> torch.dtype | None:
    """The low-precision dtype to compute in, or None for the weights' own."""
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"{caller}: dtype must be a torch.dtype or None, but got {dtype!r}")
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"{caller}: dtype must be float32, bfloat16 or float16, but got {dtype}")
    return None if dtype == torch.float32 else dtype


def is_observed(module: nn.Module) -> bool:
    hooks = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return "forward" in vars(module) or any(getattr(module, name) for name in hooks)


class FusedLayer(nn.Module):
    """What `FusedConv` and `FusedLinear` share."""

    _LAYERS: ClassVar[tuple[type[nn.Module], ...]]

    def __init__(
        self,
        layer: nn.Module,
        norm: nn.Module | None = None,
        activation: nn.Module | None = None,
        *,
        after_op: Literal["add", "mul"] = "add",
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        for role, module, types in (
            ("layer", layer, self._LAYERS),
            ("norm", norm, (*_NORMS, type(None))),
            ("activation", activation, tuple(_ACTIVATIONS)),
        ):
            if not isinstance(module, types):
                known = ", ".join(t.__name__ for t in types).replace("NoneType", "None")
                raise TypeError(f"{name}: {role} must be one of {known}, but got {module!r}")
        if after_op not in ("add", "mul"):
            raise ValueError(f"{name}: after_op must be 'add' or 'mul', but got {after_op!r}")
        self.layer = layer
        self.norm = norm
        self.activation = activation
        self.after_op = after_op
        self.dtype = check_dtype(name, dtype)
        self.training = layer.training

    @classmethod
    def _captured(cls: type[Self], call: FusedCall, tensors: Callable[[], list[Any]]) -> Self:
        """The instance for a group in a traced block, which has tensors rather than children.

        `tensors` returns (weight, bias, mean, var, norm_weight, norm_bias, slope) as they are now.
        """
        self = cls.__new__(cls)
        nn.Module.__init__(self)
        vars(self).update(_call=call, _tensors=tensors, training=False)
        return self

    def forward(
        self, input: Tensor, before: Tensor | None = None, after: Tensor | None = None
    ) -> Tensor:
        """`activation(norm(layer(input)) + before)`, then plus or times `after`."""
        if "_call" in vars(self):
            call, tensors = vars(self)["_call"], vars(self)["_tensors"]()
        elif described := self._describe():
            call, tensors = described
        else:
            return self._stock_tail(self.layer(input), before, after)
        result: Tensor = call.run(input, *tensors[:6], before, tensors[6], after)
        return result

    def extra_repr(self) -> str:
        call = vars(self).get("_call")
        return f"activation={call.tail.activation}" if call else ""

    def _geometry(self) -> Geometry | None:
        return None

    def _describe(self) -> tuple[FusedCall, list[Any]] | None:
        """The op that the children now amount to, if there is one."""
        layer: Any = self.layer
        norm: Any = self.norm
        activation: Any = self.activation
        if torch.compiler.is_compiling() or _C.ops_are_intercepted():
            return None
        if type(layer) not in self._LAYERS or type(activation) not in _ACTIVATIONS:
            return None
        if any(is_observed(child) for child in self.children()):
            return None
        geometry = self._geometry()
        if geometry is None and not isinstance(layer, nn.Linear):
            return None
        statistics: list[Any] = [None] * 4
        if norm is not None:
            expected = _NORMS[geometry.axes - 1 if geometry else 0]
            if type(norm) is not expected or norm.training or norm.running_mean is None:
                return None
            statistics = [norm.running_mean, norm.running_var, norm.weight, norm.bias]
        name, attributes = _ACTIVATIONS[type(activation)]
        if name == "gelu" and activation.approximate == "tanh":
            name = "gelu_tanh"
        tail = Tail(
            norm_eps=norm.eps if norm is not None else 1e-5,
            activation=name,
            activation_args=tuple(getattr(activation, a) for a in attributes),
            after_op=self.after_op,
            resets_strides=norm is not None
            or not (name in ("none", "hardtanh", "prelu") or getattr(activation, "inplace", False)),
        )
        call = FusedCall(
            geometry, tail, Policy(self.dtype), lambda y, *t: self._stock_tail(y, t[4], t[6])
        )
        slope = activation.weight if name == "prelu" else None
        return call, [layer.weight, layer.bias, *statistics, slope]

    def _stock_tail(self, y: Tensor, before: Tensor | None, after: Tensor | None) -> Tensor:
        if self.norm is not None:
            y = self.norm(y)
        if before is not None:
            y = y + before
        if self.activation is not None:
            y = self.activation(y)
        if after is not None:
            y = y * after if self.after_op == "mul" else y + after
        return y


class FusedConv(FusedLayer):
    """A convolution, eval BatchNorm, residual and activation in one pass over memory.

    It shares the modules that it is given, and follows later changes to them.

        fused = FusedConv(conv, batch_norm, nn.ReLU())
        y = fused(x, before=shortcut)  # relu(batch_norm(conv(x)) + shortcut)
    """

    _LAYERS = (
        nn.Conv1d,
        nn.Conv2d,
        nn.Conv3d,
        nn.ConvTranspose1d,
        nn.ConvTranspose2d,
        nn.ConvTranspose3d,
    )

    def _geometry(self) -> Geometry | None:
        c: Any = self.layer
        if c.padding_mode != "zeros":
            return None
        axes = len(c.kernel_size)
        return convolution_geometry(
            axes, c.stride, c.padding, c.dilation, c.groups, c.transposed, c.output_padding
        )


class FusedLinear(FusedLayer):
    """A linear layer, eval BatchNorm, residual and activation in one pass over memory.

    It shares the modules that it is given, and follows later changes to them.

        gate = FusedLinear(linear, activation=nn.SiLU(), after_op="mul")
        y = gate(x, after=up)  # silu(linear(x)) * up
    """

    _LAYERS = (nn.Linear,)
