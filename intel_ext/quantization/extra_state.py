"""What `get_extra_state` returns, as JSON and tensors. Reading it runs no code from the file."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_CONTAINERS: dict[str, Any] = {c.__name__: c for c in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {c.__name__: c for c in (dict, OrderedDict)}


def encode(value: Any, where: str, keep: Callable[[Tensor], str]) -> Any:
    """A JSON scalar, or [kind, content]. `keep` stores a tensor, and returns its name."""
    cls = type(value)  # a subclass would come back as its base
    kind, numpy = cls.__name__, sys.modules.get("numpy")
    if value is None or cls in (bool, int, float, str):
        return value
    if cls in _CONTAINERS.values():
        return [kind, [encode(item, f"{where}[{i}]", keep) for i, item in enumerate(value)]]
    if cls in _MAPPINGS.values():
        return [kind, [[encode(v, f"{where}[{k!r}]", keep) for v in (k, value[k])] for k in value]]
    if cls in (Tensor, nn.Parameter):
        return [kind, [keep(value), value.requires_grad]]
    if cls in (complex, torch.dtype, torch.device):
        return [kind, str(value)]
    if cls is bytes:
        return [kind, value.hex()]
    is_numpy = numpy and (cls is numpy.ndarray or isinstance(value, numpy.generic))
    if is_numpy and value.dtype.kind in "biufc" and value.dtype.isnative:
        tensor = torch.from_numpy(value[...].copy())
        return [kind if kind == "ndarray" else "generic", keep(tensor)]
    raise TypeError(
        f"{where} is a {kind}, which only a pickle could hold: have get_extra_state return "
        "tensors, arrays, numbers, strings, and lists, tuples, sets or dicts of them"
    )


def decode(encoded: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(encoded, list):
        return encoded
    kind, content = encoded
    if kind in _CONTAINERS:
        return _CONTAINERS[kind]([decode(item, tensors) for item in content])
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]((decode(k, tensors), decode(v, tensors)) for k, v in content)
    readers: dict[str, Callable[[], Any]] = {
        "Tensor": lambda: tensors[content[0]].requires_grad_(content[1]),
        "Parameter": lambda: nn.Parameter(tensors[content[0]], content[1]),
        "ndarray": lambda: tensors[content].numpy(),
        "generic": lambda: tensors[content].numpy()[()],
        "complex": lambda: complex(content),
        "dtype": lambda: torch.empty(0, dtype=vars(torch)[content.removeprefix("torch.")]).dtype,
        "device": lambda: torch.device(content),
        "bytes": lambda: bytes.fromhex(content),
    }
    return readers[kind]()
