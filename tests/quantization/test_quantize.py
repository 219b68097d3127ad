"""`quantize`: answers near the float model's, from a model that still behaves as one."""

import copy
import io
import json
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from blocks import randomize
from counts import counted
from quantizing import error, quantized
from reference import assert_same
from torch import nn
from torch.utils.data import TensorDataset
from transformers.pytorch_utils import Conv1D

import intel_ext
from intel_ext import _C, quantize
from intel_ext.quantization import Dynamic, SmoothQuant, Static, WeightOnly

pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]

# Each with the relative error that it stays under on `mlp`.
CONFIGS = {
    Dynamic(): 0.03,
    Static(): 0.04,
    Static("minmax"): 0.04,
    SmoothQuant(): 0.04,
    WeightOnly(): 0.02,
    WeightOnly(8, None, False): 0.02,
    WeightOnly(4): 0.15,
    WeightOnly(4, 64, False): 0.15,
}


def mlp():
    """No group divides its sizes."""
    layers = nn.Linear(70, 101), nn.GELU(), nn.Linear(101, 45), nn.ReLU(), nn.Linear(45, 19, False)
    return nn.Sequential(*layers).eval()


def op_calls(model, x):
    """The dtype of each quantized layer's input."""
    with torch.profiler.profile(record_shapes=True) as profile:
        model(x)
    return [e.input_dtypes[0] for e in profile.events() if e.name == "intel_ext::quantized_layer"]


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_answers_are_near_and_the_original_is_untouched(config):
    model, x = mlp(), torch.randn(4, 30, 70)
    expected = model(x)
    small = quantized(model, config, x)
    assert 0 < error(small(x), expected) < CONFIGS[config]
    assert small(x[:0]).shape == (0, 30, 19)
    assert error(small(x[0, 0]), small(x)[0, 0]) < 1e-5
    assert torch.equal(model(x), expected)
    assert type(model[0]) is nn.Linear
    assert (small[0].in_features, small[0].out_features) == (70, 101)


@pytest.mark.parametrize("config", [Dynamic(), SmoothQuant(), Static(), WeightOnly(4)], ids=str)
def test_copies_traces_and_exports_give_the_same_answers(config):
    x = torch.randn(30, 70)
    small = quantized(mlp(), config, x)
    expected = small(x)
    archive = io.BytesIO()
    torch.jit.save(torch.jit.freeze(torch.jit.trace(small, x[:3])), archive)
    other = quantized(mlp(), config, 2 * x)
    other(x), other(x), other(x)
    other.load_state_dict(small.state_dict())
    loaded = torch.jit.load(io.BytesIO(archive.getvalue()))
    for twin in (copy.deepcopy(small), pickle.loads(pickle.dumps(small)), loaded, other):
        for _ in range(3):
            assert_same(twin(x), expected)
    # These round each layer's result on its own, which may fall the other way.
    exported = torch.export.export(small, (x,)).module()
    compiled = torch.compile(small, backend="aot_eager", fullgraph=True)
    for twin in (exported, compiled, intel_ext.restore(copy.deepcopy(small))):
        assert error(twin(x), expected) < 2e-3


@pytest.fixture(scope="module")
def resnet():
    torch.manual_seed(0)
    model, x = randomize(torchvision.models.resnet18(num_classes=40)), torch.randn(4, 3, 64, 64)
    return model, quantize(model, Static(), [x]), x


def test_a_static_resnet_stays_in_bytes_between_its_layers(resnet, route):
    route("intel_ext")  # calls of oneDNN are not repeated
    model, small, x = resnet
    assert error(small(x), model(x)) < 0.06
    assert op_calls(small, x) == ["float", *["unsigned char"] * 19, "float"]
    first = small(x)
    with counted() as counts:
        assert torch.equal(small(x), first) and torch.equal(small(x), first)
    assert counts.repeated >= 19
    assert torch.equal(torch.jit.freeze(torch.jit.trace(small, x[:1]))(x), first)


def test_every_target_gives_the_same_bytes(resnet, target):
    _, small, x = resnet
    result = small(x)
    _C.select_target("portable")
    assert error(result, small(x)) < 0.02  # without FMA, a few roundings fall the other way


def test_hooks_and_callers_never_see_bytes(resnet):
    model, _, x = resnet
    model, seen = copy.deepcopy(model), []
    for module in (model.layer1[0].conv2, model.layer2, model.maxpool):
        module.register_forward_hook(lambda m, inputs, y: seen.extend((*inputs, y)))
    small = quantize(model, Static(), [x])
    model(x), small(x)
    for actual, stock in zip(seen[-6:], seen[-12:-6], strict=True):
        assert error(actual, stock) < 0.06
        assert actual.stride() == stock.stride()


class Awkward(nn.Module):
    """Residuals that broadcast or lead, a shared layer, and a value that floats must be kept of."""

    def __init__(self):
        super().__init__()
        self.first, self.shared = nn.Conv2d(3, 32, 4, padding="same"), nn.Conv2d(32, 32, 1)
        self.pooled = nn.Conv2d(32, 32, 9, groups=2)
        self.depthwise = nn.Conv2d(32, 32, 3, padding=1, groups=32)
        self.reflected = nn.Conv2d(32, 32, 3, padding=1, padding_mode="reflect")
        self.line = nn.Conv1d(32, 5, 3, stride=2)

    def forward(self, x):
        a = self.first(x).relu()
        b = F.silu(self.pooled(a) + a)
        c = b + self.shared(self.shared(b).tanh())
        return self.line(self.reflected(self.depthwise(c)).flatten(2)), c


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_awkward_graphs_keep_their_answers_and_layouts(layout):
    model, x = Awkward().eval(), torch.randn(3, 3, 9, 9).to(memory_format=layout)
    small = quantize(model, Static("minmax"), x)
    for actual, stock in zip(small(x), model(x), strict=True):
        assert error(actual, stock) < 0.04
        assert actual.stride() == stock.stride()
    assert [q.name for q in intel_ext.explain(small).quantized] == [
        "first",
        "shared",
        "pooled",
        "line",
    ]


class Pooled(nn.Module):
    def __init__(self, combine):
        super().__init__()
        self.a, self.b, self.c = (nn.Conv2d(16, 16, 1) for _ in range(3))
        self.combine = combine

    def forward(self, x):
        h = self.a(x)
        return self.combine(self.b(F.max_pool2d(h, 5, 1, 2)), h, self.c)


@pytest.mark.parametrize("combine", [lambda y, h, c: y + h, lambda y, h, c: y * 1 + c(h)])
def test_a_grid_that_saw_only_maxima_serves_no_other_reader(combine):
    model, x = Pooled(combine), torch.randn(2, 16, 12, 12)
    assert error(quantize(model, Static(), [x])(x), model(x)) < 0.03


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.handle = self.layer.register_forward_hook(self.keep)

    def keep(self, layer, inputs, result):
        self.kept = result

    def forward(self, x):
        return self.layer(x)


@pytest.mark.parametrize("inplace", [False, True])
def test_hooks_belong_to_the_model_that_is_returned(inplace):
    model = Hooked()
    small = quantize(model, Dynamic(), inplace=inplace)
    assert small(torch.randn(8)) is small.kept
    assert hasattr(model, "kept") == inplace
    small.handle.remove()
    assert small(torch.randn(8)) is not small.kept


def test_weights_that_stay_in_floats_are_pointed_out():
    with pytest.warns(UserWarning, match="stay in floats.*'0.weight'"):
        quantize(nn.Sequential(nn.Conv1d(8, 8, 9), nn.Linear(4, 4)), WeightOnly())


def test_layers_are_known_by_what_they_compute():
    class Own(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T + self.bias

    class Capped(nn.Linear):
        def forward(self, x):
            return super().forward(x).clamp(max=100)

    class Offset(nn.Linear):
        def forward(self, x):
            return super().forward(x) + 1

    model = nn.Sequential(Conv1D(32, 32), Own(32, 32), Capped(32, 32), Offset(32, 32))
    small, x = quantize(model, Dynamic()), torch.randn(5, 32)
    assert [q.name for q in intel_ext.explain(small).quantized] == ["0", "1"]
    assert error(small(x), model(x)) < 0.02
    assert error(small[0].weight + 0, model[0].weight.data) < 0.02


@pytest.mark.parametrize("config", [Dynamic(), SmoothQuant(), WeightOnly()], ids=str)
def test_parents_that_read_a_weight_still_work(config):
    model, x = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True).eval(), torch.randn(2, 9, 32)
    small = quantized(model, config, x)
    assert 0 < error(small(x), model(x)) < 0.02
    assert len(op_calls(small, x)) == 2
    weight = small.linear1.weight
    assert (weight.shape, weight.dtype) == ((48, 32), torch.float32)
    assert error(torch.tensor(weight.tolist()), model.linear1.weight.data) < 0.02
    assert error(F.linear(x * 20, weight, small.linear1.bias), model.linear1(x * 20)) < 0.02
    assert torch.equal(weight.t()[3] + 0, (weight + 0)[:, 3])
    assert next(small.linear1.parameters()).dtype == torch.float32
    for write in (
        weight.zero_,
        weight[0].zero_,
        lambda: weight.data[:4].mul_(2),
        lambda: weight.__setitem__(0, 1),
        lambda: setattr(weight, "data", torch.zeros(48, 32)),
        lambda: setattr(small.linear1, "weight", nn.Parameter(torch.zeros(48, 33))),
    ):
        with pytest.raises(RuntimeError, match="cannot be written to"):
            write()


WRITES = {
    "numpy": lambda w: w.detach().numpy().fill(0),
    "numpy of a view": lambda w: w[1:].t().numpy().fill(0),
    "asarray": lambda w: np.asarray(w).fill(0),
    "dlpack": lambda w: torch.from_dlpack(w).zero_(),
    "reshape": lambda w: w.reshape(-1).zero_(),
    "chunk": lambda w: w.chunk(2)[1].zero_(),
    "to": lambda w: w.to(torch.float32).contiguous().zero_(),
    "out": lambda w: torch.zeros(19, 45, out=w),
    "outs": lambda w: torch.frexp(torch.ones(19, 45), out=(w, torch.empty(0).int())),
    "foreach": lambda w: torch._foreach_zero_([torch.ones(1), w]),
    "set_": lambda w: torch.empty(0).set_(w).zero_(),
    "data": lambda w: (other := torch.empty(0), setattr(other, "data", w), other.zero_()),
    "capsule": lambda w: torch.from_dlpack(torch.utils.dlpack.to_dlpack(w)).zero_(),
    "apply_": lambda w: w.apply_(abs),
    "storage": lambda w: w.storage().fill_(0),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_no_write_to_a_quantized_weight_is_lost(write, inference):
    layer = quantize(mlp(), Dynamic())[4]
    with torch.inference_mode(inference):
        with pytest.raises(
            (RuntimeError, ValueError), match=r"quantized layer|read-only|data pointer"
        ):
            WRITES[write](layer.weight)
        for own in (layer.weight.clone(), layer.weight.double(), copy.deepcopy(layer.weight)):
            assert own.any() and not own.zero_().any()
        assert torch.equal(torch.empty(19, 45).copy_(layer.weight), layer.weight + 0)


def test_a_layer_with_extra_state_stays_in_floats():
    class Counted(nn.Linear):
        def get_extra_state(self):
            return 7

    small = quantize(nn.Sequential(Counted(8, 8), nn.Linear(8, 8)), Dynamic())
    assert small.state_dict()["0._extra_state"] == 7


def test_a_tied_embedding_is_stored_once_with_eight_bits():
    model = nn.Sequential(nn.Embedding(50, 40), nn.Linear(40, 40), nn.Linear(40, 50, False))
    model[2].weight = model[0].weight
    small, tokens = quantize(model, WeightOnly(4)), torch.tensor([[0, 17, 49]])
    assert small[0].weight_levels is small[2].weight_levels
    assert [m.scheme for m in small] == ["int8 weight", "int4 weight", "int8 weight"]
    assert error(small[0](tokens), model[0](tokens)) < 0.01
    for token in (-1, 50):
        with pytest.raises(IndexError):
            small(torch.tensor([token]))


def test_four_bits_take_under_a_fifth_and_no_copy_is_kept():
    layer = nn.Linear(512, 512)
    small = quantize(layer, WeightOnly(4))
    assert sum(t.nbytes for t in small.state_dict().values()) < layer.weight.nbytes / 5
    assert intel_ext.explain(small, torch.randn(40, 512)).bytes_added == 0


@pytest.mark.parametrize("config", [Static(), WeightOnly(4)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_change_of_dtype_keeps_the_scales(config, dtype):
    x = torch.randn(30, 70)
    small = quantized(mlp(), config, x)
    moved = copy.deepcopy(small).to(dtype)
    assert torch.equal(moved[0].weight_scale, small[0].weight_scale)
    assert error(moved(x.to(dtype)), small(x).to(dtype)) < 0.03


def test_calibration_gives_a_layer_with_an_outlier_a_finer_form(tmp_path):
    model, x = mlp(), torch.randn(200, 70)
    model[0].bias[7] = 60
    model[2].weight[:, 7] /= 60
    for config in (Static(), Static("minmax")):
        small = quantize(model, config, [x])
        assert [m.rounding for m in small[::2]] == ["static", "dynamic", "static"]
        assert error(small(x), model(x)) < 0.06
    assert quantize(model, SmoothQuant(), [x])[2].scheme == "smoothed int8"
    prepared, later = (intel_ext.quantization.prepare(model, Static()) for _ in range(2))
    prepared(x)
    prepared.save_qconf_summary(tmp_path / "file")
    later.load_qconf_summary(tmp_path / "file")
    assert intel_ext.quantization.convert(later)[2].rounding == "dynamic"


def test_a_convolution_that_would_lose_much_stays_in_floats():
    model, x = nn.Sequential(nn.Conv2d(3, 16, 1), nn.Conv2d(16, 8, 3)), torch.randn(2, 3, 9, 9)
    model[0].bias[7] = 1000
    model[1].weight[:, 7] /= 1000
    small = quantize(model, Static(), [x])
    assert small[0].rounding == "static" and type(small[1]) is nn.Conv2d


def test_explain_shows_the_layer_whose_input_left_its_range():
    model, x = mlp(), torch.randn(200, 70)
    plain = quantize(model, Static("minmax"), [x])
    plain[0].bias[7] = 30
    report = intel_ext.explain(plain, x)
    worst = max(report.quantized, key=lambda q: q.input_error)
    assert worst.name == "2" and worst.input_error > 0.2
    assert str(report).split("largest error first\n")[1].split()[:3] == ["2", "static", "int8"]
    assert json.loads(json.dumps(report.to_dict()))["quantized"][1]["name"] == "2"


@pytest.mark.parametrize(
    "layer", [nn.Linear(64, 30, False), nn.Conv1d(64, 30, 1, groups=2)], ids=str
)
def test_calibration_keeps_each_outputs_mean(layer):
    x = torch.rand(60, 64, 64) + 4
    small = quantize(layer, Static("minmax"), [x])
    axes = (0, 1) if isinstance(layer, nn.Linear) else (0, 2)
    uncorrected = copy.deepcopy(small)
    uncorrected.bias = layer.bias
    ours, plain = ((m(x) - layer(x)).mean(axes).norm() for m in (small, uncorrected))
    assert ours < plain / 20


def test_a_histogram_gives_up_rare_extremes():
    layer, batches = nn.Conv1d(70, 9, 1), [torch.randn(70, 3000) * size for size in (0.1, 1, 1)]
    batches[1][0, 0] = 40
    scales = [quantize(layer, Static(o), batches).input_grid[0] for o in ("histogram", "minmax")]
    assert 8 / 255 < scales[0] < 0.9 * scales[1]
    assert scales[1] == pytest.approx((40 - torch.cat(batches).min()) / 255)


def test_skip_takes_patterns_and_whole_blocks(resnet):
    model, _, x = resnet
    small = quantize(model, Static(skip=["layer[234]", "*.conv1", "fc"]), [x])
    assert [q.name for q in intel_ext.explain(small).quantized] == [
        "conv1",
        "layer1.0.conv2",
        "layer1.1.conv2",
    ]


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 8)
        self.words, self.state, self.unused = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, tokens, state):
        return self.words(self.table(tokens)) + self.state(state)


def test_a_calibration_that_learnt_nothing_names_the_cause():
    model, tokens, state = TwoInputs(), torch.arange(9), torch.zeros(9, 8)
    for skip, batch, message in (
        ([], (tokens, state), "gave 'state' nothing but zeros"),
        (["state"], (0 * tokens, state), "data is all zeros"),
        (["state", "words"], (tokens, state), "none of the layers that skip leaves.*'unused'"),
    ):
        with pytest.raises(ValueError, match=message):
            quantize(model, Static(skip=skip), [batch])
        prepared = intel_ext.quantization.prepare(model, Static(skip=skip))
        prepared(*batch)
        with pytest.raises(ValueError, match=message):
            intel_ext.quantization.convert(prepared)
    small = quantize(model, Static(skip=["state"]), [(0 * tokens, state), (tokens, state)])
    assert error(small(tokens, state + 1), model(tokens, state + 1)) < 0.02


def failing():
    yield torch.randn(2, 70)
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("config", "calibration", "message"),
    [
        (Static(), None, "Static needs calibration"),
        (SmoothQuant(), [], "empty"),
        (Static(), [torch.zeros(0, 70)], "empty"),
        (Static(), [torch.ones(70), torch.full([70], torch.nan)], "batch 1.*'0'.*not finite"),
        (Static(), [torch.ones(2, 3)], "batch 0 failed"),
        (Static(), failing, "the disk is gone"),
        (Static(), 5, "an iterable of batches"),
        (Static(), TensorDataset(torch.ones(2, 70)), "DataLoader, but got TensorDataset"),
        (Static(), [[torch.ones(2, 70), torch.ones(2)]], "as 2 argument.*labels left out"),
        (SmoothQuant(), [torch.zeros(2, 70)], "data is all zeros"),
        (Dynamic(), [torch.ones(70)], "takes no calibration"),
        (Dynamic(skip=["fc"]), None, "no module has such a name"),
        (Dynamic(skip=["*"]), None, "no float layer"),
        (Dynamic, None, r"config must be Dynamic\(\)"),
        (WeightOnly(), None, "weight of layer '4' is not finite"),
    ],
)
def test_bad_input_is_named_and_leaves_the_model_as_it_was(config, calibration, message):
    model = mlp().train()
    model[4].weight[0, 0] = torch.inf
    before = pickle.loads(pickle.dumps(model))
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        quantize(
            model, config, calibration() if callable(calibration) else calibration, inplace=True
        )
    for module, earlier in zip(model.modules(), before.modules(), strict=True):
        assert (type(module), module.training) == (type(earlier), True)
        assert vars(module).keys() == vars(earlier).keys() and not module._forward_pre_hooks
    assert all(map(torch.equal, model.parameters(), before.parameters()))


@pytest.mark.parametrize(
    "make",
    [
        lambda: WeightOnly(3),
        lambda: WeightOnly(group_size=48),
        lambda: Static("mean"),
        lambda: SmoothQuant(2),
        lambda: Dynamic(skip=[1]),
    ],
)
def test_bad_settings_are_named(make):
    with pytest.raises((ValueError, TypeError), match="must be"):
        make()
