"""Times single operators, and Mask R-CNN, beside stock's and torchvision's."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import intel_ext

Case = tuple[str, Callable[[], Any], Callable[[], Any]]  # name, ours, stock


def boxes(count: int, extent: float, largest: float) -> torch.Tensor:
    corners = torch.rand(count, 2) * (extent - largest)
    return torch.cat([corners, corners + 8 + torch.rand(count, 2) * (largest - 8)], 1)


def detection() -> Iterator[Case]:
    x, rois = torch.randn(1, 256, 200, 272, requires_grad=True), [boxes(1000, 800, 300)]
    pools = [partial(m.roi_align, x, rois, 7, 0.25, 2) for m in (intel_ext.ops, torchvision.ops)]
    yield "roi_align, 1,000 boxes", *pools
    upstream = torch.randn(1000, 256, 7, 7)
    backwards = [partial(torch.autograd.grad, pool(), x, upstream, True) for pool in pools]
    yield "its backward pass", *backwards
    call = boxes(10_000, 1000, 200), torch.rand(10_000), 0.5
    yield "nms, 10,000 boxes", *(partial(m.nms, *call) for m in (intel_ext.ops, torchvision.ops))


def mask_rcnn() -> Iterator[Case]:
    model = torchvision.models.detection.maskrcnn_resnet50_fpn(
        weights_backbone=None, box_score_thresh=0
    )
    x = [torch.rand(3, 480, 640)]
    for module in model.backbone.modules():  # untrained, its activations would grow without bound
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.backbone(torch.randn(2, 3, 224, 224))
        yield "Mask R-CNN", partial(intel_ext.optimize(model.eval()), x), partial(model, x)


def embeddings() -> Iterator[Case]:
    bags = [nn.EmbeddingBag(100_000, 64, mode="sum") for _ in range(26)]
    merged = intel_ext.nn.MergedEmbeddingBag(bags)
    with torch.no_grad():
        for batch, length in ((128, 1), (2048, 1), (2048, 10)):
            indices = [torch.randint(100_000, (batch * length,)) for _ in bags]
            lookup = indices, [torch.arange(batch) * length] * 26
            separate = partial(lambda *lists: list(map(nn.Module.__call__, bags, *lists)), *lookup)
            yield f"26 tables, {batch} bags of {length}", partial(merged, *lookup), separate
        features, (rows, columns) = (
            torch.randn(27, 2048, 64).unbind(),
            torch.tril_indices(27, 27, -1),
        )

        def stock() -> torch.Tensor:
            stacked = torch.stack(features, 1)
            return torch.cat([features[0], (stacked @ stacked.mT)[:, rows, columns]], 1)

        yield "interaction", partial(intel_ext.nn.functional.interaction, *features), stock


def overrides() -> Iterator[Case]:
    """The last few have no override. They are set beside a plain copy of their result."""
    x = torch.randn(4, 128, 56, 56)
    last, rows = x.contiguous(memory_format=torch.channels_last), x.view(-1, 512)
    for name, call in {
        "softmax": partial(torch.softmax, rows, -1),
        "softmax, rows of 10": partial(torch.softmax, torch.randn(9999, 10), -1),
        "layer_norm": partial(F.layer_norm, rows, [512]),
        "group_norm": partial(F.group_norm, x, 32),
        "avg_pool2d": partial(F.avg_pool2d, x, 2),
        "avg_pool2d, channels-last": partial(F.avg_pool2d, last, 3, 1, 1),
        "max_pool2d": partial(torch.ops.intel_ext.max_pool2d, x, 2),
        "sum, channels-last": partial(last.sum, (2, 3)),
        "mean, channels-last": partial(last.mean, (2, 3)),
        "dropout": partial(F.dropout, x, 0.1),
    }.items():
        yield (
            name,
            intel_ext.overrides()(call),
            partial(F.max_pool2d, x, 2) if "max_" in name else call,
        )
    for name, call in {
        "cat": partial(torch.cat, [last, last], 1),
        "index_select": partial(rows.index_select, 0, torch.randint(len(rows), (4096,))),
        "nearest upsampling": partial(F.interpolate, last, scale_factor=2),
        "bilinear upsampling": partial(F.interpolate, last, scale_factor=2, mode="bilinear"),
        "group_norm, channels-last": partial(F.group_norm, last, 32),
    }.items():
        yield (
            f"{name} (a copy of its result, for ours)",
            *map(intel_ext.overrides(), (call().clone, call)),
        )


def seconds(call: Callable[[], Any]) -> float:
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < 0.03:
        call()
        calls += 1
    return (time.perf_counter() - start) / calls


def main() -> None:
    families = {f.__name__: f for f in (detection, embeddings, overrides, mask_rcnn)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=families, default=list(families))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.manual_seed(0)
    for family in options.families:
        for name, ours, stock in families[family]():
            pairs = [(seconds(ours), seconds(stock)) for _ in range(options.rounds + 1)][1:]
            ratio = statistics.median(b / a for a, b in pairs)
            milliseconds = statistics.median(a for a, _ in pairs) * 1e3
            print(f"{name:60}{milliseconds:9.2f} ms {ratio:6.2f} times as fast")


if __name__ == "__main__":
    main()
