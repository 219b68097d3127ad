"""Many embedding tables in one call."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .fused import is_observed
from .table_step import SteppingLookup, check_tables, refuse, watch_training

_ops = torch.ops.intel_ext


class MergedEmbeddingBag(nn.ModuleList):
    """A list of `nn.EmbeddingBag`s that are all looked up in one call.

    It shares the bags, and has the `state_dict` of a `ModuleList` of them. With `lr`, the backward
    pass of a module in training mode takes a step of SGD on the rows that were used, and leaves no
    gradient for an optimizer. What needs that gradient, as a GradScaler or clipping does, raises.

        merged = MergedEmbeddingBag(bags)
        pooled = merged(indices, offsets)  # a list with an entry for each table, as these two are
    """

    def __init__(self, bags: Iterable[nn.EmbeddingBag] = (), lr: float | None = None) -> None:
        super().__init__(bags)
        if lr is not None and not lr >= 0:
            raise ValueError(f"MergedEmbeddingBag: lr must be 0 or more, but got {lr}")
        self.lr = lr
        self._check_bags()
        if lr is not None:
            watch_training()

    @classmethod
    def from_embeddingbag_list(
        cls, bags: Iterable[nn.EmbeddingBag], lr: float | None = None
    ) -> "MergedEmbeddingBag":
        """IPEX's spelling of the constructor."""
        return cls(bags, lr)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        if isinstance(found, MergedEmbeddingBag):
            found.lr, found.training = self.lr, self.training
        return found

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name in self._modules:
            if f"{prefix}weights.{name}" in state_dict:  # as IPEX saved it
                table = state_dict.pop(f"{prefix}weights.{name}")
                state_dict.setdefault(f"{prefix}{name}.weight", table)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _check_bags(self) -> list[Any]:
        bags: list[Any] = list(self._modules.values())
        for index, bag in enumerate(bags):
            if not isinstance(bag, nn.EmbeddingBag):
                raise TypeError(f"MergedEmbeddingBag: table {index} is no nn.EmbeddingBag: {bag!r}")
            has_extras = bag.padding_idx is not None or bag.max_norm is not None
            if bag.mode == "max" or bag.scale_grad_by_freq or has_extras:
                raise ValueError(
                    f"MergedEmbeddingBag: table {index} must sum or average, with no padding_idx, "
                    "max_norm or scale_grad_by_freq"
                )
            first = bags[0]
            if bag.sparse != first.sparse or bag.include_last_offset != first.include_last_offset:
                raise ValueError(
                    f"MergedEmbeddingBag: table {index} differs from the first in sparse "
                    "or include_last_offset"
                )
        return bags

    def forward(
        self, indices: Sequence[Tensor], offsets: Sequence[Tensor | None] | None = None
    ) -> list[Tensor]:
        """Indices of shape [bags, length] take no offsets."""
        bags = self._check_bags()
        offsets = [None] * len(bags) if offsets is None else offsets
        if not len(indices) == len(offsets) == len(bags) > 0:
            raise ValueError(
                f"MergedEmbeddingBag: expected indices and offsets for each of {len(bags)} tables, "
                f"but got {len(indices)} and {len(offsets)}"
            )
        if not all(map(_is_plain, bags)):
            if self.lr is not None:
                refuse("no table may have its own forward, hooks or a computed weight", ValueError)
            return [bag(*pair) for bag, *pair in zip(bags, indices, offsets, strict=True)]
        last = bags[0].include_last_offset
        flat, starts = zip(*map(_flattened, indices, offsets, [last] * len(bags)), strict=True)
        lookup = flat, starts, [int(bag.mode == "mean") for bag in bags], last
        weights = [bag.weight for bag in bags]
        if self.lr is not None and self.training and torch.is_grad_enabled():
            check_tables(bags)
            return list(SteppingLookup.apply(self, lookup, bags[0].sparse, *weights))
        pooled: list[Tensor] = _ops.merged_embedding_bag(weights, *lookup, bags[0].sparse)
        return pooled


def _flattened(indices: Tensor, offsets: Tensor | None, last: bool) -> tuple[Tensor, Tensor]:
    if offsets is not None:
        return indices, offsets
    if indices.dim() != 2:
        raise ValueError("MergedEmbeddingBag: indices need offsets, unless they are [bags, length]")
    bags, length = indices.shape
    return indices.flatten(), torch.arange(bags + int(last), device=indices.device) * length


def _is_plain(bag: nn.EmbeddingBag) -> bool:
    """Whether calling it does nothing but look up its weight."""
    kind, stock = type(bag), nn.EmbeddingBag
    is_stock = kind.forward is stock.forward and kind.__call__ is stock.__call__
    return is_stock and not is_observed(bag) and "weight" in bag._parameters
