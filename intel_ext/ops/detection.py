"""ROIAlign and non-maximum suppression, with torchvision's signatures and results."""

from typing import Any

import torch
from torch import Tensor
from torch.jit.annotations import BroadcastingList2
from torch.nn.modules.utils import _pair


def roi_align(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Pools each box of `input` into `output_size` bins, by the mean of bilinear samples.

    Args:
        input: images of shape [batch, channels, height, width].
        boxes: rows of (image, x1, y1, x2, y2), or a list with each image's (x1, y1, x2, y2).
        output_size: the number of bins, or a pair for down and across.
        spatial_scale: takes the boxes' coordinates to the input's.
        sampling_ratio: samples along a bin's side; about one a pixel if it is not above 0.
        aligned: whether a pixel's centre lies at half its width, as in Detectron2.
    """
    rois = boxes if isinstance(boxes, Tensor) else _numbered(boxes, input)
    size = _pair(output_size)
    result: Tensor = torch.ops.intel_ext.roi_align(
        input, rois, float(spatial_scale), size[0], size[1], sampling_ratio, aligned
    )
    return result


def _numbered(boxes: list[Tensor], input: Tensor) -> Tensor:
    # At least fp32, since bf16 cannot count past 256.
    rows = [torch.zeros(0, 5, device=input.device)]
    for index, own in enumerate(boxes):
        if own.dim() != 2 or own.shape[1] != 4:
            raise ValueError(f"roi_align: expected boxes of shape [count, 4], but got {own.shape}")
        rows.append(torch.cat([torch.full_like(own[:, :1], index, dtype=torch.float32), own], 1))
    return torch.cat(rows)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The indices, best first, of the boxes that overlap no kept one above the threshold."""
    kept: Tensor = torch.ops.intel_ext.nms(boxes, scores, iou_threshold)
    return kept


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """`nms`, where only boxes with the same value in `idxs` suppress one another."""
    kept: Tensor = torch.ops.intel_ext.batched_nms(boxes, scores, idxs, iou_threshold)
    return kept


def _some_indices(boxes: Tensor, *rest: Any) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


torch.library.register_fake("intel_ext::nms", _some_indices)
torch.library.register_fake("intel_ext::batched_nms", _some_indices)
