"""Runs a function in both directions, with a fixed seed."""

import torch


def _tensors(value):
    if torch.is_tensor(value):
        return [value] if value.is_floating_point() else []
    return [t for item in value or () for t in _tensors(item)]


def passes(function, points, order=1):
    """Its results and their gradients; or with an `order` of 2, those of a penalty on these."""
    torch.manual_seed(1)
    results = _tensors(function())
    draw = torch.Generator().manual_seed(2)
    upstream = [torch.randn(r.shape, generator=draw).bfloat16().to(r.dtype) for r in results]
    found = torch.autograd.grad(results, points, upstream, create_graph=order > 1)
    if order > 1:
        penalty = sum(g.square().sum() for g in found)
        found = torch.autograd.grad(penalty, points, materialize_grads=True)
    return [*(r.detach() for r in results), *found, torch.rand(4)]


def model_passes(model, *inputs, order=1):
    points = [t for t in (*_tensors(inputs), *model.parameters()) if t.requires_grad]
    return passes(lambda: model(*inputs), points, order)
