"""The modules that take the place of quantized layers.

Pickled models name these classes and hold their attributes, which must stay as they are.
"""

import json
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.quantized_call import dequantize, in_floats, quantized_experts, quantized_layer
from ..ops.rounding import PANEL_OUTPUTS, round_weight
from .lazy_weight import LazyWeight, read_only
from .pretrained import refuse_if_saving

WEIGHT_TENSORS = ("weight_levels", "weight_scale", "weight_zero", "input_order")
TENSORS = (*WEIGHT_TENSORS, "input_grid", "smoothing", "bias")
# What a layer's tensors mean. Layers that differ in these may have tensors of equal shapes.
_SETTINGS = ("scheme", "rounding", "group_size", "weight_shape", "window")
_RECORD_BYTES = 512  # one length for all, since distributed checkpoints load in place


class QuantizedModule(nn.Module):
    """Holds a quantized weight, in the form that docs/formats.md describes."""

    weight_levels: Tensor
    weight_scale: Tensor
    weight_zero: Tensor | None
    input_order: Tensor | None
    input_grid: Tensor | None
    smoothing: Tensor | None
    bias: Tensor | None
    heads: tuple["QuantizedModule", ...] = ()  # that are tied to this embedding
    adds_bias = False  # to a float layer that had none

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

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["_buffers"].setdefault("input_order", None)
        super().__setstate__(state)

    @property
    def weight(self) -> Tensor:
        """For code that reads the float layer's. It is computed when its elements are needed."""
        if torch._C._is_tracing() or torch.compiler.is_compiling():
            return self._float_weight()
        if self.heads and "trainable_tokens" in sys._getframe(1).f_globals.get("__name__", ""):
            raise RuntimeError(
                "PEFT's trainable tokens would miss the head that is tied to this quantized "
                "embedding: leave both in floats with the config's skip"
            )
        like = self.anchor.new_empty(self.weight_shape, device="meta")
        like = like.mT.contiguous() if self.transposed_weight else like
        lazy = LazyWeight(self._float_weight, like, self.anchor.device, self)
        lazy._is_param = True  # for `get_parameter`
        return lazy

    def __setattr__(self, name: str, value: Any) -> None:
        """A weight is assigned by code that ties weights, and is rounded as this one was."""
        if name in WEIGHT_TENSORS and type(value) is nn.Parameter and value.is_floating_point():
            # Transformers may take a tied weight's name for a pattern, which these match.
            if name == "weight_levels":
                self.weight = value  # type: ignore[misc]
        elif name != "weight":
            super().__setattr__(name, value)
        elif not isinstance(value, Tensor) or value.shape != self.weight.shape:
            raise read_only()
        elif type(value) is not LazyWeight or not self._share(value.owner):
            self._round(value)

    def _share(self, other: "QuantizedModule | None") -> bool:
        """Takes the other's weight, if its tensors can mean the same here."""
        if other is None or other.weight_levels is self.weight_levels:
            return other is not None
        if not (self.group_size and other.group_size) or (
            self.transposed_weight != other.transposed_weight
        ):
            return False
        for name in (*WEIGHT_TENSORS, "weight_shape", "group_size", "weight_error"):
            setattr(self, name, getattr(other, name))
        return True

    @torch.no_grad()
    def _round(self, weight: Tensor) -> None:
        """It may have more rows or fewer. Whole panels that it leaves as they are stay exact."""
        weight = (weight.mT if self.transposed_weight else weight).to(self.anchor.device, copy=True)
        if weight.shape[1:] != self.weight_shape[1:] or not weight.isfinite().all():
            raise ValueError("a quantized layer's new weight must be finite, with rows as long")
        matrix = weight.reshape(-1, *self._matrix_shape[1:])
        rounded = round_weight(
            matrix if self.smoothing is None else matrix / self.smoothing,
            8 if self.weight_zero is None else 4,
            self.group_size,
            self._groups,
        )
        tensors = rounded.levels, rounded.scale, rounded.zero, None
        if isinstance(self, QuantizedEmbedding):
            panels = min(len(weight), self.weight_shape[0]) // PANEL_OUTPUTS
            old, new = (w[: panels * PANEL_OUTPUTS] for w in (self._float_weight(), weight))
            same = (old == new).view(panels, PANEL_OUTPUTS * old.shape[1]).all(1).nonzero()[:, 0]
            for name, tensor in zip(WEIGHT_TENSORS, tensors, strict=True):
                if tensor is not None:
                    tensor[same] = getattr(self, name)[same]
        tied = [head for head in self.heads if head.weight_levels is self.weight_levels]
        for name, tensor in zip(WEIGHT_TENSORS, tensors, strict=True):
            setattr(self, name, tensor)
        self.weight_shape, self.weight_error = tuple(weight.shape), rounded.error
        for head in tied:
            head._share(self)

    @property
    def _serves_as_linear(self) -> bool:
        """Whether `_product` stands for `F.linear` with its weight."""
        return False

    @property
    def _groups(self) -> int:
        return int(self.window[3]) if self.window else 1

    @property
    def _matrix_shape(self) -> tuple[int, ...]:
        """As the ops take it."""
        return self.weight_shape

    @property
    def scheme(self) -> str:
        if self.group_size:
            return f"int{8 if self.weight_zero is None else 4} weight"
        return f"{self.rounding if self.smoothing is None else 'smoothed'} int8"

    def extra_repr(self) -> str:
        return f"{self.scheme}, shape={self.weight_shape}"

    def _dequantized(self) -> Tensor:
        stored = self.weight_levels, self.weight_scale, self.weight_zero
        weight: Tensor = dequantize(stored, self._matrix_shape, self.group_size, self._groups)
        if self.input_order is not None:
            weight = weight.index_select(1, self.input_order.argsort())
        return (weight if self.smoothing is None else weight * self.smoothing).view(
            self.weight_shape
        )

    def _float_weight(self) -> Tensor:
        weight = self._dequantized().to(self.dtype)
        return weight.mT.contiguous() if self.transposed_weight else weight

    def _check_is_frozen(self) -> None:
        if self.training and self.anchor.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                "a quantized weight cannot be trained: freeze its layer, or leave that in floats "
                "with the config's skip"
            )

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


class QuantizedLayer(QuantizedModule):
    """A linear layer or a convolution."""

    def forward(self, input: Tensor) -> Tensor:
        return self._product(input, self.bias)

    def _product(self, input: Tensor, bias: Tensor | None) -> Tensor:
        self._check_is_frozen()
        result: Tensor = quantized_layer(*self._operands(input, bias))
        return result

    def _unrounded(self, input: Tensor) -> Tensor:
        """What it would give in float32 if only its weight were rounded."""
        result: Tensor = in_floats(*self._operands(input, self.bias))
        return result

    def _operands(self, input: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
        order = self.input_order
        if order is not None and input.shape[-1] == self.weight_shape[1]:  # or the op will raise
            input = input.index_select(-1, order)
        weight = (
            self.weight_levels,
            self.weight_scale,
            self.weight_zero,
            self.input_grid,
            self.smoothing,
        )
        form = self.weight_shape, self.group_size, self.rounding, self.dtype
        return input, weight, bias, form, self.window

    @property
    def _serves_as_linear(self) -> bool:
        # A static layer's grid was not made for another input.
        return self.rounding != "static" and not self.transposed_weight


class QuantizedEmbedding(QuantizedModule):
    def forward(self, input: Tensor) -> Tensor:
        self._check_is_frozen()
        stored = self.weight_levels, self.weight_scale, self.weight_zero
        rows: Tensor = dequantize(stored, self.weight_shape, self.group_size, 1, input.reshape(-1))
        rows = rows if self.factor == 1 else rows * self.factor
        return rows.to(self.dtype).reshape(*input.shape, self.weight_shape[1])


class QuantizedStack(QuantizedModule):
    """One matrix of each expert: [expert, output, input]."""

    @property
    def _groups(self) -> int:
        return self.weight_shape[0]

    @property
    def _matrix_shape(self) -> tuple[int, ...]:
        experts, outputs, inputs = self.weight_shape
        return experts * outputs, inputs

    def forward(self, rows: Tensor, choices: Tensor) -> Tensor:
        """Neighbouring rows that have one expert read its matrix once."""
        self._check_is_frozen()
        stored = self.weight_levels, self.weight_scale, self.weight_zero
        form = self._matrix_shape, self.group_size, self._groups, self.rounding
        result: Tensor = quantized_experts(rows, choices, stored, *form)
        return result


class QuantizedExperts(nn.Module):
    """Transformers' interface for the experts of a mixture, with a stack for each 3-D weight."""

    def forward(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        choices, order = torch.sort(top_k_index.reshape(-1).long())
        tokens = order // top_k_index.shape[-1]
        rows = hidden_states.index_select(0, tokens)
        if self.has_gate:
            rows = self._apply_gate(self._project("gate_up_proj", rows, choices))
        else:
            rows = self.act_fn(self._project("up_proj", rows, choices))
        rows = self._project("down_proj", rows, choices)
        if getattr(self, "has_post_expert_norm", False):
            rows = self._apply_post_expert_norm(rows, choices)
        rows = rows.float() * top_k_weights.reshape(-1, 1).index_select(0, order)
        sums = torch.zeros_like(hidden_states, dtype=rows.dtype).index_add(0, tokens, rows)
        return sums.to(hidden_states.dtype)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        if key := next((k for k in state_dict if k.startswith(prefix) and "lora_" in k), None):
            rest[-1].append(f"{key} adapts quantized experts: leave them in floats with skip")
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _project(self, name: str, rows: Tensor, choices: Tensor) -> Tensor:
        result: Tensor = getattr(self, name)(rows, choices)
        return result + getattr(self, name + "_bias")[choices] if self.has_bias else result
