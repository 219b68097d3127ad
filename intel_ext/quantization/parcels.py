"""A quantized layer as one tensor, which stands for its weight in a folder of transformers'."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from ..nn.quantized import TENSORS, WEIGHT_TENSORS, QuantizedModule, QuantizedStack
from .records import layer_of, record_of

VERSION = 1
_CHECKSUM_BYTES = 4


def _tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _wrap(layer: QuantizedModule, number: int, is_first: bool) -> Tensor:
    left_out = (() if is_first else WEIGHT_TENSORS) + (() if layer.adds_bias else ("bias",))
    tensors = {n: t.contiguous() for n, t in layer.named_buffers() if n not in left_out}
    record = json.dumps(record_of(layer) | {"weight": number})
    content = save(tensors | {"record": _tensor(record.encode())})
    return _tensor(content + zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, "little"))


def state_with_parcels(model: nn.Module) -> dict[str, Tensor]:
    """Its keys are the float model's."""
    state = model.state_dict()
    numbers: dict[int, int] = {}  # of each weight, which tied layers share
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, QuantizedModule):
            for own in (*TENSORS, "anchor", "_extra_state"):
                if own != "bias" or layer.adds_bias:
                    state.pop(f"{name}.{own}", None)
            if f"{name}.bias" in state:  # the module may have several names
                state[f"{name}.bias"] = state[f"{name}.bias"].clone()
            is_first = id(layer.weight_levels) not in numbers
            number = numbers.setdefault(id(layer.weight_levels), len(numbers))
            key = name if isinstance(layer, QuantizedStack) else f"{name}.weight"
            state[key] = _wrap(layer, number, is_first)
    return state


def unwrap(parcel: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
    content = parcel.detach().cpu().numpy().tobytes()
    content, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    if zlib.crc32(content) != int.from_bytes(checksum, "little"):
        raise ValueError("it fails its checksum")
    try:
        tensors = {name: tensor.clone() for name, tensor in load(content).items()}
    except SafetensorError as error:
        raise ValueError(str(error)) from None
    return json.loads(bytes(tensors.pop("record").tolist())), tensors


def layer_in(
    record: dict[str, Any], own: Mapping[str, Tensor | None], weights: Mapping[int, Any]
) -> QuantizedModule:
    """`weights` has, by number, the tensors of the parcel that holds each."""
    shared = {name: weights[record["weight"]].get(name) for name in WEIGHT_TENSORS}
    return layer_of(record, {**own, **shared})


def is_parcel(value: object) -> bool:
    """Of what stands under a weight's key."""
    return isinstance(value, Tensor) and value.dtype == torch.uint8 and value.dim() == 1


def open_parcels(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook of `load_state_dict`, by which `Trainer` reads its checkpoints. Pickles name it."""
    weights: dict[int, Any] = {}
    for name, layer in model.named_modules(prefix=prefix.rstrip("."), remove_duplicate=False):
        key = name if isinstance(layer, QuantizedStack) else f"{name}.weight"
        if isinstance(layer, QuantizedModule) and is_parcel(state.get(key)):
            record, own = unwrap(state.pop(key))
            weights.setdefault(record["weight"], own)
            state.update(layer_in(record, own, weights).state_dict(prefix=f"{name}."))
