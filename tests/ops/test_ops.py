"""The ops as citizens of the dispatcher: fake tensors, autograd, autocast and bad arguments."""

import pytest
import reference
import torch
from paths import ROOT
from processes import run
from reference import ACTIVATIONS, assert_close

ops = torch.ops.intel_ext


def arguments(op, dtype=torch.float32, **changes):
    shapes = {
        "linear": {"input": (3, 5), "weight": (4, 5), "before": (3, 4), "after": (4,)},
        "convolution": {
            "input": (2, 3, 5, 5),
            "weight": (4, 3, 3, 3),
            "before": (2, 4, 3, 3),
            "after": (4, 1, 1),
        },
    }[op]
    shapes |= dict.fromkeys(["bias", "norm_mean", "norm_weight", "norm_bias"], (4,))
    call = {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()}
    call |= {"norm_var": torch.rand(4, dtype=dtype) + 0.5, "norm_eps": 1e-3, "activation": "gelu"}
    return call | changes


def with_gradients(call):
    fixed = ("norm_mean", "norm_var")
    return {k: v.requires_grad_() for k, v in call.items() if torch.is_tensor(v) and k not in fixed}


both_ops = pytest.mark.parametrize("op", ["linear", "convolution"])


@both_ops
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("changes", [{}, {"dtype": torch.bfloat16, "activation": "relu"}])
def test_opcheck(op, gradients, changes):
    call = arguments(op, **changes)
    if gradients:
        with_gradients(call)
    torch.library.opcheck(getattr(ops, op).default, (call.pop("input"), call.pop("weight")), call)


@pytest.mark.parametrize(
    ("input", "weight", "geometry"),
    [
        ((2, 4, 9), (6, 2, 3), {"groups": 2, "channels_last": True}),
        ((4, 9, 9), (6, 4, 2, 2), {"padding": [0, 0, 1, 1], "channels_last": True}),
        ((2, 4, 5, 5), (4, 3, 3, 3), {"transposed": True, "stride": [2]}),
        ((2, 2, 4, 4, 4), (3, 2, 2, 2, 2), {}),
    ],
)
def test_opcheck_of_each_geometry(input, weight, geometry):
    torch.library.opcheck(
        ops.convolution.default, (torch.randn(input), torch.randn(weight)), geometry
    )


@both_ops
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_gradients_match_stock(op, name):
    call = arguments(op, activation=name, activation_args=ACTIVATIONS[name][0], after_op="mul")
    if name == "prelu":
        call["slope"] = torch.randn(4)
    leaves = list(with_gradients(call).values())
    ours = torch.autograd.grad(getattr(ops, op)(**call).square().sum(), leaves)
    stock = torch.autograd.grad(getattr(reference, op)(**call).square().sum(), leaves)
    for pair in zip(ours, stock, strict=True):
        assert_close(*pair)


@both_ops
def test_gradcheck_in_both_directions(op):
    call = arguments(op, torch.double)
    leaves = with_gradients(call)

    def function(*values):
        return getattr(ops, op)(**(call | dict(zip(leaves, values, strict=True))))

    assert torch.autograd.gradcheck(function, tuple(leaves.values()), check_forward_ad=True)


@both_ops
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_picks_the_dtype_and_keeps_gradients(op, dtype):
    call = arguments(op)
    del call["before"], call["after"]
    with torch.autocast("cpu", dtype):
        assert getattr(ops, op)(**call).dtype == dtype
        assert getattr(ops, op)(**arguments(op)).dtype == torch.float32  # promoted by a residual
        assert getattr(ops, op)(**arguments(op, torch.double)).dtype == torch.double
        call["weight"].requires_grad_()
        getattr(ops, op)(**call).sum().backward()
    assert call["weight"].grad.dtype == torch.float32


@both_ops
@pytest.mark.parametrize("name", ["before", "after"])
def test_residuals_broadcast_and_promote_as_in_stock(op, name):
    call = arguments(op)
    full = call["before"]
    for residual in (torch.stack([full, -full]), full.long(), full > 0, torch.tensor(2.5).double()):
        result = getattr(ops, op)(**(call | {name: residual}))
        assert result.dtype == torch.float32
        assert_close(result, getattr(reference, op)(**(call | {name: residual})))


@pytest.mark.parametrize("gradients", [False, True])
def test_match_layout(gradients):
    first = torch.randn(2, 3, 4, 5, requires_grad=gradients)
    last, turned = first.to(memory_format=torch.channels_last), first.mT.contiguous().mT
    for source, leader, expected in [
        (None, None, first),
        (last, None, last),
        (turned, None, first),
        (last, first, first),
        (last, torch.ones(3, 1, 1), last),
        (None, turned, turned),
    ]:
        result = ops.match_layout(last, source, leader)
        assert torch.equal(result, first)
        assert (result.stride(), result.requires_grad) == (expected.stride(), gradients)


def test_empty_tensors():
    assert ops.linear(torch.ones(0, 5), torch.ones(4, 5)).shape == (0, 4)
    assert ops.linear(torch.ones(3, 5), torch.ones(0, 5)).shape == (3, 0)
    assert ops.linear(torch.ones(3, 0), torch.ones(4, 0), torch.ones(4)).eq(1).all()
    empty = arguments("convolution", input=torch.ones(0, 3, 5, 5), before=None)
    assert ops.convolution(**empty).shape == (0, 4, 3, 3)


def test_lazily_negated_tensors_are_read_as_their_values():
    x, weight = torch.randn(3, 5), torch.randn(4, 5)
    assert_close(ops.linear(x._neg_view(), weight), reference.linear(-x, weight))


def shrunk(*shape):
    tensor = torch.randn(shape)
    tensor.untyped_storage().resize_(4)
    return tensor


@both_ops
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bias": torch.ones(5)}, r"'bias' to have shape \[4\]"),
        ({"bias": torch.ones(4, 1)}, r"'bias' to have shape \[4\]"),
        ({"bias": torch.ones(4, dtype=torch.int32)}, "'bias' to be float32"),
        ({"bias": torch.ones(4, dtype=torch.cfloat)}, "'bias' to be float32"),
        ({"bias": torch.ones(4, device="meta")}, "'bias' on the input's device"),
        ({"bias": torch.ones(4).to_sparse()}, "sparse|Sparse"),
        ({"norm_var": torch.ones(3)}, "'norm_var' to have shape"),
        ({"norm_var": None}, "needs both norm_mean and norm_var"),
        ({"norm_eps": -1.0}, "norm_eps"),
        ({"before": torch.ones(7)}, "'before' to broadcast"),
        ({"after": torch.ones(2, 2, 4, 3, 7)}, "'after' to broadcast"),
        ({"after_op": "sub"}, "after_op"),
        ({"activation": "rellu"}, "among none, relu.*'rellu'"),
        ({"activation_args": [1.0]}, "at most 0 arguments"),
        ({"activation": "elu", "activation_args": [float("nan")]}, "is NaN"),
        ({"activation": "prelu"}, "needs a slope"),
        ({"activation": "prelu", "slope": torch.ones(3)}, "1 or 4 slopes"),
        ({"out_dtype": torch.int8}, "expected a dtype among"),
        ({"weight": torch.ones(4)}, "expected a weight"),
        ({"input": torch.tensor(1.0)}, "expected an input"),
    ],
)
def test_bad_arguments_are_named(op, changes, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        getattr(ops, op)(**arguments(op, **changes))


@both_ops
@pytest.mark.parametrize("name", ["input", "weight", "bias", "norm_mean", "before", "after"])
def test_a_tensor_that_outgrew_its_storage_is_refused(op, name):
    call = arguments(op)
    call[name] = shrunk(*call[name].shape)
    with pytest.raises(RuntimeError, match=f"'{name}' needs .* bytes"):
        getattr(ops, op)(**call)


@both_ops
def test_mixed_dtypes_need_a_dtype(op):
    call = arguments(op)
    with pytest.raises(RuntimeError, match="same dtype"):
        getattr(ops, op)(call["input"].half(), call["weight"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stride": [0]}, "stride between 1"),
        ({"stride": [1, 1, 1]}, "stride to have one value"),
        ({"dilation": []}, "dilation to have one value"),
        ({"padding": [-1]}, "padding between 0"),
        ({"padding": [2**62]}, "padding between 0"),
        ({"padding": [2**31 - 1]}, "overflow|alloc"),
        ({"output_padding": [1]}, "output_padding"),
        ({"groups": 0}, "groups to divide"),
        ({"groups": 3}, "groups to divide"),
        ({"groups": 2}, "expected 6 input channels"),
        ({"dilation": [3]}, "spans 7 positions.*only 5"),
        ({"weight": torch.ones(4, 3, 0, 3)}, "kernel size"),
    ],
)
def test_bad_geometry_is_named(changes, message):
    call = {"input": torch.ones(2, 3, 5, 5), "weight": torch.ones(4, 3, 3, 3)}
    with pytest.raises(RuntimeError, match=message):
        ops.convolution(**(call | changes))


def test_the_table_of_ops_is_current():
    docs = ROOT / "docs"
    assert run(docs / "make_op_table.py").stdout == (docs / "op-table.md").read_text()


@pytest.mark.parametrize("gradients", [False, True])
def test_add_norm_passes_opcheck(gradients):
    tensors = [torch.randn(shape, requires_grad=gradients) for shape in ((3, 8), (3, 8), 8, 8)]
    torch.library.opcheck(ops.add_norm.default, tensors)
