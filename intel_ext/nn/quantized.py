"""The modules that take the place of quantized layers.

Pickled models name these classes and hold their attributes, which must stay as they are.
"""

import json
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..ops.quantized_call import quantized_layer
from .pretrained import block_saving, refuse_if_saving

TENSORS = ("weight_levels", "weight_scale", "weight_zero", "input_grid", "smoothing", "bias")
# What a layer's tensors mean. Layers that differ in these may have tensors of equal shapes.
_SETTINGS = ("scheme", "rounding", "group_size", "weight_shape", "window")
_RECORD_BYTES = 512  # one length for all, since distributed checkpoints load in place
# Methods of a tensor that reach its memory without the dispatcher.
_WRITERS = ("__setitem__", "apply_", "map_", "map2_")
_SHARERS = ("__dlpack__", "share_memory_", "storage")
_READERS = ("numpy", "tolist", "__array__", "__reduce_ex__", "__deepcopy__", "map_", "map2_")
_NO_MEMORY = "a quantized layer's weight has no memory to share: clone() it"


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

    def get_extra_state(self) -> Tensor:
        """JSON in a tensor, which survives wherever a `state_dict` is kept."""
        refuse_if_saving()
        record = {name: getattr(self, name) for name in (*_SETTINGS, "factor", "weight_error")}
        text = json.dumps(record).ljust(_RECORD_BYTES)
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        record = _record(state)
        self.factor, self.weight_error = record["factor"], record["weight_error"]
        self.dtype = self.anchor.dtype

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        errors: list[str] = rest[-1]
        key = f"{prefix}_extra_state"
        if key not in state_dict:  # 0.1.0 wrote none
            state_dict[key] = self.get_extra_state()
            if f"{prefix}weight_levels" in state_dict and self._has_look_alikes():
                warnings.warn(
                    f"the state_dict has no {key!r}, and its shapes fit several group sizes: "
                    f"the layer is wrong unless it was saved with group_size={self.group_size}",
                    stacklevel=2,
                )
        if misfit := self._misfit(state_dict, prefix):
            errors.append(misfit)
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)

    def _has_look_alikes(self) -> bool:
        """Whether another group size would cut the inputs elsewhere, into as many groups."""
        if not self.group_size or (groups := self.weight_scale.shape[1]) == 1:
            return False
        neighbours = self.group_size - 32, self.group_size + 32
        return any(size and -(-self.weight_shape[1] // size) == groups for size in neighbours)

    def _misfit(self, state_dict: Any, prefix: str) -> str | None:
        if f"{prefix}weight" in state_dict:
            return f"{prefix}weight is for a float layer: load it first, and then quantize"
        key, ours = f"{prefix}_extra_state", _record(self.get_extra_state())
        try:
            theirs = _record(state_dict[key])
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            return f"{key} is damaged"
        for name in _SETTINGS:
            if theirs[name] != ours[name]:
                return f"{key} has {name}={theirs[name]!r}, but this layer has {ours[name]!r}"
        for name, own in self.named_buffers(recurse=False):
            dtype = getattr(state_dict.get(prefix + name), "dtype", own.dtype)
            if name != "bias" and dtype != own.dtype:
                return f"{prefix}{name} must be {own.dtype}, but was cast to {dtype}"
        return None


def _record(state: Tensor) -> dict[str, Any]:
    record = json.loads(bytes(state.tolist()))
    numbers = {name: float(record[name]) for name in ("factor", "weight_error")}
    return {name: record[name] for name in _SETTINGS} | numbers


def protect(model: nn.Module) -> None:
    """Has every module with a quantized layer below it refuse `save_pretrained` and its kin."""
    for module in model.modules():
        if any(isinstance(below, QuantizedModule) for below in module.modules()):
            block_saving(module)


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
        # `to_dlpack` and `other.data = weight` ask no Python code, and would get a null pointer.
        if forbid := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
            forbid(torch._C._storage_address(self), _NO_MEMORY)  # type: ignore[attr-defined]
        else:  # an older torch
            torch._C._set_throw_on_mutable_data_ptr(self)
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
        name = getattr(func, "__name__", "")
        if type(args[0] if args else None) is cls:
            if name in _WRITERS or func == Tensor.data.__set__:  # type: ignore[attr-defined]
                raise _read_only()
            if name in _SHARERS:
                raise RuntimeError(_NO_MEMORY)
            if name == "data_ptr":  # as on the meta device, for code that looks for ties
                return 0
        if name in _READERS:
            args = tuple(a._compute() if type(a) is cls else a for a in args)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        if name in ("numpy", "__array__") and not result.flags.owndata:
            result.flags.writeable = False
        return result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for index, argument in enumerate(func._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                written = args[index] if index < len(args) else (kwargs or {}).get(argument.name)
                if any(type(leaf) is cls for leaf in tree_leaves(written)):
                    raise _read_only()
        if func is torch.ops.aten.detach.default:  # also `.data`
            return cls(args[0]._compute, args[0], args[0].device, args[0]._owner)
        computed: list[Tensor] = []

        def compute(lazy: _LazyWeight) -> Tensor:
            computed.append(lazy._compute())
            return computed[-1]

        # The schema cannot tell: `reshape` and `to` give a view only at times.
        def guarded(result: Tensor) -> Tensor:
            if not any(torch._C._is_alias_of(result, weight) for weight in computed):  # type: ignore[attr-defined]
                return result
            if func._schema.is_mutable:  # `set_`
                raise _read_only()
            return cls(lambda: result, result, result.device)

        args, kwargs = tree_map_only(cls, compute, (args, kwargs))
        return tree_map_only(Tensor, guarded, func(*args, **kwargs or {}))


def _read_only() -> RuntimeError:
    return RuntimeError(
        "a quantized layer's weight cannot be written to: edit the float model, and quantize it"
    )
