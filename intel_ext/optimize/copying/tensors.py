"""What `deepcopy` loses of tensors: shared memory, gradients and attributes."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ... import _C
from ...inspection.reach import plain_data
from .refusal import CopyRefused

_ALIGNMENT = 64  # bytes; a multiple of every element's size


def _span(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.element_size()


def _overlapping(tensors: list[Tensor]) -> Iterator[list[tuple[int, Tensor]]]:
    """Groups of tensors that share memory, each with its address, lowest first."""
    placed = [(_C.address_of(tensor), tensor) for tensor in tensors]
    group: list[tuple[int, Tensor]] = []
    end = 0
    for address, tensor in sorted(placed, key=lambda pair: pair[0]):
        if address >= end:
            yield group
            group = []
        group.append((address, tensor))
        end = max(end, address + _span(tensor))
    yield group


def _view(storage: torch.UntypedStorage, dtype: torch.dtype, *geometry: Any) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *geometry)


def _tie(group: list[tuple[int, Tensor]], memo: dict[int, Any]) -> None:
    start = group[0][0] // _ALIGNMENT * _ALIGNMENT
    end = max(address + _span(tensor) for address, tensor in group)
    memory = torch.zeros(end - start, dtype=torch.uint8, device=group[0][1].device)
    for address, tensor in group:
        offset, size, span = address - start, tensor.element_size(), _span(tensor)
        first = tensor.storage_offset() * size
        memory[offset : offset + span] = _view(tensor.untyped_storage(), torch.uint8, first, [span])
        geometry = offset // size, tensor.shape, tensor.stride()
        view = _view(memory.untyped_storage(), tensor.dtype, *geometry)
        if isinstance(tensor, nn.Parameter):
            copy.deepcopy(tensor, memo).data = view
        else:
            memo[id(tensor)] = view.requires_grad_(tensor.requires_grad)


def _copy_computed(tensor: Tensor, own: set[int], memo: dict[int, Any]) -> Tensor:
    """Pruning and weight_norm leave such tensors behind, and `deepcopy` refuses them."""
    base = tensor._base
    if base is None or id(base) not in own or not base.is_leaf:
        return tensor.detach().clone()
    new: Tensor = copy.deepcopy(base, memo)
    if (new.stride(), new.dtype) != (base.stride(), tensor.dtype):
        raise CopyRefused("an attribute is a view of a weight that is not dense")
    offset = tensor.storage_offset() - base.storage_offset() + new.storage_offset()
    return new.as_strided(tensor.shape, tensor.stride(), offset)


def copy_those_that_share_memory(tensors: list[Tensor], memo: dict[int, Any]) -> None:
    plain = [t for t in tensors if (d := plain_data(t)) is not None and d.numel() and not d.is_meta]
    leaves = [t for t in plain if t.is_leaf and not (t.is_conj() or t.is_neg())]
    for device in {tensor.device for tensor in leaves}:
        for group in _overlapping([tensor for tensor in leaves if tensor.device == device]):
            if len(group) > 1:
                _tie(group, memo)
    own = set(map(id, tensors))
    for tensor in tensors:
        if not tensor.is_leaf:
            memo[id(tensor)] = _copy_computed(tensor, own, memo)


def complete(original: Tensor, duplicate: Tensor, memo: dict[int, Any]) -> None:
    for name in vars(original).keys() - vars(duplicate).keys():
        vars(duplicate)[name] = copy.deepcopy(vars(original)[name], memo)
    if original.is_leaf and original.grad is not None:
        duplicate.grad = copy.deepcopy(original.grad, memo)
    if _C.is_plain_tensor(original) and original.is_cpu and original.is_shared():
        duplicate.share_memory_()
