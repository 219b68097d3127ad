"""Tracing, scripting, freezing and the C++ pass."""

import copy
import zipfile

import pytest
import torch
import torch.nn.functional as F
import torchvision
from blocks import block, conv, image, net, ops_run, randomize, reveal, runs_our_kernels, steps
from graphs import agree, bert, frozen, reloaded, resnet50, trace
from hypothesis import given, settings
from hypothesis import strategies as st
from paths import DATA
from patterns import GROUPS, MODULES
from processes import python, run
from programs import random_block, sources
from reference import assert_same, rms_error
from torch import nn

import intel_ext

pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.filterwarnings(
        "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
    ),
]


@pytest.mark.parametrize("make", [resnet50, bert])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_optimize_trace_freeze(make, dtype):
    model, x, other = make()
    exact = model(x), model(other)
    with torch.cpu.amp.autocast(enabled=dtype == torch.bfloat16):
        stock = model(x), model(other)
        script = reloaded(frozen(intel_ext.optimize(model, dtype=dtype), x))
        results = [script(x) for _ in range(10)] + [script(other)]
        assert runs_our_kernels(script, x)
    for result, which in zip(results, [0] * 10 + [1], strict=True):
        assert result.dtype == stock[which].dtype
        if dtype == torch.float32:
            assert_same(result, stock[which])
        else:
            assert rms_error(result, exact[which]) < 1.25 * rms_error(stock[which], exact[which])


def test_a_hugging_face_model_traces_with_its_own_output():
    model, x, _ = bert()
    script = frozen(intel_ext.optimize(model.bert), x)
    assert_same(script(x)["last_hidden_state"], model(x))


def test_an_archive_holds_plain_weights_and_opens_on_another_target(tmp_path):
    model, x = (
        randomize(nn.Sequential(nn.Conv2d(8, 200, 3), nn.BatchNorm2d(200), nn.ReLU())),
        image(),
    )
    frozen(intel_ext.optimize(model, sample_input=x), x).save(tmp_path / "model.pt")
    torch.save((x, model(x)), tmp_path / "data.pt")
    with zipfile.ZipFile(tmp_path / "model.pt") as archive:
        stored = [archive.read(name) for name in archive.namelist() if "/constants/" in name]
    assert max(stored, key=len) == model[0].weight.numpy().tobytes()
    script = f"""
import torch, intel_ext
x, expected = torch.load("{tmp_path}/data.pt")
torch.testing.assert_close(torch.jit.load("{tmp_path}/model.pt")(x), expected)
print(intel_ext._C.active_target())
"""
    assert python(script, INTEL_EXT_ISA="portable").strip() == "portable"
    without = run("-c", f"import torch; torch.jit.load('{tmp_path}/model.pt')")
    assert "Unknown builtin op: intel_ext::convolution" in without.stderr


@pytest.mark.parametrize(
    "name", ["archive-0.1.0.pt", "archive-as-written.pt", "archive-sample-norm.pt"]
)
def test_an_archive_of_each_format_still_opens(name):
    script = torch.jit.load(DATA / name)
    assert runs_our_kernels(script, script.example)
    torch.testing.assert_close(script(script.example), script.expected)


def test_an_archive_of_recurrent_layers_still_opens(route):
    """It holds each overload of `lstm` and `gru`, and so half its layers multiply in bf16."""
    route("intel_ext")  # with AMX, those would be stock's
    script = torch.jit.load(DATA / "archive-recurrent.pt")
    assert ops_run(script, script.example).count("intel_ext::recurrence") == 8
    torch.testing.assert_close(script(script.example), script.expected, rtol=0, atol=2**-8)


def test_an_optimized_model_scripts():
    model = net()
    agree(torch.jit.script(intel_ext.optimize(model)), model, image())


FORMS = {
    "frozen trace": frozen,
    "trace": trace,
    "frozen script": lambda model, x: torch.jit.freeze(torch.jit.script(model)),
    "script": lambda model, x: torch.jit.script(model),
    "loaded": lambda model, x: reloaded(frozen(model, x)),
}


@pytest.mark.parametrize("form", FORMS)
def test_optimize_fuses_that_script_module_alone(form):
    model, x = net(), image()
    stock = FORMS[form](model, x)
    agree(stock, model, x)
    optimized = intel_ext.optimize(stock)
    for script in (optimized, copy.deepcopy(optimized), reloaded(optimized)):
        agree(script, model, x, calls=10)
        agree(script, model, image(3, 8, 9, 4).to(memory_format=torch.channels_last))
        assert runs_our_kernels(script, x)
    assert list(optimized.state_dict()) == list(stock.state_dict())
    assert not runs_our_kernels(stock, x)
    assert not runs_our_kernels(intel_ext.restore(optimized), x)
    assert intel_ext.optimize(stock, inplace=True) is stock
    assert runs_our_kernels(stock, x)


def test_an_unfrozen_module_follows_its_weights():
    model, x = net(), image()
    optimized = intel_ext.optimize(trace(model, x))
    assert steps(optimized) == [
        "convolution+batch_norm+relu",
        "convolution+batch_norm+add+leaky_relu",
        "linear",
    ]
    optimized(x)
    other = net()
    optimized.load_state_dict(other.state_dict())
    agree(optimized, other, x)


def test_a_script_module_takes_a_dtype():
    model, x = net(), image()
    result = intel_ext.optimize(frozen(model, x), dtype=torch.bfloat16)(x)
    assert result.dtype == torch.float32
    assert 1e-6 < rms_error(result, model(x)) < 1e-2


@pytest.mark.parametrize(("activation", "name"), MODULES[:-1])
@pytest.mark.parametrize("form", ["frozen trace", "frozen script"])
def test_the_pass_knows_every_activation(form, activation, name):
    model, x = nn.Sequential(conv(), activation).eval(), image()
    optimized = intel_ext.optimize(FORMS[form](model, x))
    assert steps(optimized) == [f"convolution+{name}"]
    agree(optimized, model, x)


@pytest.mark.parametrize("forward", [forward for forward, _ in GROUPS])
def test_the_pass_respects_aliases_and_second_readers(process_wide, forward):
    model, x = block(forward, other=nn.BatchNorm2d(8)), image()
    script = torch.jit.freeze(trace(model, x), optimize_numerics=False)
    agree(intel_ext.optimize(script), model, x)
    agree(script, model, x)
    assert "intel_ext::convolution" in ops_run(script, x)


@settings(max_examples=150)
@given(source=sources(), channels_last=st.booleans())
def test_random_blocks_match_stock(process_wide, source, channels_last):
    model, x = random_block(source, channels_last)
    agree(intel_ext.optimize(trace(model, x)), model, x, calls=2)
    agree(torch.jit.freeze(trace(model, x), optimize_numerics=False), model, x, calls=3)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(8, 8, (2, 3), padding="same"),
        nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect", groups=2),
        nn.ConvTranspose2d(8, 8, 3, 2, 1, 1),
        nn.Linear(5, 5),
    ],
)
@pytest.mark.parametrize("form", ["frozen trace", "frozen script"])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_each_kind_of_layer(form, layer):
    model, x = nn.Sequential(layer, nn.Tanh()).eval(), image()
    optimized = intel_ext.optimize(FORMS[form](model, x))
    assert steps(optimized)[0].endswith("+tanh")
    agree(optimized, model, x)


def test_a_fused_plan_copes_with_other_inputs(process_wide):
    model, x = block(lambda s, x, r: F.relu(r + s.a(x)).view(-1)), image()
    script = frozen(model, x, x)
    agree(script, model, x, x)
    assert runs_our_kernels(script, x, x)
    for residual in (image(8, 1, 1), image(3, 2, 8, 6, 5), x.long(), x.double(), torch.tensor(2.0)):
        agree(script, model, x, residual, calls=1)
    with torch.enable_grad():
        x.requires_grad_()
        assert_same(*(torch.autograd.grad(m(x, x).square().sum(), x) for m in (script, model)))


def test_the_process_wide_switch(process_wide):  # which turns it off after a failure too
    model, x = net(), image()
    for enabled in (False, True, False):
        intel_ext.enable_onednn_fusion(enabled)
        script = frozen(model, x)
        agree(script, model, x)
        assert runs_our_kernels(script, x) == enabled
        assert "intel_ext" not in str(reloaded(script).graph)
    with pytest.raises(TypeError, match="True or False"):
        intel_ext.enable_onednn_fusion("yes")


def test_a_stock_autocast_trace_is_fused(process_wide):
    model, x = net(), image(16, 8, 9, 9)
    with torch.cpu.amp.autocast(cache_enabled=False):
        intel_ext.enable_onednn_fusion(False)
        stock = frozen(model, x)
        expected = [stock(x) for _ in range(3)][-1]
        intel_ext.enable_onednn_fusion(True)
        script = frozen(model, x)
        result = [script(x) for _ in range(3)][-1]
        names = ops_run(script, x)
    assert names.count("intel_ext::convolution") == 2
    assert not {"aten::relu", "aten::add_"} & set(names)
    assert result.dtype == torch.bfloat16
    assert rms_error(result, model(x)) < 1.25 * rms_error(expected, model(x))


@pytest.mark.parametrize("gradients", [False, True])
@torch.enable_grad()
def test_a_script_module_s_copy_has_parameters_of_its_own(gradients):
    script = torch.jit.script(nn.Sequential(conv(), nn.ReLU()))
    with torch.set_grad_enabled(gradients):
        optimized = intel_ext.optimize(script)
    optimized(image()).sum().backward()
    assert all(p.is_leaf and p.grad is not None for p in optimized.parameters())
    assert all(p.grad is None for p in script.parameters())


def outcome(function, *inputs):
    """Its result as a dense tensor, with its layout, or None if it raises."""
    try:
        result = function(*inputs)
    except (RuntimeError, TypeError):
        return None
    if result.is_nested:
        return torch.cat(result.unbind()), "nested"
    return result.to_dense(), result.layout


def assert_same_outcome(script, stock, *inputs):
    """Where stock raises, a script may still have an answer."""
    if (expected := outcome(stock, *inputs)) is not None:
        result = outcome(script, *inputs)
        assert result is not None, script(*inputs)
        assert result[1] == expected[1]
        torch.testing.assert_close(result[0], expected[0], rtol=1e-4, atol=1e-5)


def adds_in_place(self, x, r):
    y = self.fc(x)
    y += r
    return y.tanh()


def scales_in_place(self, x, r):
    y = self.fc(x).tanh()
    y *= r
    return y


TAILS = [
    adds_in_place,
    scales_in_place,
    lambda self, x, r: (self.fc(x) + r).sigmoid(),
    lambda self, x, r: r + self.fc(x).relu(),
    lambda self, x, r: r * self.fc(x),
]
FUSED = {
    "fused trace": lambda model, *inputs: intel_ext.optimize(trace(model, *inputs)),
    "trace of optimized": lambda model, *inputs: trace(intel_ext.optimize(model), *inputs),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("forward", TAILS)
@pytest.mark.parametrize("way", FUSED)
def test_a_fused_graph_takes_whatever_the_stock_one_does(way, forward):
    model, x = block(forward, fc=nn.Linear(8, 8)), image(4, 8)
    stock, script = trace(model, x, x), reloaded(FUSED[way](model, x, x))
    assert runs_our_kernels(script, x, x)
    others = [x.double(), x.bfloat16(), x.long(), x > 0, x.cfloat(), x.to_sparse(), image(2, 4, 8)]
    others += [torch.tensor(value) for value in (2, 2.0, 2j, [2.0])] + [x[0, 0].double()]
    for residual in others:
        assert_same_outcome(script, stock, x, residual)
    for input in (x.to_sparse(), x.to_sparse_csr(), x.to_mkldnn(), x[0], x[:0]):
        assert_same_outcome(script, stock, input, x[:1])
    nested = torch.nested.nested_tensor([x, x[:2]])
    assert_same_outcome(script, stock, nested, nested)
    with torch.enable_grad():
        assert_same_outcome(script, stock, x.to_sparse(), x.double())


@pytest.mark.parametrize("way", FUSED)
def test_a_fused_add_in_place_cannot_grow_its_target(way):
    x = image(4, 8)
    script = FUSED[way](block(adds_in_place, fc=nn.Linear(8, 8)), x, x)
    with pytest.raises(RuntimeError, match="broadcast"):
        script(x, image(2, 4, 8))


@pytest.mark.parametrize("step", [nn.BatchNorm1d, nn.PReLU])
@pytest.mark.parametrize("way", FUSED)
def test_a_step_along_axis_1_stays_there_for_another_rank(way, step):
    model = randomize(nn.Sequential(nn.Linear(8, 6), step(6)))
    model[1].weight.normal_()
    script = FUSED[way](model, image(4, 8))
    assert not {"aten::batch_norm", "aten::prelu"} & set(ops_run(script, image(4, 8)))
    for x in (image(4, 8), image(2, 6, 8)):
        agree(script, model, x, calls=1)


def test_a_scripted_step_along_axis_1_stays_there_for_an_unbatched_input():
    model = nn.Sequential(conv(), nn.PReLU(8))
    model[1].weight.normal_()
    agree(intel_ext.optimize(torch.jit.script(model)), model, image(8, 8, 5))


def test_a_quantized_trace_is_right_for_another_rank():
    model = randomize(nn.Sequential(nn.Linear(32, 6), nn.BatchNorm1d(6)))
    small = intel_ext.quantize(model, intel_ext.quantization.Dynamic())
    agree(trace(small, image(4, 32)), small, image(2, 6, 32))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("traces_first", [False, True])
def test_a_fused_graph_can_be_cast(traces_first, dtype):
    model, x = net(), image()
    if traces_first:
        script = intel_ext.optimize(trace(model, x), dtype=dtype)
    else:
        script = trace(intel_ext.optimize(model, dtype=dtype), x)
    torch.testing.assert_close(script.double()(x.double()), model.double()(x.double()))
    result = script.half()(x.half())
    assert result.dtype == torch.float16
    assert rms_error(result, model(x.double())) < 2e-2


@pytest.mark.filterwarnings("ignore:Complex modules")
def test_a_fused_script_can_be_made_complex():
    model, x = nn.Sequential(conv(), nn.Tanh(), nn.Linear(5, 5)), image() + 1j * image()
    script = intel_ext.optimize(torch.jit.script(model))
    for contender in (model, script):
        for parameter in contender.to(torch.cfloat).parameters():
            parameter.mul_(0.3 + 0.1j)
    torch.testing.assert_close(script(x), model(x))


@pytest.mark.parametrize("traced_as", [torch.contiguous_format, torch.channels_last])
def test_a_trace_follows_the_layout_of_each_input(traced_as):
    model = nn.Sequential(conv(), nn.ReLU(), nn.MaxPool2d(2), conv(), nn.Tanh())
    script = trace(intel_ext.optimize(model), image().to(memory_format=traced_as))
    for x in (image(), image().to(memory_format=torch.channels_last)):
        assert script(x).stride() == model(x).stride()
        agree(script, model, x, calls=1)


def pre_norm(self, x):
    x = x + self.first(self.norm(x))
    return self.second(self.last_norm(x))


@pytest.mark.parametrize("gradients", [False, True])
def test_a_trace_passes_torchs_own_check(gradients):
    linears = {"first": nn.Linear(8, 8), "second": nn.Linear(8, 8)}
    norms = {"norm": nn.LayerNorm(8), "last_norm": nn.LayerNorm(8)}
    vit = reveal(torchvision.models.VisionTransformer(8, 4, 1, 2, 8, 8)).eval()
    cases = (block(pre_norm, **linears, **norms), image(2, 5, 8)), (net(), image())
    for model, x in (*cases, (vit, image(2, 3, 8, 8))):
        with torch.set_grad_enabled(gradients and model is not vit):
            agree(torch.jit.trace(intel_ext.optimize(model), x), model, x, calls=1)


class Regions(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            inside = [self.fc(x).relu(), torch.nn.functional.linear(x, self.fc.weight), x @ x.t()]
        z = self.fc(x)
        return inside, [self.fc(x).relu(), F.gelu(self.fc(x)), self.fc(x) + z]


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("freeze", [False, True])
def test_a_script_has_stocks_dtypes_under_autocast(freeze, outer):
    stock, x = torch.jit.script(Regions().eval()), image(4, 8)
    stock = torch.jit.freeze(stock) if freeze else stock
    with torch.autocast("cpu", enabled=not outer):
        script = intel_ext.optimize(stock)
    with torch.autocast("cpu", enabled=outer):
        torch.testing.assert_close(script(x), stock(x), rtol=0.02, atol=0.05)
    assert "intel_ext::linear" in ops_run(script, x)
