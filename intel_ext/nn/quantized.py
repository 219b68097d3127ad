"""The modules that take the place of quantized layers.

Pickled models name these classes and hold their attributes, which must stay as they are.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..ops.quantized_call import quantized_layer

TENSORS = ("weight_levels", "weight_scale", "weight_zero", "input_grid", "smoothing", "bias")


class QuantizedModule(nn.Module):
    """Holds a quantized weight, in the form that docs/quantization.md describes."""

    weight_levels: Tensor
    weight_scale: Tensor
    weight_zero: Tensor | None
    input_grid: Tensor | None
    smoothing: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        tensors: dict[str, Tensor | None],
        weight_shape: tuple[int, ...],
        group_size: int,
        rounding: str,
        dtype: torch.dtype,
        weight_error: float,
        window: tuple[Any, ...] = (),
        transposed_weight: bool = False,
    ) -> None:
        super().__init__()
        for name in TENSORS:
            self.register_buffer(name, tensors.get(name))
        # Much code asks a model's first parameter for the device and the dtype.
        self.anchor = nn.Parameter(self.weight_levels.new_empty(0, dtype=dtype), False)
        self.factor = 1.0  # of an embedding's rows
        self.weight_shape = weight_shape
        self.group_size = group_size
        self.rounding = rounding
        self.dtype = dtype
        self.weight_error = weight_error  # RMS, relative to the float weight's
        self.window = window  # of a convolution: (stride, padding, dilation, groups)
        self.transposed_weight = transposed_weight  # the float layer's was [inputs, outputs]
        self.training = False

    @property
    def weight(self) -> Tensor:
        """For code that reads the float layer's. It is computed when its elements are needed."""
        if torch._C._is_tracing() or torch.compiler.is_compiling():
            return self._float_weight()
        shape = self.weight_shape[:: -1 if self.transposed_weight else 1]
        like = self.anchor.new_empty(shape, device="meta")
        return _LazyWeight(self._float_weight, like, self.anchor.device, self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise _read_only()
        super().__setattr__(name, value)

    @property
    def scheme(self) -> str:
        if self.group_size:
            return f"int{8 if self.weight_zero is None else 4} weight"
        return f"{self.rounding if self.smoothing is None else 'smoothed'} int8"

    def extra_repr(self) -> str:
        return f"{self.scheme}, shape={self.weight_shape}"

    def _dequantized(self, rows: Tensor | None = None) -> Tensor:
        stored = self.weight_levels, self.weight_scale, self.weight_zero
        groups = self.window[3] if self.window else 1
        weight: Tensor = torch.ops.intel_ext.dequantize(
            *stored, self.weight_shape, self.group_size, groups, rows
        )
        return weight if self.smoothing is None else weight * self.smoothing

    def _float_weight(self) -> Tensor:
        weight = self._dequantized().to(self.dtype)
        return weight.t().contiguous() if self.transposed_weight else weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A change of dtype is for the result and the bias. Scales and grids keep theirs."""

        def keeping_dtype(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            kept = tensor is self.bias or tensor is self.anchor or moved.dtype == tensor.dtype
            return moved if kept else tensor.to(moved.device)

        super()._apply(keeping_dtype, recurse)
        self.dtype = self.anchor.dtype
        return self


class QuantizedLayer(QuantizedModule):
    """A linear layer or a convolution."""

    def forward(self, input: Tensor) -> Tensor:
        weight = (
            self.weight_levels,
            self.weight_scale,
            self.weight_zero,
            self.input_grid,
            self.smoothing,
        )
        form = self.weight_shape, self.group_size, self.rounding, self.dtype
        result: Tensor = quantized_layer(input, weight, self.bias, form, self.window)
        return result

    def _unrounded(self, input: Tensor) -> Tensor:
        """What it would give in float32 if only its weight were rounded."""
        bias = None if self.bias is None else self.bias.float()
        operands = input.float(), self._dequantized(), bias
        result: Tensor
        if self.window:
            stride, padding, dilation, groups = self.window
            result = torch.ops.intel_ext.convolution(
                *operands, stride, padding, dilation, groups=groups
            )
        else:
            result = F.linear(*operands)
        return result


class QuantizedEmbedding(QuantizedModule):
    def forward(self, input: Tensor) -> Tensor:
        rows = self._dequantized(input.reshape(-1))
        rows = rows if self.factor == 1 else rows * self.factor
        return rows.to(self.dtype).reshape(*input.shape, self.weight_shape[1])


class _LazyWeight(Tensor):
    """A weight, or a view of one. It refuses writes, and its shape and dtype cost nothing."""

    _compute: Callable[[], Tensor]
    _owner: QuantizedModule | None  # unless it is a view

    @staticmethod
    def __new__(
        cls: Any,
        compute: Callable[[], Tensor],
        like: Tensor,
        device: torch.device,
        owner: QuantizedModule | None = None,
    ) -> "_LazyWeight":
        self: _LazyWeight = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=device
        )
        self._compute, self._owner = compute, owner
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._compute())

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and type(args[1]) is cls:
            owner: Any = args[1]._owner
            bias = args[2] if len(args) > 2 else None
            # A static layer's grid was not made for this input.
            fits = isinstance(owner, QuantizedLayer) and owner.rounding != "static"
            if fits and not owner.transposed_weight and bias is owner.bias:
                return owner.forward(args[0])
        if func in (Tensor.__setitem__, Tensor.data.__set__) and type(args[0]) is cls:  # type: ignore[attr-defined]
            raise _read_only()
        if getattr(func, "__name__", "") in ("numpy", "tolist", "__array__", "__reduce_ex__"):
            args = tree_map_only(cls, lambda lazy: lazy._compute(), args)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func._schema.is_mutable and type(args[0]) is cls:
            raise _read_only()
        if func is torch.ops.aten.detach.default:  # also `.data`
            return cls(args[0]._compute, args[0], args[0].device, args[0]._owner)
        args, kwargs = tree_map_only(cls, lambda lazy: lazy._compute(), (args, kwargs))
        result = func(*args, **kwargs or {})
        if func.is_view and not func.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
            return tree_map_only(Tensor, lambda view: cls(lambda: view, view, view.device), result)
        return result


def _read_only() -> RuntimeError:
    return RuntimeError(
        "a quantized layer's weight cannot be written to: edit the float model, and quantize it"
    )
