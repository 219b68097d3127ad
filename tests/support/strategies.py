"""Hypothesis strategies for the ops' arguments."""

import ctypes
import mmap

import torch
from hypothesis import strategies as st
from reference import ACTIVATIONS, DTYPES

LAYOUTS = ["contiguous", "channels_last", "sliced", "sliced_channels_last", "reversed", "expanded"]


def tensor(shape, layout="contiguous", dtype=torch.float32, scale=1.0):
    """Random values. The gaps of a sliced tensor hold NaN, which shows if they are read."""
    values = (torch.randn(shape) * scale).to(dtype)
    if layout == "expanded":
        return values[:1].expand(shape)
    order = list(range(len(shape)))
    if layout.endswith("channels_last") and len(shape) > 2:
        order = [0, *order[2:], 1]
    elif layout == "reversed":
        order.reverse()
    margin = 3 if layout.startswith("sliced") else 0
    storage = torch.full([shape[axis] + margin for axis in order], torch.nan, dtype=dtype)
    view = storage.permute([order.index(axis) for axis in range(len(shape))])
    return view[tuple(slice(margin // 2, margin // 2 + size) for size in shape)].copy_(values)


def fenced(values, at_end):
    """A copy that begins or ends at a page that cannot be read."""
    page = mmap.PAGESIZE
    inside = -(-values.nbytes // page) * page
    memory = mmap.mmap(-1, inside + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for address in (start, start + page + inside):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(page), 0) == 0
    offset = page + (inside - values.nbytes if at_end else 0)
    flat = torch.frombuffer(memory, dtype=values.dtype, count=values.numel(), offset=offset)
    dense = torch.empty_like(values)
    return flat.as_strided(dense.shape, dense.stride()).copy_(values)


def size(*ranges):
    return st.one_of(*(st.integers(low, high) for low, high in ranges))


@st.composite
def precisions(draw):
    """(input dtype, weight dtype, the op's `dtype` argument)"""
    dtype = draw(st.sampled_from(DTYPES))
    if draw(st.booleans()):
        return dtype, dtype, None
    return draw(st.sampled_from(DTYPES)), draw(st.sampled_from(DTYPES)), dtype


@st.composite
def tails(draw, shape, channel_axis):
    channels = shape[channel_axis]

    def per_channel(count=channels):
        return tensor([count], draw(st.sampled_from(LAYOUTS)), draw(st.sampled_from(DTYPES)))

    def residual():
        sizes = list(shape)
        if draw(st.integers(0, 3)) == 0:
            sizes = [draw(st.sampled_from([1, n])) for n in sizes][draw(st.integers(0, 1)) :] or [1]
        return tensor(sizes, draw(st.sampled_from(LAYOUTS)), draw(st.sampled_from(DTYPES)))

    name = draw(st.sampled_from(list(ACTIVATIONS)))
    tail = {"activation": name, "activation_args": ACTIVATIONS[name][0]}
    if name == "prelu":
        tail["slope"] = per_channel(draw(st.sampled_from([1, channels])))
    if draw(st.booleans()):
        tail["bias"] = per_channel()
    if draw(st.booleans()):
        tail.update(norm_mean=per_channel(), norm_var=per_channel().abs() + 0.5, norm_eps=1e-3)
        if draw(st.booleans()):
            tail.update(norm_weight=per_channel(), norm_bias=per_channel())
    if draw(st.booleans()):
        tail["before"] = residual()
    if draw(st.booleans()):
        tail.update(after=residual(), after_op=draw(st.sampled_from(["add", "mul"])))
    return tail


def _operands(draw, input_shape, weight_shape, sum_length):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    input_dtype, weight_dtype, dtype = draw(precisions())
    return {
        "input": tensor(input_shape, draw(st.sampled_from(LAYOUTS)), input_dtype),
        "weight": tensor(
            weight_shape, draw(st.sampled_from(LAYOUTS)), weight_dtype, sum_length**-0.5
        ),
        "dtype": dtype,
        "prepack": draw(st.booleans()),
    }


@st.composite
def linear_calls(draw):
    rows = draw(st.one_of(st.tuples(size((1, 20), (21, 300))), st.lists(size((1, 7)), max_size=3)))
    inputs, outputs = draw(size((1, 40), (41, 900))), draw(size((1, 20), (21, 200)))
    call = _operands(draw, [*rows, inputs], [outputs, inputs], inputs)
    return {**call, **draw(tails([*rows, outputs], -1))}


@st.composite
def convolution_calls(draw, axes=(1, 2, 2, 2, 3)):
    axes = draw(st.sampled_from(axes))
    groups, inputs, outputs = draw(
        st.one_of(
            st.tuples(st.just(1), size((1, 5), (6, 100)), size((1, 20), (21, 150))),
            st.tuples(size((2, 40), (41, 300)), st.just(1), st.just(1)),
            st.tuples(size((2, 12)), size((1, 9)), st.sampled_from([1, 2, 3, 4, 8, 16, 20])),
        )
    )
    kernel, stride, dilation, leading, trailing, sizes, result = ([] for _ in range(7))
    two_sided, extra = draw(st.booleans()), []
    transposed = not two_sided and draw(st.booleans())
    for _ in range(axes):
        kernel.append(draw(st.sampled_from([1, 1, 2, 3, 3, 5, 7] if axes < 3 else [1, 2, 3])))
        stride.append(draw(st.sampled_from([1, 1, 2, 3])))
        dilation.append(draw(st.sampled_from([1, 1, 1, 2, 9] if axes < 3 else [1, 2])))
        leading.append(draw(st.sampled_from([0, 0, 1, 2, 4])))
        trailing.append(draw(st.integers(0, 3)) if two_sided else leading[-1])
        slack = leading[-1] + trailing[-1] - (kernel[-1] - 1) * dilation[-1]
        sizes.append(max(1, 1 - slack) + draw(st.integers(0, {1: 400, 2: 20, 3: 4}[axes])))
        result.append((sizes[-1] + slack - 1) // stride[-1] + 1)
        extra.append((sizes[-1] + slack - 1) % stride[-1])
    batch = draw(st.sampled_from([[], [1], [1], [2], [5]]))
    weight_shape = [groups * outputs, inputs, *kernel]
    length = torch.Size(weight_shape[1:]).numel()
    if transposed:
        weight_shape[:2], sizes, result = [groups * inputs, outputs], result, sizes
    return {
        **({"transposed": True, "output_padding": extra} if transposed else {}),
        **_operands(draw, [*batch, groups * inputs, *sizes], weight_shape, length),
        "stride": stride,
        "padding": leading + trailing if two_sided else leading,
        "dilation": dilation,
        "groups": groups,
        "channels_last": draw(st.booleans()),
        **draw(tails([*batch, groups * outputs, *result], len(batch))),
    }


@st.composite
def winograd_calls(draw):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    batch, inputs, outputs = draw(size((1, 3))), draw(size((40, 90))), draw(size((40, 110)))
    sides = [draw(size((7, 9), (10, 26))) for _ in range(2)]
    padding = [draw(st.sampled_from([1, 1, 0, 2, 5])) for _ in range(4)]
    result = [side + padding[i] + padding[i + 2] - 2 for i, side in enumerate(sides)]
    input_dtype, weight_dtype, dtype = draw(precisions())
    return {
        "input": tensor([batch, inputs, *sides], draw(st.sampled_from(LAYOUTS)), input_dtype),
        "weight": tensor([outputs, inputs, 3, 3], dtype=weight_dtype, scale=(9 * inputs) ** -0.5),
        "dtype": dtype,
        "padding": padding,
        **draw(tails([batch, outputs, *result], 1)),
    }
