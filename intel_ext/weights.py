"""The model's weights: which modules have them, and whether edits to them can be noticed."""

import mmap
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import nn

from . import _C
from .nn.quantized import QuantizedEmbedding, QuantizedLayer


def own_weights(module: nn.Module) -> Iterator[torch.Tensor]:
    """The module's own tensors that a convolution or linear layer could take as its weight."""
    if isinstance(module, nn.Embedding | nn.EmbeddingBag | QuantizedEmbedding):
        return
    if isinstance(module, QuantizedLayer):
        yield module.weight_levels
        return
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        if nn.parameter.is_lazy(tensor) or (tensor.dim() >= 2 and tensor.is_floating_point()):
            yield tensor


def _extent(tensor: torch.Tensor) -> range:
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def move_into_own_memory(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Clones the weights that will be packed, where they lie in memory that cannot be watched.

    That is a mapped file, as after `from_pretrained`. Weights that overlap another tensor or are
    shared with other processes stay where they are, and are packed on each call.
    """
    foreign = {
        id(t): t
        for t in (*model.parameters(), *model.buffers())
        if _C.is_plain_tensor(t) and t.is_cpu and t.numel() and not _C.can_be_watched(t)
    }
    extents = sorted(((_extent(t), key) for key, t in foreign.items()), key=lambda e: e[0].start)
    overlaps: dict[int, bool] = defaultdict(bool)
    reach, holder = 0, 0
    for extent, key in extents:
        if extent.start < reach:
            overlaps[key] = overlaps[holder] = True
        if extent.stop > reach:
            reach, holder = extent.stop, key

    for module in model.modules():
        for weight in own_weights(module):
            if foreign.pop(id(weight), None) is None or overlaps[id(weight)] or weight.is_shared():
                continue
            if weight.dim() > 2 or _C.packs_linear_weight(weight, dtype or weight.dtype):
                with torch.inference_mode(weight.is_inference()):
                    weight.data = weight.detach().clone()
            elif weight.is_contiguous():
                # The kernel's prefetches crawl on pages that have not been read yet.
                weight.detach().view(-1)[:: mmap.PAGESIZE // weight.element_size()].sum()
