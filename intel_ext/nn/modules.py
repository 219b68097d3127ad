"""IPEX's names for the merged embedding tables."""

from collections.abc import Iterable

from torch import nn

from .embedding import MergedEmbeddingBag


class MergedEmbeddingBagWithSGD(MergedEmbeddingBag):
    """`MergedEmbeddingBag`, with an `lr` of 0.01 by default."""

    def __init__(self, bags: Iterable[nn.EmbeddingBag] = (), lr: float | None = None) -> None:
        super().__init__(bags, 0.01 if lr is None else lr)


__all__ = ["MergedEmbeddingBag", "MergedEmbeddingBagWithSGD"]
