"""An optimized model is still the same model, and later edits take effect."""

import copy
import ctypes
import gc
import io
import pickle
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from blocks import Net, Residual, block, check, conv, image, net, randomize, runs_our_kernels
from reference import assert_close, assert_same
from torch import nn
from torch.nn.utils import parametrizations, prune

import intel_ext


@pytest.fixture
def pair():
    """A stock model and its optimized copy, which has run and so has packed its weights."""
    model = net()
    return model, intel_ext.optimize(model, sample_input=image())


def test_it_looks_the_same(pair):
    model, optimized = pair
    assert type(optimized) is Net
    assert repr(optimized) == repr(model)
    assert [(n, type(m)) for n, m in optimized.named_modules()] == [
        (n, type(m)) for n, m in model.named_modules()
    ]
    assert list(optimized.state_dict()) == list(model.state_dict())
    torch.testing.assert_close(
        optimized.state_dict(), model.state_dict(), rtol=0, atol=0, check_stride=True
    )
    assert all(type(p) is nn.Parameter for p in optimized.parameters())
    assert runs_our_kernels(optimized.features, image())


def test_the_original_is_untouched_and_independent(no_grad, pair):
    model, optimized = pair
    x = image()
    expected = model(x)
    assert not runs_our_kernels(model, x)
    for tensor in optimized.state_dict().values():
        tensor.zero_()
    assert torch.equal(model(x), expected)


def test_a_hook_that_closes_over_the_model_follows_the_copy(no_grad):
    model = block(lambda s, x: (s.a(x), s.kept["y"])[1], kept={})
    model.a.register_forward_hook(lambda module, args, y: model.kept.update(y=y))
    before = model(image())
    optimized, x = intel_ext.optimize(model), image()
    assert_same(optimized(x), F.conv2d(x, model.a.weight, model.a.bias, padding=1))
    assert model.kept["y"] is before


def test_a_weight_can_be_offloaded_resized_and_lazily_cloned(no_grad, pair):
    model, optimized = pair
    x, weight = image(), optimized.body.conv.weight
    for size in (0, weight.nbytes):
        weight.untyped_storage().resize_(size)
    weight.copy_(model.body.conv.weight)
    assert_same(optimized(x), model(x))
    weight.untyped_storage().resize_(2 * weight.nbytes)
    assert_same(optimized(x), model(x))
    intel_ext.restore(optimized)
    clone = torch._lazy_clone(weight)
    intel_ext.optimize(optimized, inplace=True)(x)
    clone.zero_()
    assert_same(optimized(x), model(x))


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
def test_a_copy_is_optimized_and_uses_its_own_weights(no_grad, pair, duplicate):
    model, optimized = pair
    x, twin = image(), duplicate(optimized)
    optimized.stem[0].weight.zero_()
    assert_same(twin(x), model(x))
    assert runs_our_kernels(twin, x)


def test_a_shallow_copy_is_its_own_module(no_grad):
    original = intel_ext.optimize(conv())
    x = image()
    original(x)
    shallow = copy.copy(original)
    shallow.stride = (2, 2)
    replica = original._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros(8, 8, 3, 3), None
    del original
    assert shallow(x).shape == (2, 8, 3, 3)
    assert not replica(x).any()


def test_safetensors_in_both_directions(no_grad, pair, tmp_path):
    _, optimized = pair
    other, x = net(), image()
    safetensors.torch.save_model(other, tmp_path / "stock")
    safetensors.torch.load_model(optimized, tmp_path / "stock")
    assert_same(optimized(x), other(x))
    safetensors.torch.save_model(optimized, tmp_path / "ours")
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "stock").read_bytes()


def step(model, cls, **settings):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    cls(model.parameters(), lr=0.1, **settings).step()


def add_lora(model):
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(r=2, target_modules=["conv", "head"], init_lora_weights=False)
    inject_adapter_in_model(config, model).eval()


def merge_lora(model):
    add_lora(model)
    model(image())
    model.body.conv.merge()


def edit_through_earlier_view(model):
    view = model.body.conv.weight.detach()[:4]
    model(image())
    view.mul_(3)


EDITS = {
    "load_state_dict": lambda m: m.load_state_dict(net().state_dict()),
    "load_state_dict assign": lambda m: m.load_state_dict(net().state_dict(), assign=True),
    "in place": lambda m: m.body.conv.weight.mul_(2),
    "data in place": lambda m: m.body.conv.weight.data.mul_(2),
    "data item": lambda m: m.body.conv.weight.data[0].fill_(1),
    "data replaced": lambda m: setattr(m.body.conv.weight, "data", torch.randn(8, 8, 3, 3)),
    "data transposed": lambda m: setattr(m.body.conv.weight, "data", m.body.conv.weight.data.mT),
    "earlier view": edit_through_earlier_view,
    "numpy": lambda m: m.body.conv.weight.detach().numpy().fill(0.1),
    "init": lambda m: nn.init.normal_(m.stem[0].weight),
    "swap": lambda m: torch.utils.swap_tensors(m.stem[0].weight, m.body.conv.weight),
    "new parameter": lambda m: setattr(m.stem[0], "weight", nn.Parameter(torch.randn(8, 8, 5, 5))),
    "bias added": lambda m: setattr(m.body.conv, "bias", nn.Parameter(torch.randn(8))),
    "bias removed": lambda m: setattr(m.stem[0], "bias", None),
    "linear": lambda m: m.head.weight.data.neg_(),
    "statistics": lambda m: m.body.bn.running_var.mul_(3),
    "eps": lambda m: setattr(m.body.bn, "eps", 1.0),
    "stride": lambda m: setattr(m.stem[0], "stride", (2, 2)),
    "slope": lambda m: setattr(m.body.act, "negative_slope", 0.9),
    "child replaced": lambda m: setattr(m, "body", randomize(Residual())),
    "activation replaced": lambda m: m.stem.__setitem__(2, nn.Tanh()),
    "child appended": lambda m: m.stem.append(conv()),
    "child removed": lambda m: m.stem.pop(1),
    "one norm in training": lambda m: m.body.bn.train(),
    "sgd": lambda m: step(m, torch.optim.SGD, foreach=True),
    "fused adamw": lambda m: step(m, torch.optim.AdamW, fused=True),
    "pruning": lambda m: prune.l1_unstructured(m.body.conv, "weight", 0.5),
    "pruning made permanent": lambda m: prune.remove(
        prune.l1_unstructured(m.head, "weight", 0.5), "weight"
    ),
    "parametrization": lambda m: parametrizations.spectral_norm(m.body.conv).eval(),
    "lora": add_lora,
    "lora merged": merge_lora,
    "shared memory": lambda m: m.share_memory().body.conv.weight.mul_(2),
    "channels last": lambda m: m.to(memory_format=torch.channels_last).body.conv.weight.mul_(2),
    "hook": lambda m: m.body.bn.register_forward_hook(lambda module, args, y: y * 2),
    "pre-hook": lambda m: m.body.register_forward_pre_hook(lambda module, args: args[0] * 2),
}


@pytest.mark.parametrize("edit", EDITS)
def test_later_edits_take_effect(no_grad, pair, edit):
    model, optimized = pair
    x = image()
    before = model(x)
    for contender in pair:
        torch.manual_seed(1)
        EDITS[edit](contender)
    for _ in range(2):
        assert_same(optimized(x), model(x))
    assert not torch.allclose(model(x), before)


@pytest.mark.parametrize("name", ["intel_ext", "onednn", "stock"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_edits_reach_the_packed_copy_on_each_route(no_grad, route, name, dtype):
    route(name)
    for layer, x in ((conv(bias=False), image()), (nn.Linear(5, 9, bias=False), image())):
        optimized = intel_ext.optimize(layer, dtype=dtype)
        before = optimized(x)
        optimized.weight.data.mul_(2)
        assert torch.equal(optimized(x), before * 2)


def test_weights_in_foreign_memory_are_never_stale(no_grad):
    optimized, x = intel_ext.optimize(conv(bias=False)), image()
    array = np.ones((8, 8, 3, 3), dtype=np.float32)
    optimized.weight = nn.Parameter(torch.from_numpy(array))
    before = optimized(x)
    array *= 2
    assert torch.equal(optimized(x), before * 2)


def test_without_prepack_even_a_write_through_a_raw_pointer_is_seen(no_grad):
    optimized, x = intel_ext.optimize(conv(bias=False), weights_prepack=False), image()
    array = np.ctypeslib.as_array((ctypes.c_float * 576).from_address(optimized.weight.data_ptr()))
    before = optimized(x)
    array *= 2
    assert torch.equal(optimized(x), before * 2)


def test_tied_weights_stay_tied(no_grad):
    model = block(lambda s, x: s.b(F.relu(s.a(x))))
    model.b.weight = model.a.weight
    optimized, x = check(model, image()), image()
    assert optimized.a.weight is optimized.b.weight
    for contender in (model, optimized):
        contender.a.weight.data.neg_()
    assert_same(optimized(x), model(x))


def test_functional_call_uses_the_given_weights(no_grad, pair):
    _, optimized = pair
    other, x = net(), image()
    assert_same(torch.func.functional_call(optimized, other.state_dict(), x), other(x))


@pytest.mark.parametrize("dtype", [torch.double, torch.bfloat16, torch.half])
def test_to_another_dtype(no_grad, pair, dtype):
    model, optimized = pair
    x = image()
    expected = model(x)
    result = optimized.to(dtype)(x.to(dtype))
    assert result.dtype == dtype
    torch.testing.assert_close(
        result.float(), expected, rtol=0, atol=max(1e-6, torch.finfo(dtype).eps * 2)
    )


def test_to_another_device(pair):
    assert pair[1].to("meta")(image().to("meta")).shape == (2, 4)


def test_training_and_back(pair):
    x = image()
    for mode in (True, False, True, False):
        results = []
        for contender in pair:
            torch.manual_seed(1)
            contender.train(mode).zero_grad()
            input = x.clone().requires_grad_()
            contender(input).square().sum().backward()
            gradients = torch.cat([p.grad.flatten() for p in contender.parameters()])
            torch.optim.SGD(contender.parameters(), 0.1).step()
            with torch.no_grad():
                results.append((input.grad, gradients, contender(x), list(contender.buffers())))
        assert_same(results[1], results[0])


def test_hooks_fire_and_fusion_returns_when_they_go(no_grad, pair):
    _, optimized = pair
    calls = []
    handles = [
        module.register_forward_hook(lambda module, args, y: calls.append(module))
        for module in optimized.modules()
    ]
    optimized(image())
    assert sorted(map(id, calls)) == sorted(map(id, optimized.modules()))
    for handle in handles:
        handle.remove()
    assert intel_ext.explain(optimized, image()).left == ()

    calls.clear()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(module)):
        optimized(image())
    assert len(calls) == len(list(optimized.modules()))


@pytest.mark.parametrize("hook", ["register_full_backward_pre_hook", "register_full_backward_hook"])
def test_a_backward_hook_alone_changes_the_gradients(pair, hook):
    x, results = image().requires_grad_(), []
    for contender in pair:
        contender(x)
        getattr(contender.stem[1], hook)(lambda module, gradients, *_: (gradients[0] * 3,))
        results.append(torch.autograd.grad(contender(x).sum(), x))
    assert_same(*results)


def test_grad_cam(pair):
    x, maps = image(), []
    for contender in pair:
        kept = {}
        layer = contender.stem[1]
        layer.register_forward_hook(lambda module, args, y, kept=kept: kept.update(y=y))
        layer.register_full_backward_hook(lambda module, _, grad, kept=kept: kept.update(g=grad[0]))
        contender(x)[:, 1].sum().backward()
        maps.append((kept["y"] * kept["g"].mean((2, 3), keepdim=True)).sum(1))
    assert_close(maps[1], maps[0])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 6, num_layers=2, dropout=0.2)
        self.encoder = nn.TransformerEncoderLayer(6, 2, 12, batch_first=True)
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        y, (hidden, _) = self.lstm(x)
        return self.head(self.encoder(y)), hidden


def test_layers_that_read_their_own_weights_survive_mode_switches(no_grad):
    model, x = Recurrent(), image(4, 2, 5)
    optimized = intel_ext.optimize(model)
    for mode in (False, True, False):
        results = []
        for contender in (optimized, model):
            torch.manual_seed(1)
            results.append(contender.train(mode)(x))
        assert_same(*results)


def test_a_pruned_model_can_be_optimized():
    model = net()
    prune.l1_unstructured(model.body.conv, "weight", 0.5)
    check(model, image())


@pytest.mark.filterwarnings("ignore")
def test_torch_quantization_tools_still_recognise_it(no_grad, pair):
    x, results = image(), []
    for contender in pair:
        fused = torch.ao.quantization.fuse_modules(contender, [["stem.0", "stem.1", "stem.2"]])
        quantized = torch.ao.quantization.quantize_dynamic(fused, {nn.Linear})
        assert type(quantized.head) is not nn.Linear
        results.append(quantized(x))
    torch.testing.assert_close(*results)


def test_inference_mode(pair):
    model, _ = pair
    x = image()
    with torch.inference_mode():
        optimized = intel_ext.optimize(model)
        assert_same(optimized(x), model(x))
        optimized.body.conv.weight.mul_(2)
        assert not torch.allclose(optimized(x), model(x))


def test_a_dropped_model_is_freed_at_once(no_grad):
    gc.disable()
    try:
        optimized = intel_ext.optimize(net(), inplace=True)
        optimized(image())
        references = [weakref.ref(x) for x in (*optimized.modules(), *optimized.parameters())]
        del optimized
        assert [reference() for reference in references] == [None] * len(references)
    finally:
        gc.enable()
