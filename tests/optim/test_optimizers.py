"""Fused update steps leave the optimizer, and its checkpoints, stock's."""

import copy
import pickle

import pytest
import torch
from blocks import image, net, ops_run
from reference import assert_same
from torch import nn
from torch.optim import LBFGS, SGD, Adagrad, Adam, AdamW, RMSprop

import intel_ext

FUSED = [
    (SGD, {}),
    (SGD, {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}),
    (SGD, {"momentum": 0.9, "nesterov": True, "maximize": True}),
    (Adam, {}),
    (Adam, {"amsgrad": True, "weight_decay": 0.1, "maximize": True, "betas": (0.4, 0.9)}),
    (Adam, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    (AdamW, {"amsgrad": True, "eps": 1e-3}),
    (Adagrad, {}),
    (Adagrad, {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 1}),
    (Adagrad, {"maximize": True}),
]


def pairs(kind, model=None, **settings):
    """(optimized, stock), each a model and its optimizer."""
    model = model or net()
    ours, stock = (
        (each, kind(each.parameters(), **{"lr": 0.01} | settings))
        for each in (model, copy.deepcopy(model))
    )
    return intel_ext.optimize(*ours, inplace=True), stock


def step(model, optimizer, seed=0, skip=0):
    torch.manual_seed(seed)
    for index, parameter in enumerate(model.parameters()):
        parameter.grad = None if index < skip else torch.randn(parameter.shape).to(parameter.dtype)
    return any("_fused" in name for name in ops_run(optimizer.step))


def assert_same_state(ours, stock):
    for a, b in zip(ours, stock, strict=True):
        assert_same(dict(a.state_dict()), dict(b.state_dict()))
    assert_same(*([p.grad for p in model.parameters()] for model, _ in (ours, stock)))


@pytest.mark.parametrize(("kind", "settings"), FUSED)
def test_a_fused_step_is_stocks(kind, settings):
    ours, stock = pairs(kind, **settings)
    for seed in range(4):
        assert step(*ours, seed)
        assert not step(*stock, seed)
    assert type(ours[1]) is kind
    assert_same_state(ours, stock)


@pytest.mark.parametrize(("kind", "settings"), [FUSED[1], FUSED[3], FUSED[8]])
def test_late_gradients_and_other_layouts(kind, settings):
    ours, stock = pairs(kind, **settings)
    for model, optimizer in (ours, stock):
        step(model, optimizer, 0, skip=2)
        step(model, optimizer, 1)
        model.to(memory_format=torch.channels_last)
        step(model, optimizer, 2)
    assert_same_state(ours, stock)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (RMSprop, {}),
        (Adam, {"foreach": True}),
        (SGD, {"fused": False}),
        (SGD, {"lr": torch.ones(())}),
    ],
)
def test_other_optimizers_and_the_users_choices_stand(kind, settings):
    ours, stock = pairs(kind, **settings)
    assert not step(*ours) and not step(*stock)
    assert_same_state(ours, stock)


@pytest.mark.parametrize("switch", [{"fuse_update_step": False}, {"level": "O0"}])
def test_it_has_a_switch(switch):
    ours, _ = pairs(SGD)
    assert not step(*intel_ext.optimize(*ours, split_master_weight_for_bf16=True, **switch))


@pytest.mark.parametrize("kind", [SGD, Adagrad, LBFGS])
def test_closures_and_sparse_gradients(kind):
    model = nn.Sequential(nn.Embedding(9, 4, sparse=kind is not LBFGS), nn.Linear(4, 2))
    results = []
    for contender, optimizer in pairs(kind, model):

        def closure(model=contender):
            model.zero_grad()
            loss = model(torch.tensor([1, 5, 5])).square().mean()
            loss.backward()
            return loss

        losses = optimizer.step(closure), optimizer.step(closure=closure)
        results.append((losses, list(contender.parameters())))
    assert_same(*results)


@pytest.mark.parametrize("load_first", [False, True])
def test_checkpoints_go_both_ways(load_first):
    ours, stock = pairs(AdamW)
    for source in (ours, stock):
        step(*source)
        saved = [copy.deepcopy(part.state_dict()) for part in source]
        model = net()
        target = model, AdamW(model.parameters())
        if source is stock and not load_first:
            target = intel_ext.optimize(*target)
        for part, state in zip(target, saved, strict=True):
            part.load_state_dict(state)
        if source is stock and load_first:
            target = intel_ext.optimize(*target)
        assert step(*target, 1) == (source is stock)
        step(*source, 1)
        assert_same_state(target, source)


@pytest.mark.parametrize("built_first", [False, True])
def test_a_scheduler_drives_it(built_first):
    model = net()
    twin = copy.deepcopy(model)
    ours, stock = ((m, SGD(m.parameters(), 0.1, 0.9)) for m in (model, twin))
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(stock[1], 1.0, 9)]
    ours = ours if built_first else intel_ext.optimize(*ours)
    schedulers.append(torch.optim.lr_scheduler.OneCycleLR(ours[1], 1.0, 9))
    ours = intel_ext.optimize(*ours) if built_first else ours
    for seed in range(4):
        assert step(*ours, seed) and not step(*stock, seed)
        for scheduler in schedulers:
            scheduler.step()
    assert_same_state(ours, stock)


def test_a_step_that_raises_leaves_no_trace():
    (model, optimizer), (_, stock) = pairs(Adam)
    optimizer.param_groups[0]["eps"] = "none"
    with pytest.raises((TypeError, RuntimeError)):
        step(model, optimizer)
    optimizer.param_groups[0]["eps"] = 1e-8
    assert optimizer.state_dict()["param_groups"] == stock.state_dict()["param_groups"]
    assert b"intel_ext" not in pickle.dumps(optimizer)


def test_a_later_hook_may_replace_the_gradients():
    def transposed(optimizer, args, kwargs):
        for p in optimizer.param_groups[0]["params"]:
            p.grad = p.grad.transpose(0, -1).contiguous().transpose(0, -1)

    ours, stock = pairs(Adam)
    for contender in (ours, stock):
        contender[1].register_step_pre_hook(transposed)
        step(*contender, 0)
        step(*contender, 1)
    assert_same_state(ours, stock)


def test_a_stale_graph_is_refused_as_in_stock():
    (model, optimizer), _ = pairs(SGD)
    loss = model(image()).sum()
    step(model, optimizer)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def twice(parameters, optimizer):
    optimizer.param_groups[0]["params"].append(parameters[0])


def overlapping_parameters(parameters, optimizer):
    memory = torch.randn(60)
    parameters[0].data, parameters[1].data = memory[:40], memory[20:]


def gradient_in_a_parameter(parameters, optimizer):
    parameters[0].grad = parameters[0].detach()


def one_state(parameters, optimizer):
    optimizer.state[parameters[1]] = optimizer.state[parameters[0]]


def with_steps(make):
    def load(parameters, optimizer):
        saved = optimizer.state_dict()
        for state in saved["state"].values():
            state["step"] = make()
        optimizer.load_state_dict(saved)

    return load


def one_step(parameters, optimizer):
    counter = torch.tensor(3.0)
    with_steps(lambda: counter)(parameters, optimizer)
    for parameter in parameters:
        optimizer.state[parameter]["step"] = counter


@pytest.mark.parametrize("kind", [AdamW, Adagrad])
@pytest.mark.parametrize(
    ("change", "is_fused"),
    [
        (twice, False),
        (overlapping_parameters, False),
        (gradient_in_a_parameter, False),
        (one_state, False),
        (one_step, False),
        (with_steps(lambda: torch.tensor(3)), False),
        (with_steps(lambda: torch.tensor(3).half()), False),
        (with_steps(lambda: torch.tensor(3).double()), True),
        (with_steps(lambda: 3), True),
    ],
)
def test_shared_memory_and_old_checkpoints_take_stocks_steps(kind, change, is_fused):
    ours, stock = pairs(kind, nn.LayerNorm(40), weight_decay=0.5)
    for (model, optimizer), fused in ((ours, is_fused), (stock, False)):
        step(model, optimizer)
        change(list(model.parameters()), optimizer)
        assert any("_fused" in name for name in ops_run(optimizer.step)) == fused
    assert_same_state(ours, stock)


def test_neighbours_in_one_buffer_are_fused():
    (model, optimizer), _ = pairs(Adam, nn.LayerNorm(8))
    model.weight.grad, model.bias.grad = torch.randn(2, 8)
    assert "aten::_fused_adam_" in ops_run(optimizer.step)


def test_a_grad_scaler_unscales_and_skips():
    ours, stock = pairs(Adam, nn.Linear(4, 4))
    for model, optimizer in (ours, stock):
        scaler = torch.amp.GradScaler("cpu")
        for factor in (1, torch.inf, 2):
            optimizer.zero_grad()
            scaler.scale(factor * model(torch.ones(4)).square().sum()).backward()
            names = ops_run(scaler.step, optimizer)
            scaler.update()
        assert ("aten::_fused_adam_" in names) == (model is ours[0])
    assert_same_state(ours, stock)


def test_an_earlier_hook_sees_the_groups_as_they_were():
    model, seen = nn.Linear(4, 4), []
    optimizer = Adam(model.parameters())
    optimizer.register_step_post_hook(lambda o, *_: seen.append(o.param_groups[0]["fused"]))
    assert step(*intel_ext.optimize(model, optimizer, inplace=True))
    assert seen == [None]


def test_an_optimizer_that_accelerate_has_wrapped_is_fused():
    from accelerate import Accelerator

    model = nn.Linear(4, 4)
    wrapped = Accelerator(cpu=True).prepare(model, Adam(model.parameters()))
    assert step(*intel_ext.optimize(*wrapped))


def test_compiling_the_step_takes_no_step_of_its_own():
    ours, stock = pairs(Adam, nn.Linear(4, 4))
    for model, optimizer in (ours, stock):
        model(torch.ones(4)).sum().backward()
        compiled = torch.compile(optimizer.step, backend="eager")
        compiled(), compiled(), optimizer.step()
    assert_same_state(ours, stock)


def test_an_optimizer_that_takes_over_the_attributes_steps_itself():
    (model, optimizer), stock = pairs(Adam)
    heir = Adam.__new__(Adam)
    vars(heir).update(vars(optimizer))
    del optimizer
    assert step(model, heir) and not step(*stock)
    assert_same_state((model, heir), stock)
