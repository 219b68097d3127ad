"""Tracing, scripting, freezing and the C++ pass."""

import copy
import io
import zipfile

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from blocks import block, conv, image, net, ops_run, randomize, runs_our_kernels, steps
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import python, run
from programs import random_block, sources
from reference import assert_same, rms_error
from test_fusion import GROUPS, MODULES
from torch import nn

import intel_ext

pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.filterwarnings(
        "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
    ),
]


@pytest.fixture
def process_wide():
    intel_ext.enable_onednn_fusion(True)
    yield
    intel_ext.enable_onednn_fusion(False)


def trace(model, *inputs):
    return torch.jit.trace(model, tuple(x.clone() for x in inputs), check_trace=False, strict=False)


def frozen(model, *inputs):
    return torch.jit.freeze(trace(model, *inputs))


def reloaded(script):
    file = io.BytesIO()
    torch.jit.save(script, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def agree(script, model, *inputs, calls=4):
    for _ in range(calls):
        ours, theirs = ([x.clone() for x in inputs] for _ in range(2))
        assert_same((script(*ours), ours), (model(*theirs), theirs))


def resnet50():
    return randomize(torchvision.models.resnet50()), image(1, 3, 64, 64), image(2, 3, 40, 72)


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = transformers.BertModel(
            transformers.BertConfig(num_hidden_layers=2, vocab_size=99)
        )

    def forward(self, tokens):
        return self.bert(tokens).last_hidden_state


def bert():
    return Bert().eval(), torch.randint(99, (1, 512)), torch.randint(99, (2, 30))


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


def test_an_archive_of_the_first_release_still_opens(request):
    script = torch.jit.load(request.path.parent / "data/archive-0.1.0.pt")
    assert runs_our_kernels(script, script.example)
    torch.testing.assert_close(script(script.example), script.expected)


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


def test_the_process_wide_switch():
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
