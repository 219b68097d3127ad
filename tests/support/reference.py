"""The ops written out in stock PyTorch, and the comparisons that the accuracy contract sets."""

import torch
import torch.nn.functional as F

DTYPES = [torch.float32, torch.bfloat16, torch.float16]

# Name -> (arguments to test with, stock function).
ACTIVATIONS = {
    "none": ([], lambda y: y),
    "relu": ([], F.relu),
    "relu6": ([], F.relu6),
    "hardtanh": ([-0.5, 0.75], F.hardtanh),
    "clamp": ([-0.25, 2.0], torch.clamp),
    "leaky_relu": ([0.2], F.leaky_relu),
    "prelu": ([], None),
    "elu": ([1.3], F.elu),
    "selu": ([], F.selu),
    "gelu": ([], F.gelu),
    "gelu_tanh": ([], lambda y: F.gelu(y, approximate="tanh")),
    "silu": ([], F.silu),
    "sigmoid": ([], torch.sigmoid),
    "hardsigmoid": ([], F.hardsigmoid),
    "hardswish": ([], F.hardswish),
    "mish": ([], F.mish),
    "tanh": ([], torch.tanh),
    "softplus": ([2.0, 7.0], F.softplus),
    "softsign": ([], F.softsign),
}


def epilogue(y, trailing_axes, arguments):
    a = {k: v.to(y.dtype) if torch.is_tensor(v) else v for k, v in arguments.items()}

    def per_channel(name, default):
        return a[name].reshape(-1, *[1] * trailing_axes) if a.get(name) is not None else default

    y = y + per_channel("bias", 0)
    if "norm_mean" in a:
        y = (y - per_channel("norm_mean", 0)) / (per_channel("norm_var", 1) + a["norm_eps"]).sqrt()
        y = y * per_channel("norm_weight", 1) + per_channel("norm_bias", 0)
    if "before" in a:
        y = y + a["before"]
    name = a.get("activation", "none")
    if name == "prelu":
        y = torch.where(y > 0, y, y * per_channel("slope", None))
    else:
        y = ACTIVATIONS[name][1](y, *a.get("activation_args", []))
    if "after" in a:
        y = y * a["after"] if a.get("after_op") == "mul" else y + a["after"]
    return y


def _exact_operands(input, weight, dtype):
    return (t.to(dtype or weight.dtype).double() for t in (input, weight))


def linear(input, weight, dtype=None, **tail):
    """In float64, on operands rounded as the op rounds them."""
    return epilogue(F.linear(*_exact_operands(input, weight, dtype)), 0, tail)


def convolution(
    input, weight, stride=(1,), padding=(0,), dilation=(1,), groups=1, transposed=False,
    output_padding=(0,), dtype=None, **tail,
):  # fmt: skip
    x, w = _exact_operands(input, weight, dtype)
    axes = w.dim() - 2
    if len(padding) == 2 * axes:
        x = F.pad(x, [padding[i + side] for i in reversed(range(axes)) for side in (0, axes)])
        padding = [0]
    if transposed:
        convolve = getattr(F, f"conv_transpose{axes}d")
        y = convolve(x, w, None, stride, padding, output_padding, groups, dilation)
    else:
        y = getattr(F, f"conv{axes}d")(x, w, None, stride, padding, dilation, groups)
    return epilogue(y, axes, tail)


def assert_close(actual, exact):
    """Within 2e-5 of the largest finite exact output, and one rounding to the result's dtype.

    Infinities and integers must be equal. A NaN never passes, since it would agree with any fault
    upstream of it: a test that expects one says so with `equal_nan`.
    """
    assert actual.shape == exact.shape
    actual_dtype, actual, exact = actual.dtype, actual.detach(), exact.detach()
    if actual.is_complex() or exact.is_complex():
        actual, exact = (torch.stack([t.real, t.imag]) for t in (actual, exact))
    if not (actual.is_floating_point() or exact.is_floating_point()):
        assert torch.equal(actual, exact), "the integers differ"
        return
    assert not exact.isnan().any(), "the reference holds a NaN"
    actual, exact, infinite = actual.double(), exact.double(), exact.isinf()
    if infinite.any():
        assert torch.equal(actual[infinite], exact[infinite]), "the infinities differ"
        actual, exact = actual[~infinite], exact[~infinite]
    if exact.numel() == 0:
        return
    allowed = 2e-5 * exact.abs().max()
    if actual_dtype in (torch.bfloat16, torch.float16):
        info = torch.finfo(actual_dtype)
        allowed = allowed + exact.abs().clamp(min=info.tiny) * info.eps / 2
    error = (actual - exact).abs()
    assert (error <= allowed).all(), f"error {error.max():.3g}, largest {exact.abs().max():.3g}"


def assert_same_strides(actual, expected):
    """Along the axes that have more than one element."""
    axes = zip(expected.shape, actual.stride(), expected.stride(), strict=True)
    assert all(n == 1 or a == b for n, a, b in axes), (actual.stride(), expected.stride())


def assert_same(actual, stock):
    """The same answer, dtype and layout as a stock model gave."""
    if not torch.is_tensor(stock):
        assert type(actual) is type(stock)
        if isinstance(stock, dict):
            assert actual.keys() == stock.keys()
            actual, stock = list(actual.values()), list(stock.values())
        if not isinstance(stock, tuple | list):
            assert actual == stock
            return
        for pair in zip(actual, stock, strict=True):
            assert_same(*pair)
        return
    assert actual.dtype == stock.dtype
    assert_close(actual, stock)
    if stock.numel():
        assert_same_strides(actual, stock)


def rms_error(actual, exact):
    return (actual.double() - exact.double()).square().mean().sqrt().item()
