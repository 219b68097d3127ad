"""Max pooling without the indices that stock's CPU kernel always computes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from .. import _C
from .vocabulary import describe


def max_pool2d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
    return_indices: Any = False,
) -> Any:
    ours = torch.ops.intel_ext.max_pool2d.default
    # Only torch's own function records the sizes that a trace passes it.
    pool = ours if _C.is_plain_tensor(input) and not torch._C._is_tracing() else torch.max_pool2d
    return pool(input, kernel_size, [] if stride is None else stride, padding, dilation, ceil_mode)


def use_our_pool(node: Node) -> None:
    if node.target in (F.max_pool2d, torch.max_pool2d) and describe(node):
        node.target = max_pool2d
