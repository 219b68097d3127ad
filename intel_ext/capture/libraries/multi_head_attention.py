"""What a trace takes for `nn.MultiheadAttention`, where stock takes its fast path without masks.

Its `forward` asks whether its three inputs are one tensor, which stand-ins cannot always tell.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..tracer import stock
from ..tracer.decline import Decline
from ..tracer.interfaces import Interfaces
from ..tracer.objects import StandIn

_FORWARD = nn.MultiheadAttention.forward


def _leave_to_stock() -> None:
    raise Decline("is not plain self-attention in eval mode, without masks or gradients")


def _self_attention(module: Any, x: Tensor, *idle: Any, **also_idle: Any) -> tuple[Tensor, None]:
    weight, bias = module.in_proj_weight, module.in_proj_bias
    extras = module.bias_k, module.bias_v
    if (
        torch.is_grad_enabled()
        or not torch.backends.mha.get_fastpath_enabled()
        or module.training
        or module.add_zero_attn
        or module.num_heads % 2
        or not (module.batch_first and module._qkv_same_embed_dim and extras == (None, None))
        or bias is None
        or module.out_proj.bias is None
        or module.head_dim * module.num_heads != module.embed_dim
        or not (x.dim() == 3 and x.is_cpu and x.dtype == weight.dtype == bias.dtype)
    ):
        _leave_to_stock()
    batch, tokens, width = x.shape
    heads = F.linear(x, weight, bias).view(batch, tokens, 3, module.num_heads, module.head_dim)
    query, key, value = heads.permute(2, 0, 3, 1, 4).unbind(0)
    # Stock scales ahead of the product, which then overflows later.
    y = F.scaled_dot_product_attention(
        query * module.head_dim**-0.5, key, value, scale=1.0
    ).transpose(1, 2)
    out = module.out_proj
    return F.linear(y.reshape(batch, tokens, width), out.weight, out.bias), None


def _if_plain(forward: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    given = inspect.signature(forward).bind(*args, **kwargs).arguments
    if (
        not given["query"] is given["key"] is given["value"]
        or given.get("need_weights") is not False
        or any(given.get(name) is not None for name in ("key_padding_mask", "attn_mask"))
        or given.get("is_causal", False) is not False
        or torch.is_autocast_enabled()
    ):
        _leave_to_stock()
    return _self_attention, (given["self"], given["query"])


INTERFACES = Interfaces(
    unwrappers={_FORWARD.__code__: _if_plain} if stock.is_torchs(_FORWARD) else {},
    modelled=[(_leave_to_stock, lambda world: StandIn(_leave_to_stock, call=_leave_to_stock))],
)
