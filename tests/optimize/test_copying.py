"""A copy behaves as its original does and is independent of it, or there is an error."""

import copy
import functools
import pickle
import weakref
from types import MethodType

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference import assert_same
from torch import nn
from torch.nn.utils import prune
from torch.optim import LBFGS, SGD

import intel_ext
from intel_ext import optimize
from intel_ext.inspection.reach import parts
from intel_ext.quantization import Dynamic, prepare

every_verb = pytest.mark.parametrize(
    "verb",
    [optimize, lambda m: intel_ext.quantize(m, Dynamic()), lambda m: prepare(m, Dynamic())],
    ids=["optimize", "quantize", "prepare"],
)


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


def backward(model):
    loss = model(torch.ones(4, 8)).square().mean()
    loss.backward()
    return loss


def test_with_an_optimizer_nothing_is_copied():
    model = mlp()
    optimizer = SGD(model.parameters())
    parameters = list(model.parameters())
    same_model, same_optimizer = optimize(model, optimizer)
    assert same_model is model and same_optimizer is optimizer
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert intel_ext.explain(model).optimized


class Owner:
    """As extractors of features do, it holds the model too."""

    def __init__(self, model):
        self.model, self.seen = model, []

    def __call__(self, module, args, result):
        self.keep(result)

    def method(self, module, args, result):
        self.keep(result)

    def keep(self, result):
        self.seen.append(result)


@every_verb
@pytest.mark.parametrize(
    "hook",
    [
        lambda owner: owner,
        lambda owner: owner.method,
        lambda owner: functools.partial(Owner.method, owner),
        lambda owner: functools.partial(lambda seen, *call: seen.append(call), owner.seen),
        lambda owner: lambda *call: owner.seen.append(call),
    ],
)
def test_hooks_fill_their_owners_objects(verb, hook):
    owner = Owner(mlp())
    owner.model[0].register_forward_hook(hook(owner))
    verb(owner.model)(torch.ones(4, 8))
    assert len(owner.seen) == 1


@every_verb
def test_an_earlier_handle_removes_its_hook_from_both(verb):
    model, calls = mlp(), []
    handles = [
        model[0].register_forward_hook(lambda *_: calls.append(1), with_kwargs=True),
        model.register_forward_pre_hook(lambda *_: calls.append(2)),
        model.register_state_dict_pre_hook(lambda *_: calls.append(3)),
    ]
    models = [model, first := verb(model), optimize(first)]
    for count in (9, 0):
        calls.clear()
        for each in models:
            each(torch.ones(4, 8)), each.state_dict()
        assert len(calls) == count
        for handle in handles:
            handle.remove()


def test_a_handle_outlives_the_original():
    model = mlp()
    handle = model[0].weight.register_hook(torch.zeros_like)
    model = optimize(model)
    backward(model)
    assert not model[0].weight.grad.any()
    handle.remove()
    backward(model)
    assert model[0].weight.grad.any()


def test_what_the_original_does_to_its_own_hooks_leaves_the_copy_alone():
    model, x = nn.Sequential(nn.LazyLinear(8), nn.Linear(8, 8)), torch.ones(4, 8)
    prune.l1_unstructured(model[1], "weight", 0.5)
    duplicate = optimize(model)
    model(x), prune.remove(model[1], "weight")
    duplicate[1].weight_orig.data.zero_()
    assert_same(duplicate(x), duplicate[1].bias.expand(4, 8).contiguous())


def test_parameters_keep_their_attributes_gradients_and_hooks():
    model, sums = mlp(), []
    weight = model[0].weight
    weight.no_decay, weight.partner = [True], model[2].weight
    weight.register_post_accumulate_grad_hook(lambda p: sums.append(p.grad.sum()))
    backward(model)
    duplicate = optimize(model)
    new = duplicate[0].weight
    assert new.no_decay == [True] and new.no_decay is not weight.no_decay
    assert new.partner is duplicate[2].weight
    backward(duplicate)
    assert_same(new.grad, 2 * weight.grad)
    assert_same(sums[1], 2 * sums[0])


class Marked(nn.Parameter):
    pass


def in_one_flat_buffer(model):
    model.flat = torch.randn(150)
    model[0].weight.data, model[2].bias.data = model.flat[3:67].view(8, 8), model.flat[60:68]


def through_numpy(model):
    array = np.ones((9, 8), dtype=np.float32)
    model[0].weight.data, model[2].weight.data = map(torch.from_numpy, (array[1:], array[:8]))


@pytest.mark.parametrize(
    "tie",
    [
        lambda m: setattr(m[2].weight, "data", m[0].weight.data.t()),
        lambda m: setattr(m[2], "bias", nn.Parameter(m[0].weight[:, 3])),
        lambda m: m[2].register_buffer("row", m[0].weight.detach()[2].expand(3, 8)),
        in_one_flat_buffer,
        lambda m: setattr(m[2], "weight", Marked(m[0].weight.data)),
        through_numpy,
    ],
)
def test_tensors_that_share_memory_still_do(tie):
    tie(model := mlp())
    before, duplicate = copy.deepcopy(model.state_dict()), optimize(model)
    duplicate[0].weight.data.mul_(2)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    model[0].weight.data.mul_(2)
    torch.testing.assert_close(
        duplicate.state_dict(), model.state_dict(), rtol=0, atol=0, check_stride=True
    )
    pairs = zip(duplicate.parameters(), model.parameters(), strict=True)
    assert all(type(new) is type(old) and new.requires_grad for new, old in pairs)


def test_a_view_of_a_weight_follows_it_and_passes_gradients_to_it():
    model = mlp()
    model.views = [model[0].weight[2:].t()]
    model.register_forward_hook(lambda self, args, y: F.linear(y[:, :6], self.views[0]))
    duplicate = optimize(model)
    for each in (duplicate, model):
        with torch.no_grad():
            each[0].weight.neg_()
        backward(each)
    assert_same(duplicate[0].weight.grad, model[0].weight.grad)


def scaled_by_a_global(module, args, y):
    return y * LAYER.bias


def with_a_global(model):
    global LAYER
    LAYER = model[0]
    model.register_forward_hook(scaled_by_a_global)


def with_a_weak_reference(refer, follow):
    def set_up(model):
        vars(model[1])["parent"] = refer(model)
        model[1].register_forward_hook(lambda m, args, y: y * follow(m.parent)[0].bias)

    return set_up


def wraps_its_forward(model):
    inner = model[0].forward
    model[0].forward = MethodType(lambda self, x: 2 * inner(x), model[0])


@pytest.mark.parametrize(
    "set_up",
    [
        lambda m: setattr(m, "forward", torch.no_grad()(m.forward)),
        lambda m: setattr(m[1], "forward", m[0].bias.mul),
        lambda m: m.register_forward_hook(lambda _, args, y, b=m[0].bias: y * b),
        lambda m: m.register_forward_hook(lambda _, args, y, *, b=m[0].bias: y * b),
        lambda m: m.register_forward_hook(functools.partial(lambda *c, b: c[2] * b, b=m[0].bias)),
        wraps_its_forward,
        with_a_global,
        with_a_weak_reference(weakref.ref, lambda reference: reference()),
        with_a_weak_reference(weakref.proxy, lambda proxy: proxy),
    ],
)
def test_code_that_refers_to_the_model_follows_the_copy(no_grad, set_up):
    set_up(model := mlp())
    duplicate, x, state = optimize(model), torch.randn(4, 8), mlp().state_dict()
    before = model(x)
    duplicate.load_state_dict(state)
    result = duplicate(x)
    assert torch.equal(model(x), before)
    model.load_state_dict(state)
    assert_same(result, model(x))


def test_a_hook_of_load_state_dict_gets_the_copy():
    model, seen = mlp(), []
    model.register_load_state_dict_pre_hook(lambda module, *_: seen.append(module))
    duplicate = optimize(model)
    duplicate.load_state_dict(model.state_dict())
    assert seen == [duplicate]


def test_a_graph_module_keeps_its_hooks_and_mode(no_grad):
    model, x = torch.fx.symbolic_trace(mlp()).eval(), torch.ones(4, 8)
    model.register_forward_hook(lambda module, args, y: -y)
    assert_same(optimize(model)(x), model(x))
    assert not optimize(model).training


def test_a_feature_extractor_keeps_its_modes_its_graph_and_its_containers(no_grad):
    from torchvision.models.feature_extraction import create_feature_extractor

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.last = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), nn.Tanh()
            self.register_buffer("gain", torch.ones(8))

        def forward(self, x):
            return self.last(F.dropout(self.body(x) * self.gain, training=self.training))

    model, x = create_feature_extractor(Net(), ["last"]).eval(), torch.randn(4, 8)
    model.spare = nn.Linear(2, 2)
    duplicate = optimize(model)
    assert_same(duplicate(x), model(x))
    assert list(duplicate.state_dict()) == list(model.state_dict())
    assert not duplicate.train()(x)["last"].all()


class Rebuilt(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 8), nn.Dropout())

    def forward(self, x):
        return self.body(x)

    def __deepcopy__(self, memo):
        (new := Rebuilt()).load_state_dict(self.state_dict())
        return new


def test_a_model_that_builds_its_own_copy_keeps_its_modes_and_hooks(no_grad):
    model, x = Rebuilt().eval(), torch.randn(4, 8)
    model.body[0].register_forward_hook(lambda module, args, y: -y)
    assert_same(optimize(model)(x), model(x))
    with pytest.raises(ValueError, match=r"builds 'body\.0' anew.*inplace=True"):
        intel_ext.quantize(model, Dynamic())


def test_a_class_that_was_made_by_exec_is_copied():
    scope = {"nn": nn}
    exec("class Net(nn.Linear): pass", scope)
    model, x = scope["Net"](8, 8), torch.randn(4, 8)
    assert_same(optimize(model, sample_input=x)(x), model(x))


def test_a_trainers_data_is_not_searched():
    model, rows = mlp(), torch.ones(4, 8)
    model.loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(rows))
    assert not any(part is rows for part in parts(model))


def test_ddp_keeps_its_communication_hook(monkeypatch):
    def doubling(state, bucket):
        (future := torch.futures.Future()).set_result(2 * bucket.buffer())
        return future

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        model = nn.parallel.DistributedDataParallel(mlp())
        model.register_comm_hook(None, doubling)
        duplicate = optimize(model)
        backward(model), backward(duplicate)
        assert_same(duplicate.module[0].bias.grad, model.module[0].bias.grad)
    finally:
        torch.distributed.destroy_process_group()


def fills_the_models_list(model):
    owner = Owner(None)
    model.seen = owner.seen
    model[0].register_forward_hook(owner)


class Steering(Owner):
    def method(self, module, args, result):
        return result * self.gain

    @property
    def gain(self):
        return self.model[0].bias


def names_its_layers(model):
    names = {layer: name for name, layer in model.named_children()}
    model[0].register_forward_hook(lambda layer, *_: print(names[layer]))


def shares_a_layer(model):
    model[0].__class__ = type("Shared", (nn.Linear,), {"__deepcopy__": lambda self, memo: self})


@pytest.mark.parametrize(
    ("set_up", "cause"),
    [
        (lambda m: m.register_forward_hook(Steering(m).method), "`Steering.method` would go on"),
        (lambda m: setattr(m, "cached", functools.cache(m[0].forward)), "original's Linear"),
        (names_its_layers, "original's (Linear|Tanh)"),
        (fills_the_models_list, "`Owner` would go on using the original's list"),
        (shares_a_layer, "shares '0'"),
        (lambda m: m.share_memory(), "'0.weight' is in shared memory"),
        (lambda m: setattr(m, "batches", (x for x in ())), "generator"),
    ],
)
def test_what_cannot_be_copied_faithfully_is_refused(set_up, cause):
    set_up(model := mlp())
    with pytest.raises(ValueError, match=f"{cause}.*inplace=True"):
        optimize(model)
    assert not intel_ext.explain(model).optimized
    assert optimize(model, inplace=True) is model


def test_an_optimizers_copy_keeps_its_hooks_and_its_wrapped_step():
    def clipped(model):
        optimizer = SGD(model.parameters(), 0.5)
        optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(model[0].weight, 0))
        step = optimizer.step
        optimizer.step = lambda: (nn.utils.clip_grad_norm_(model.parameters(), 0.01), step())
        return model, optimizer

    stock = clipped(mlp())
    ours = optimize(*stock, inplace=False)
    for model, optimizer in (ours, stock):
        backward(model)
        optimizer.step()
    assert ours[0] is not stock[0]
    assert_same(*(dict(model.state_dict()) for model, _ in (ours, stock)))


def test_a_scheduler_that_cannot_move_to_the_optimizers_copy_is_refused():
    from timm.scheduler import CosineLRScheduler

    optimizer = SGD((model := mlp()).parameters())
    scheduler = CosineLRScheduler(optimizer, 9)
    with pytest.raises(ValueError, match=r"CosineLRScheduler.*inplace=True"):
        optimize(model, optimizer, inplace=False)
    assert scheduler.optimizer is optimizer


@pytest.mark.parametrize("kind", [SGD, LBFGS])
@pytest.mark.parametrize("clearing", ["optimizer", "zeros", "model"])
@pytest.mark.parametrize("trained_before", [False, True])
def test_an_optimizer_that_was_left_on_the_original_raises(kind, clearing, trained_before):
    def step():
        (model if clearing == "model" else optimizer).zero_grad(clearing != "zeros")
        optimizer.step(lambda: backward(model))

    optimizer = kind((model := mlp()).parameters(), lr=0.01)
    if trained_before:
        step()
    model = optimize(model)
    with pytest.raises(RuntimeError, match=r"trains nothing.*Pass the optimizer"):
        step(), step()


@pytest.mark.parametrize(
    ("build", "verb"),
    [(mlp, lambda m: optimize(optimize(m))), (lambda: nn.LazyLinear(8), optimize)],
    ids=["copied twice", "lazy"],
)
def test_an_optimizer_that_was_left_further_behind_raises(build, verb):
    optimizer = SGD((model := build()).parameters())
    backward(model := verb(model))
    with pytest.raises(RuntimeError, match="trains nothing"):
        optimizer.step()


def test_a_loss_of_zero_is_no_sign_of_an_optimizer_left_behind():
    optimizer = SGD((model := mlp()).parameters())
    teacher, x = optimize(model), torch.ones(4, 8)
    (model(x) - teacher(x)).abs().sub(1).relu().sum().backward()
    assert not any(p.grad.any() for p in (*model.parameters(), *teacher.parameters()))
    optimizer.step()


def test_a_second_optimizer_needs_nothing_in_place_and_raises_on_a_copy():
    for inplace in (None, False):
        model = mlp()
        first, second = (SGD(model[i].parameters(), 0.1) for i in (0, 2))
        model, first = optimize(model, first, inplace=inplace)
        backward(model), first.step()
        if inplace is False:
            with pytest.raises(RuntimeError, match=r"original '2\.weight'"):
                second.step()
        else:
            before = model[2].weight.clone()
            second.step()
            assert not torch.equal(model[2].weight, before)


def test_training_goes_on_beside_copies_that_serve_or_explain_it():
    model = mlp()
    model.unused = nn.Parameter(torch.ones(3))
    optimizer, served, losses = SGD(model.parameters(), 0.1), [], []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(backward(model).item())
        served.append(optimize(model))
        backward(served[-1])  # for a saliency map, say
        optimizer.step()
    assert losses == sorted(losses, reverse=True)
    assert b"untrained" not in pickle.dumps(served[0])


def test_a_copy_can_be_copied_with_its_scheduled_optimizer():
    optimizer = SGD((model := optimize(mlp())).parameters(), 0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model, optimizer = optimize(model, optimizer, inplace=False)
    backward(model), optimizer.step(), scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.05


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("compile", [torch.jit.script, lambda m: torch.jit.trace(m, torch.ones(8))])
def test_a_hook_may_call_a_script_module(compile):
    model, head, x = mlp(), compile(mlp()), torch.randn(4, 8)
    model.register_forward_hook(lambda module, args, y: head(y))
    assert_same(optimize(model, sample_input=x)(x), model(x))
