"""Small models, and ways to see what ran."""

import torch
from reference import assert_same
from torch import nn

import intel_ext
from intel_ext.capture import runner


def randomize(model):
    """Gives the norms statistics that matter, and returns the model in eval mode."""
    with torch.no_grad():
        for norm in model.modules():
            if isinstance(norm, nn.modules.batchnorm._BatchNorm) and norm.track_running_stats:
                norm.running_mean.normal_(0, 0.3)
                norm.running_var.uniform_(0.5, 1.5)
                if norm.affine:
                    norm.weight.uniform_(0.5, 1.5)
                    norm.bias.normal_(0, 0.3)
    return model.eval()


def reveal(model):
    """Draws anew the scales, heads and biases that start at or near zero, and so hide errors."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.abs().max() <= 1e-4:
                weight.normal_(0, 0.2)
    return model


def calibrate(model, batch):
    """Gives the norms this batch's statistics, and returns the model in eval mode.

    With made-up ones the signal dies out in a deep network, whose output then comes from its last
    layers' biases alone.
    """
    norms = [m for m in reveal(model).eval().modules() if isinstance(m, nn.BatchNorm2d)]
    with torch.no_grad():
        for norm in norms:
            norm.train().momentum = 1.0
            norm.weight.uniform_(0.5, 1)
            norm.bias.uniform_(0, 1)  # so that rounding errors do not grow from layer to layer
        if norms:
            model(batch)
    return model.eval()


def block(forward, **attributes):
    """A module with this `forward` and these attributes. `a`, `b` and `bn` are always there."""
    module = type("Block", (nn.Module,), {"forward": forward})()
    usual = {"a": conv(), "b": conv(), "bn": nn.BatchNorm2d(8)}
    for name, value in (usual | attributes).items():
        setattr(module, name, value)
    return randomize(module)


def conv(**settings):
    return nn.Conv2d(8, 8, 3, **({"padding": 1} | settings))


def image(*shape):
    return torch.randn(shape or (2, 8, 6, 5))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = conv(bias=False)
        self.bn = nn.BatchNorm2d(8)
        self.act = nn.LeakyReLU(0.1, inplace=True)

    def forward(self, x):
        out = self.bn(self.conv(x))
        out += x
        return self.act(out)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(conv(), nn.BatchNorm2d(8), nn.ReLU())
        self.body = Residual()
        self.drop = nn.Dropout(0.3)
        self.head = nn.Linear(8, 4)

    def features(self, x):
        return self.body(self.stem(x))

    def forward(self, x):
        return self.head(self.drop(self.features(x).mean((2, 3))))


def net():
    return randomize(Net())


def ops_run(function, *args, **kwargs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*args, **kwargs)
    return [event.name for event in profile.events()]


def runs_our_kernels(model, *args, **kwargs):
    with torch.no_grad():
        names = set(ops_run(model, *args, **kwargs))
    stock = {"aten::conv2d", "aten::linear"}
    return bool(names & {"intel_ext::convolution", "intel_ext::linear"}) and not names & stock


def count_traces(monkeypatch):
    """A list that gains an entry with each trace."""
    traces, make_plan = [], runner.make_plan
    monkeypatch.setattr(runner, "make_plan", lambda *a: traces.append(1) or make_plan(*a))
    return traces


def steps(model, *inputs, **keywords):
    return ["+".join(group.steps) for group in intel_ext.explain(model, *inputs, **keywords).fused]


def _scaled(value, factor):
    if not torch.is_tensor(value):
        return value
    return value.clone().mul_(factor) if value.is_floating_point() else value.clone()


def check(model, *inputs, **keywords):
    """Optimizes a copy, compares it with the original on several calls, and returns it.

    The first call traces, the second binds and the third repeats its steps. The fourth does so on
    other values, which a step that kept a result or an address would get wrong.
    """
    optimized = intel_ext.optimize(model)
    for gradients, factor in ((False, 1), (False, 1), (False, 1), (False, 0.75), (True, 1)):
        results = []
        for contender in (optimized, model):
            copies = [_scaled(x, factor) for x in inputs]
            torch.manual_seed(1)
            with torch.set_grad_enabled(gradients):
                results.append((contender(*copies, **keywords), copies))
        assert_same(*results)
    return optimized
