"""`dtype=` beside the model's own autocast regions, and with inputs of low precision."""

import pytest
import torch
import torch.nn.functional as F
from blocks import block, runs_our_kernels
from reference import assert_same, rms_error
from torch import nn
from torch.utils.checkpoint import checkpoint

import intel_ext

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::torch.jit.TracerWarning")

BF16 = torch.bfloat16


def off():
    return torch.autocast("cpu", enabled=False)


def mlp():
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)).eval()


def lowered(model, **options):
    return intel_ext.optimize(model, dtype=BF16, **options)


def assert_rounded(result, exact):
    assert 1e-4 < rms_error(result, exact) < 2e-2


class Router(nn.Module):
    """Returns a result that may be rounded, and one that may not."""

    def __init__(self):
        super().__init__()
        self.body, self.gate = mlp(), mlp()

    def forward(self, x):
        y = self.body(x)
        with torch.autocast("cpu", enabled=False):
            return y, self.gate(x)


class Decorated(Router):
    def forward(self, x):
        return self.body(x), self.route(x)

    @torch.autocast("cpu", enabled=False)
    def route(self, x):
        return self.gate(x)


class Nested(Router):
    def forward(self, x):
        with torch.autocast("cpu", torch.float16):
            y = self.body(x)
            assert y.dtype == torch.float16
            with off():
                return y.float(), self.gate(x)


def traced(model):
    return torch.jit.trace(lowered(model), torch.randn(4, 32))


WAYS = {
    "eager": lowered,
    "graph_mode": lambda model: lowered(model, graph_mode=True),
    "backend": lambda model: torch.compile(lowered(model), backend="intel_ext"),
    "another backend": lambda model: torch.compile(lowered(model), backend="aot_eager"),
    "trace": traced,
    "script": lambda model: lowered(torch.jit.script(model)),
    "frozen": lambda model: lowered(torch.jit.freeze(torch.jit.script(model.eval()))),
}


@pytest.mark.parametrize(
    ("make", "way"), [*((Router, way) for way in WAYS), (Decorated, "eager"), (Nested, "eager")]
)
def test_a_region_that_turns_autocast_off_keeps_fp32(no_grad, make, way):
    model, x = make(), torch.randn(8, 32)
    optimized = WAYS[way](model)
    for _ in range(4):
        y, scores = optimized(x)
        assert_rounded(y, model.body(x))
        assert_same(scores, model.gate(x))


@pytest.mark.parametrize("way", WAYS)
def test_the_callers_region_counts_too(no_grad, way):
    model, x = mlp(), torch.randn(8, 32)
    optimized = WAYS[way](model)
    for _ in range(4):
        assert_rounded(optimized(x), model(x))
        with off():
            assert_same(optimized(x), model(x))
    with off():
        assert runs_our_kernels(optimized, x)


def test_no_result_enters_a_region_in_low_precision(no_grad):
    def forward(self, x):
        y = F.relu(self.first(x))
        with off():
            return self.second(y)

    model = block(forward, first=nn.Linear(32, 32), second=nn.Linear(32, 32))
    x = torch.randn(8, 32)
    expected = model.second(lowered(model.first)(x).relu())
    assert_same(lowered(model, graph_mode=True)(x), expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside_a_region", [False, True])
@pytest.mark.parametrize("make", [mlp, Router])
def test_checkpointing_repeats_a_call_in_the_same_precision(make, inside_a_region, reentrant):
    model, x = lowered(make()), torch.randn(8, 32, requires_grad=True)
    gradients = []
    for call in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        with off() if inside_a_region else torch.enable_grad():
            loss = sum(part.square().sum() for part in call(x))
        model.zero_grad()
        loss.backward()
        gradients.append([p.grad for p in model.parameters()])
    assert_same(*gradients)


def test_checkpointing_a_fused_module():
    fused = intel_ext.nn.FusedLinear(nn.Linear(32, 32), dtype=BF16)
    x = torch.randn(8, 32, requires_grad=True)
    results = fused(x), checkpoint(fused, x, use_reentrant=False)
    assert_same(*(torch.autograd.grad(y.square().sum(), fused.layer.weight) for y in results))


LAYERS = {
    "mlp": mlp,
    "prelu": lambda: nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.PReLU()),
    "lstm": lambda: nn.LSTM(32, 32),
    "gru": lambda: nn.GRU(32, 32),
    "transformer": lambda: nn.TransformerEncoderLayer(32, 2, 32).eval(),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("gradients", [False, True])
def test_a_bf16_input_is_taken_as_under_autocast(name, gradients):
    model, x = LAYERS[name](), torch.randn(5, 8, 32).bfloat16()
    with torch.set_grad_enabled(gradients):
        results = [lowered(model)(x), model(x.float())]
        with torch.autocast("cpu", BF16):
            results.append(model(x))
    result, exact, stock = (y[0] if isinstance(y, tuple) else y for y in results)
    assert result.dtype == stock.dtype
    assert rms_error(result, exact) < 1.25 * rms_error(stock, exact)
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("way", [way for way in WAYS if way != "trace"])
def test_a_bf16_input_gives_a_bf16_result(no_grad, way):
    model, x = mlp(), torch.randn(8, 32).bfloat16()
    result = WAYS[way](model)(x)
    assert result.dtype == BF16
    assert_rounded(result, model(x.float()))


@pytest.mark.parametrize("way", ["eager", "backend"])
def test_a_bf16_input_does_not_turn_autocast_on_again(no_grad, way):
    def forward(self, x):
        with off():
            return self.head(x)

    head = block(lambda self, x: self.gate(x.float()), gate=mlp())
    model, x = block(forward, head=head), torch.randn(8, 32).bfloat16()
    assert_same(WAYS[way](model)(x), model(x))


def test_a_model_that_is_cast_runs_without_autocast(no_grad):
    model = block(lambda self, x: self.fc(x).float() @ x.float().T, fc=nn.Linear(32, 32))
    assert lowered(model.bfloat16())(torch.randn(8, 32).bfloat16()).dtype == torch.float32
