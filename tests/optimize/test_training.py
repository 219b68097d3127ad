"""Training an optimized model gives what training the stock one gives."""

import copy

import pytest
import torch
import torch.nn.functional as F
from backward import passes
from blocks import block, conv, image, net, ops_run, steps
from counts import counted
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from reference import ACTIVATIONS, assert_close, assert_same, rms_error
from sklearn.datasets import load_digits
from torch import nn
from torch._dynamo import compiled_autograd
from torch.utils.checkpoint import checkpoint
from torchvision.models.resnet import Bottleneck
from transformers import BertConfig, BertModel, LlamaConfig, LlamaForCausalLM

import intel_ext


def flat(tensors):
    return torch.cat([t.flatten() for t in tensors if t is not None])


def outcome(model, x, loss=lambda model, x: model(x).square().mean()):
    """The gradients and the buffers after one backward pass."""
    torch.manual_seed(1)
    model.zero_grad()
    x = x.clone().requires_grad_()
    loss(model, x).backward()
    return x.grad, flat(p.grad for p in model.parameters()), [b.clone() for b in model.buffers()]


def check(model, x, *loss):
    optimized = intel_ext.optimize(model.train())
    for _ in range(2):
        assert_same(outcome(optimized, x, *loss), outcome(model, x, *loss))
    return optimized


def bottleneck(**norm):
    shortcut = nn.Sequential(nn.Conv2d(8, 16, 1, 2, bias=False), nn.BatchNorm2d(16, **norm))
    return Bottleneck(8, 4, 2, shortcut, norm_layer=lambda n: nn.BatchNorm2d(n, **norm))


def bert():
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 96}
    return BertModel(BertConfig(vocab_size=50, num_hidden_layers=2, **sizes)).train()


def bert_loss(model, x):
    return model(inputs_embeds=x).last_hidden_state.float().sin().mean()


@pytest.mark.parametrize(
    "norm", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]
)
def test_a_norm_takes_its_residual_and_activation(norm):
    optimized, x = check(bottleneck(**norm), image()), image()
    assert "batch_norm+add+relu" in steps(optimized, x)
    names = set(ops_run(outcome, optimized, x))
    assert not names & {
        "aten::batch_norm",
        "aten::convolution_backward",
        "aten::threshold_backward",
    }


def test_a_shared_norm_is_updated_in_order():
    def forward(self, x):
        first, second = self.bn(self.a(x)), self.bn(self.b(x))
        return (first + second).relu()

    check(block(forward), image())


def test_one_value_for_each_channel_is_refused_as_in_stock():
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        intel_ext.optimize(net().train())(image(1, 8, 1, 1))


# Each takes and returns [2, 8, 6, 6]. `y` is an earlier value.
AROUND = [
    lambda m, x, y: m.a(x),
    lambda m, x, y: F.silu(m.bn(m.b(x))),
    lambda m, x, y: F.elu(y + m.bn(m.a(x))),
    lambda m, x, y: m.bn(x).tanh() * y,
    lambda m, x, y: m.pointwise(m.depthwise(x)).sigmoid() * y,
    lambda m, x, y: m.line(x.flatten(2)).view_as(x) + y,
    lambda m, x, y: F.gelu(m.linear(x.permute(0, 2, 3, 1))).permute(0, 3, 1, 2),
    lambda m, x, y: x * y.sin() - y / 2,
    lambda m, x, y: x - x.mean((2, 3), keepdim=True) + y.sum(1, keepdim=True) / 8,
    lambda m, x, y: x @ y / 4,
    lambda m, x, y: x.reshape(2, 6, 48).transpose(1, 2).reshape(2, 8, 6, 6),
    lambda m, x, y: torch.cat([x.narrow(1, 1, 5), y[:, :3]], 1),
    lambda m, x, y: F.pad(x, (1, 0, 0, 2))[:, :, 2:, :6],
    lambda m, x, y: x.gather(3, m.index.expand(2, 8, 6, 6)) + y.index_select(2, m.index),
    lambda m, x, y: torch.where(m.index > 2, x, y),
    lambda m, x, y: x.double().cos().float(),
    lambda m, x, y: F.max_pool2d(x, 3, 1, 1) - F.avg_pool2d(y, 3, 1, 1),
    lambda m, x, y: F.dropout(x, 0.2) + F.adaptive_avg_pool2d(y, 1),
]


@settings(max_examples=150)
@given(
    program=st.lists(st.tuples(st.sampled_from(AROUND), st.integers(0, 9)), min_size=2, max_size=6),
    channels_last=st.booleans(),
)
def test_random_networks(program, channels_last):
    def forward(self, x):
        values = [self.a(x)]
        for step, other in program:
            values.append(step(self, values[-1], values[other % len(values)]))
        return values[-1]

    torch.manual_seed(0)
    model = block(
        forward,
        depthwise=conv(groups=8),
        pointwise=nn.Conv2d(8, 8, 1),
        line=nn.Conv1d(8, 8, 3, padding=1),
        linear=nn.Linear(8, 8),
        index=torch.tensor([3, 0, 0, 5, 2, 4]),
    )
    layout = torch.channels_last if channels_last else torch.contiguous_format
    check(model, image(2, 8, 6, 6).contiguous(memory_format=layout))


def penalty(model, x):
    (gradient,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return (gradient.norm() - 1).square()


def accumulated(model, x):
    model(x).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    return model(2 * x).square().mean() + model(x + 1).mean()


def retained(model, x):
    loss = model(x).square().mean()
    loss.backward(retain_graph=True)
    return loss


def checkpointed(reentrant):
    return lambda model, x: checkpoint(model, x, use_reentrant=reentrant).square().mean()


@pytest.mark.parametrize(
    "loss", [penalty, accumulated, retained, checkpointed(True), checkpointed(False)]
)
@pytest.mark.parametrize("make", [net, bottleneck])
def test_ways_to_use_gradients(make, loss):
    check(make(), image(), loss)


def test_checkpointing_a_block_that_branches_on_shapes():
    def forward(self, x):
        y = self.a(x).relu()
        return self.b(y) if y.shape[0] == 2 else y

    check(block(forward), image(), checkpointed(False))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_bert_with_dropout(checkpointing):
    model = bert()
    if checkpointing:
        model.gradient_checkpointing_enable()
    check(model, torch.randn(2, 40, 64), bert_loss)


def test_frozen_layers_and_hooks():
    model, seen = net().train(), []
    model.stem.requires_grad_(False)
    model.body.bn.eval()
    model.body.conv.weight.register_hook(lambda gradient: seen.append(gradient))
    optimized = intel_ext.optimize(model)
    x = image()
    assert_same(outcome(optimized, x), outcome(model, x))
    assert_same(*seen)
    assert optimized.stem[0].weight.grad is None


def test_function_transforms():
    def per_sample(model, x):
        def loss(parameters, sample):
            return torch.func.functional_call(model, parameters, sample[None]).square().sum()

        each = torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)
        return flat(each.values()), torch.func.jvp(model, (x,), (x,)), torch.func.jacrev(model)(x)

    model, x = net(), image()
    assert_same(per_sample(intel_ext.optimize(model), x), per_sample(model, x))


def saved_bytes(model, x):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        result = model(x)
    assert result.requires_grad
    return sum(storages.values())


@pytest.mark.parametrize("norm", [nn.Identity(), nn.BatchNorm2d(8), nn.BatchNorm2d(8).eval()])
@pytest.mark.parametrize("name", [name for name in ACTIVATIONS if name != "prelu"])
def test_no_more_is_saved_than_in_stock(name, norm):
    args, activate = ACTIVATIONS[name]

    def forward(self, x):
        y = activate(self.bn(self.a(x)), *args)
        return self.a(activate(self.bn(self.b(y)) + y, *args) * y)

    model, x = block(forward), image().requires_grad_()
    model.bn = norm
    assert 0 < saved_bytes(intel_ext.optimize(model), x) <= saved_bytes(model, x)


def test_a_residual_may_be_overwritten_where_stock_allows_it():
    def forward(self, x):
        y = x * 2
        z = F.gelu(self.bn(self.a(x)) + y)
        return z + y.add_(1)

    check(block(forward), image())


@pytest.mark.parametrize("where", ["no autocast", "forward", "forward and backward"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_is_as_accurate_as_autocast(dtype, where):
    def gradients(model, enabled):
        errors = []
        for seed in range(6):
            x = torch.randn(2, 40, 64, generator=torch.Generator().manual_seed(seed))
            model.zero_grad()
            torch.manual_seed(1)
            with torch.autocast("cpu", dtype, enabled):
                loss = 1024 * bert_loss(model, x)
            with torch.autocast("cpu", dtype, enabled and where == "forward and backward"):
                loss.backward()
            errors.append(flat(p.grad for p in model.parameters()))
        return flat(errors)

    model = bert()
    exact, stock = gradients(model, False), gradients(model, True)
    ours = gradients(intel_ext.optimize(model, dtype), where != "no autocast")
    assert ours.dtype == torch.float32
    assert 0 < rms_error(ours, exact) <= 1.25 * rms_error(stock, exact)


def test_the_overrides_reach_the_backward_pass_of_our_calls_only():
    model = block(lambda self, x: (x @ self.w).tanh(), w=nn.Parameter(torch.randn(64, 64)))
    optimized, x = intel_ext.optimize(model), torch.randn(64, 64)
    earlier, ours, later = model(x).sum(), optimized(x).sum(), model(x).sum()
    assert "intel_ext::product" in ops_run(ours.backward)
    assert "intel_ext::product" not in ops_run((earlier + later).backward)
    assert_close(2 * optimized.w.grad, model.w.grad)


def test_tiny_updates_are_kept():
    model = nn.Linear(4, 4, bias=False)
    nn.init.ones_(model.weight)
    model, optimizer = intel_ext.optimize(
        model, torch.optim.SGD(model.parameters(), 1e-5), torch.bfloat16
    )
    for _ in range(10):
        optimizer.zero_grad()
        model(torch.ones(1, 4)).sum().backward()
        optimizer.step()
    assert_close(model.weight, torch.full((4, 4), 1 - 1e-4))


def test_the_gradient_scaler_backs_off_and_then_trains():
    model, x = net().train(), image()
    model, optimizer = intel_ext.optimize(
        model, torch.optim.Adam(model.parameters()), torch.float16
    )
    scaler, losses = torch.amp.GradScaler("cpu", 2.0**24), []
    for _ in range(30):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            losses.append(F.cross_entropy(model(x), torch.tensor([0, 1])))
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2**24
    assert losses[-1] < 0.9 * losses[0]
    assert flat(model.parameters()).isfinite().all()


def cnn():
    layers = [nn.Unflatten(1, (1, 8))]
    for inputs, outputs, stride in ((1, 16, 1), (16, 32, 2)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10))


def transformer():
    layer = nn.TransformerEncoderLayer(32, 2, 64, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Linear(8, 32), layer, nn.Flatten(), nn.Linear(256, 10))


class ReadsRows(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm = nn.LSTM(8, 32, batch_first=True), nn.BatchNorm1d(256)
        self.head = nn.Linear(256, 10)

    def forward(self, x):
        return self.head(self.norm(self.body(x)[0].flatten(1)))


@pytest.mark.parametrize("make", [cnn, transformer, ReadsRows])
def test_real_digits_are_learned_as_by_stock(make):
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    x, labels = torch.tensor(digits.images).float()[order] / 16, torch.tensor(digits.target)[order]

    def train(model, dtype=None):
        optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
        if dtype:
            model, optimizer = intel_ext.optimize(model, optimizer, dtype)
        torch.manual_seed(1)
        losses = []
        for batch in torch.arange(1400).split(50) * 5:
            optimizer.zero_grad()
            losses.append(F.cross_entropy(model(x[batch]), labels[batch]))
            losses[-1].backward()
            optimizer.step()
        with torch.no_grad():
            right = model.eval()(x[1400:]).argmax(1) == labels[1400:]
        return torch.stack(losses).detach(), right.float().mean()

    model = make()
    curve, accuracy = train(copy.deepcopy(model))
    assert accuracy > 0.93
    for dtype in (torch.float32, torch.bfloat16):
        our_curve, our_accuracy = train(copy.deepcopy(model), dtype)
        assert our_accuracy >= accuracy - 0.01
        assert (our_curve - curve).abs().max() < (5e-3 if dtype == torch.float32 else 0.1)


@pytest.mark.parametrize("view_first", [False, True])
def test_running_statistics_are_read_after_their_update(view_first):
    def forward(self, x):
        y = self.a(x)
        early = self.bn.running_mean.view(1, -1, 1, 1)
        return self.bn(y) + (y - (early if view_first else self.bn.running_mean[:, None, None]))

    check(block(forward), image())


@pytest.mark.parametrize("name", ["PReLU", "ReLU", "GELU"])
def test_an_activation_after_a_norm_in_low_precision(name):
    model = nn.Sequential(conv(), nn.BatchNorm2d(8), getattr(nn, name)(), conv())
    optimized, x = intel_ext.optimize(model, torch.bfloat16), image()
    exact = outcome(model, x)[1]
    assert rms_error(outcome(optimized, x)[1], exact) < 0.1 * rms_error(exact, 0 * exact)


def test_writes_between_the_passes_are_allowed_and_refused_as_in_stock():
    def forward(self, x):
        y = (self.bn(self.a(x)) * 2).permute(0, 3, 2, 1)
        y += self.linear(y)
        return y

    optimized = check(block(forward, linear=nn.Linear(8, 8)), image())
    loss = optimized(image()).sum()
    nn.init.ones_(optimized.bn.weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_compiled_autograd():
    def loss(model, x):
        result = model(x).square().mean()
        with compiled_autograd._enable(torch.compile(backend="eager")):
            result.backward(retain_graph=True)
        return result

    check(net(), image(), loss)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("tail", ["cat", "permute", "mean"])
def test_a_lone_norm_on_a_batch_of_one(training, tail):
    def forward(self, x):
        y = self.a(x)
        z = self.bn(y)
        if tail == "cat":
            return self.wide(torch.cat([z, y], 1))
        if tail == "mean":
            return z.mean(1) * self.b(y)
        return self.linear(z.permute(0, 2, 3, 1)) * self.b(y).mean()

    model = block(forward, wide=nn.Conv2d(16, 8, 1), linear=nn.Linear(8, 8)).train(training)
    x = image(1, 8, 6, 5)
    assert_same(outcome(intel_ext.optimize(model), x), outcome(model, x))


@pytest.mark.parametrize("holder", ["hook", "detached", "sum", "caller", "array"])
def test_a_gradient_that_another_holds_is_not_written_over(holder):
    class Lends(torch.autograd.Function):
        @staticmethod
        def forward(_, y):
            return y.clone()

        @staticmethod
        def backward(_, gradient):
            held.append(gradient.numpy().copy())
            return torch.from_numpy(held[-1])

    def run(model):
        torch.manual_seed(1)
        x, upstream = torch.randn(2, 40, 16)
        y = model(x)
        if holder in ("hook", "detached"):
            y.register_hook(lambda g: held.append(g if holder == "hook" else g.detach()))
        y = Lends.apply(y) if holder == "array" else y + model(-x) if holder == "sum" else y
        (y if holder == "caller" else y * 2).backward(upstream)
        return [upstream, *map(torch.as_tensor, held), model[0].weight.grad]

    for tail in ([nn.ReLU()], [nn.SiLU()], [nn.BatchNorm1d(16), nn.SiLU()], [nn.Dropout()]):
        stock, found = nn.Sequential(nn.Linear(16, 16), *tail), []
        for model in (intel_ext.optimize(stock), stock):
            held = []
            found.append(run(model))
        assert_same(*found)


@pytest.mark.parametrize("alpha", [4, 1])
def test_lora_is_one_program_with_no_pass_between_its_layers(alpha):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    base = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes))
    stock = get_peft_model(base, LoraConfig(r=4, lora_alpha=alpha, init_lora_weights=False)).train()
    fast, tokens = intel_ext.optimize(stock), torch.randint(50, (2, 9))

    def run(model):
        trained = [p for p in model.parameters() if p.requires_grad]
        return passes(lambda: model(tokens, use_cache=False).logits, trained)

    with counted() as counts:
        assert_same(run(fast), run(stock))
    assert counts.dispatched == 1
    with torch.profiler.profile(record_shapes=True) as profile:
        fast(tokens, use_cache=False)
    passes_over = [
        e.input_shapes[0] for e in profile.events() if e.name in ("aten::mul", "aten::add")
    ]
    assert passes_over.count([2, 9, 4]) == 4 and [2, 9, 64] not in passes_over
