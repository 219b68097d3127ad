"""Random programs give stock's answers while shapes change, outputs are held and calls fail."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from counts import HOSTS, counted
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import STEPS, random_block, sources
from reference import assert_same

pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]

# Each keeps the shape. Most return their operand's memory, some without their schema saying so.
ALIASING = [
    "{0}.type_as({1})",
    "{0}.to(torch.float32)",
    "{0}.contiguous()",
    "{0}.reshape({1}.shape)",
    "{0}[...]",
    "{0}[:, None, ..., 0:][:, 0]",
    "{0}.transpose(2, 3).transpose(3, 2)",
    "{0}.conj_physical()",
    "torch.dropout({0}, 0.5, False)",
    "torch.cat({0}.chunk(2, 1), 1)",
    "{0}.split(4, 1)[1].mul_(0.5).repeat(1, 2, 1, 1)",
    "{0}.unbind(1)[2].unsqueeze(1) + {1}",
    "{0}.sum_to_size({1}.shape)",
    "{0}.view({1}.size(0), -1, *{1}.shape[2:])",
    "{0}.mul_(0.5)",
    "F.layer_norm({0}.permute(0, 2, 3, 1), (8,), eps=0.1).permute(0, 3, 1, 2)",
    "{0}.softmax(-1)",
    "F.avg_pool2d({0}, 3, 1, 1)",
    "{0} * F.adaptive_avg_pool2d({1}, 1)",
    "s.a(F.pad({0}, (1, 0, 0, 1)))[..., 1:, :-1]",
    # It fails for an odd height, after the nodes ahead of it have run.
    "{0}.unflatten(2, (2, -1)).flatten(2, 3)",
]
SHAPES = [(2, 8, 6, 5), (1, 8, 4, 3), (2, 8, 5, 5), (3, 8, 32, 30), (2, 8, 6, 7)]
# Each shape comes up to four times running, so that nodes are planned, bound and repeated.
CALLS = st.lists(st.tuples(st.sampled_from(SHAPES), st.integers(1, 4)), min_size=2, max_size=4)


def outcome(model, x):
    """The results and the input, which a block may write to, or else None for an error."""
    x = x.clone()
    try:
        return model(x), x
    except RuntimeError:
        return None


def inputs_for(calls, like):
    layout = torch.contiguous_format if like.is_contiguous() else torch.channels_last
    shapes = [shape for shape, count in calls for _ in range(count)]
    return [torch.randn(shape).contiguous(memory_format=layout) for shape in shapes]


@pytest.mark.parametrize("host", HOSTS)
@settings(max_examples=120)
@given(source=sources(STEPS + ALIASING), channels_last=st.booleans(), calls=CALLS)
def test_held_outputs_match_stock(host, source, channels_last, calls):
    model, x = random_block(source, channels_last)
    stock = model if host is HOSTS[0] else torch.jit.trace(model, x.clone(), check_trace=False)
    fast = host(copy.deepcopy(model), x)
    inputs = inputs_for(calls, x)
    held = [outcome(fast, x) for x in inputs]
    for x, result in zip(inputs, held, strict=True):
        assert_same(result, outcome(stock, x))


@pytest.mark.parametrize("host", HOSTS)
@settings(max_examples=15)
@given(source=sources(STEPS + ALIASING), calls=CALLS)
def test_several_threads_match_stock(host, source, calls):
    model, x = random_block(source, False)
    fast, inputs = host(copy.deepcopy(model), x), inputs_for(calls, x) * 4

    def work(x):
        with torch.no_grad():
            return outcome(fast, x)

    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(work, inputs)), [outcome(model, x) for x in inputs])


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("step", ALIASING)
def test_each_aliasing_step_is_a_node_and_keeps_its_operand_alive(host, step):
    lines = ["v1 = s.a(v0)", f"v2 = {step.format('v1', 'v1')}", "v3 = s.b(s.b(s.b(v0)))"]
    for returned in ("s.a(v2 - v3)", "v2, v3"):
        source = "\n    ".join(["def forward(s, v0):", *lines, f"return {returned}"])
        model, x = random_block(source, False)
        fast, inputs = host(model, x), torch.randn(5, *x.shape)
        with counted() as counts:
            held = [fast(x) for x in inputs]
        assert_same(held, [model(x) for x in inputs])
        assert counts.calls == len(inputs) and counts.repeated > 0
