"""Checks one call of an op against its reference and its form on the meta device."""

import reference
import torch
from reference import assert_close, assert_same_strides

ops = torch.ops.intel_ext


def check(op, call):
    tensors = {name: value for name, value in call.items() if torch.is_tensor(value)}
    before = {name: value.clone() for name, value in tensors.items()}
    result = getattr(ops, op)(**call)
    assert_close(result, getattr(reference, op)(**call))
    assert all(torch.equal(tensors[name], before[name]) for name in tensors)

    on_meta = {
        **call,
        **{k: v.new_empty_strided(v.shape, v.stride(), device="meta") for k, v in tensors.items()},
    }
    twin = getattr(ops, op)(**on_meta)
    assert (result.shape, result.dtype) == (twin.shape, twin.dtype)
    assert_same_strides(result, twin)
