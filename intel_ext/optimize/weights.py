"""The model's weights: which modules have them, and whether edits to them can be noticed."""

import gc
import mmap
import os
from collections.abc import Iterator

import torch
from torch import nn

from .. import _C
from ..nn.quantized import QuantizedEmbedding, QuantizedModule


def own_weights(module: nn.Module) -> Iterator[torch.Tensor]:
    """The module's own tensors that a convolution or linear layer could take as its weight."""
    if isinstance(module, nn.Embedding | nn.EmbeddingBag | QuantizedEmbedding):
        return
    if isinstance(module, QuantizedModule):
        yield module.weight_levels
        return
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        if nn.parameter.is_lazy(tensor) or (tensor.dim() >= 2 and tensor.is_floating_point()):
            yield tensor


def move_out_of_files(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Those that need a packed copy: a mapped file, as after `from_pretrained`, cannot be watched.

    Other memory that torch does not own has an owner who may still use it, and stays where it is.
    """
    for module in model.modules():
        for weight in own_weights(module):
            if not (_C.is_plain_tensor(weight) and _C.lies_in_private_file(weight)):
                continue
            if weight.dim() > 2 or _C.packs_linear_weight(weight, dtype or weight.dtype):
                _C.move_into_own_memory(weight)
            elif weight.is_contiguous():
                # The kernel's prefetches crawl on pages that have not been read yet.
                weight.detach().view(-1)[:: mmap.PAGESIZE // weight.element_size()].sum()


def gather_into_huge_pages(model: nn.Module) -> None:
    """Weights move out of a mapped file too, unless they are so many that paging may be meant."""
    own = (t for m in model.modules() for t in (*m.parameters(False), *m.buffers(False)))
    tensors = [t for t in {id(t): t for t in own}.values() if _C.is_plain_tensor(t) and t.is_cpu]
    mapped = list(filter(_C.lies_in_private_file, tensors))
    if sum(t.nbytes for t in mapped) < os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE / 4:
        for tensor in filter(_C.lies_in_private_file, mapped):  # tied ones move once
            _C.move_into_own_memory(tensor)
    _C.gather_weights(tensors)


def _note_earlier_loans() -> None:
    """Of weights, to NumPy or DLPack. From our import on, csrc/python/loans.cpp sees them."""
    things = gc.get_objects()
    tensors = [t for t in things if _C.is_plain_tensor(t) and t.is_cpu]
    modules = [vars(m) for m in things if issubclass(type(m), nn.Module)]
    held = {id(t) for m in modules for t in (*m.values(), *m.get("_buffers", {}).values())}
    own = {id(t): t for t in tensors if isinstance(t, nn.Parameter) or id(t) in held}
    weights = {t.untyped_storage()._cdata for t in own.values()}
    for alias in tensors if weights else ():
        storage = alias.untyped_storage()
        # A capsule holds its tensor, and an array forbids a resize.
        is_lent = alias._use_count() > 1 or not storage.resizable()
        if is_lent and storage._cdata in weights and id(alias) not in own:
            _C.note_loan(alias)


_note_earlier_loans()
