"""IPEX's rotary embedding, in stock ops."""

import torch
from torch import Tensor, nn


def _turned(x: Tensor, sin: Tensor, cos: Tensor, by_halves: bool) -> Tensor:
    """`sin` and `cos` have one value for each pair. Later features stay as they are."""
    pairs = sin.shape[-1]
    if 2 * pairs > x.shape[-1]:
        raise ValueError(f"cannot turn {2 * pairs} features of a head that has {x.shape[-1]}")
    turning, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    axis = -2 if by_halves else -1
    first, second = turning.unflatten(-1, (2, pairs) if by_halves else (pairs, 2)).unbind(axis)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis)
    return torch.cat([turned.flatten(-2).to(x.dtype), rest], -1)


def rotary_embedding(
    query: Tensor,
    key: Tensor,
    sin: Tensor,
    cos: Tensor,
    rotary_dim: int,
    rotary_half: bool,
    position_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Turns both in place. They are [..., token, head, feature], and the tables [token, angle]."""
    tables = [t.reshape(-1, t.shape[-1])[:, : rotary_dim // 2] for t in (sin, cos)]
    if position_ids is None:
        has_row_for_each = len(tables[0]) == query.shape[:-2].numel()
        tokens = query.shape[:-2] if has_row_for_each else query.shape[-3:-2]
        position_ids = torch.arange(tokens.numel(), device=query.device).view(tokens)
    sin, cos = (t[position_ids].unsqueeze(-2) for t in tables)
    for x in (query, key):
        x.copy_(_turned(x, sin, cos, rotary_half).view_as(x))
    return query, key


class RotaryEmbedding(nn.Module):
    apply_function = staticmethod(rotary_embedding)

    def __init__(
        self,
        max_position_embeddings: int,
        pos_embd_dim: int,
        base: float = 10000,
        backbone: str | None = None,
        extra_rope_config: dict[str, object] | None = None,
    ) -> None:
        super().__init__()
        if extra_rope_config:
            raise ValueError(
                "RotaryEmbedding: for extra_rope_config, pass your own angles to apply_function"
            )
        self.features, self.base = pos_embd_dim, base

    def forward(
        self,
        x: Tensor,
        position_ids: Tensor,
        num_head: int,
        head_dim: int,
        offset: int,
        rotary_ndims: int,
        seq_len: int | None = None,
    ) -> Tensor:
        """A single position is the first token's. Pairs are neighbours if `offset` is 1."""
        if offset not in (1, rotary_ndims // 2) or rotary_ndims > self.features:
            raise ValueError(
                f"RotaryEmbedding: expected rotary_ndims of at most {self.features} and an offset "
                f"of 1 or half that, but got {rotary_ndims} and {offset}"
            )
        if position_ids.numel() == 1:
            position_ids = position_ids.reshape(1, 1) + torch.arange(x.shape[1], device=x.device)
        steps = torch.arange(0, rotary_ndims, 2, device=x.device, dtype=torch.float32)
        angles = position_ids[..., None, None] * (1 / self.base ** (steps / self.features))
        heads = x.reshape(*x.shape[:2], num_head, head_dim)
        return _turned(heads, angles.sin(), angles.cos(), offset > 1).reshape(x.shape)
