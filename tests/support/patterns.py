"""What is fused and what must not be, for each way of capturing a graph."""

import torch
import torch.nn.functional as F
from torch import nn

MODULES = [
    (nn.ReLU(), "relu"),
    (nn.ReLU(inplace=True), "relu"),
    (nn.ReLU6(), "hardtanh"),
    (nn.Hardtanh(-0.2, 0.4), "hardtanh"),
    (nn.LeakyReLU(0.3), "leaky_relu"),
    (nn.PReLU(), "prelu"),
    (nn.PReLU(8), "prelu"),
    (nn.ELU(0.7), "elu"),
    (nn.SELU(), "selu"),
    (nn.GELU(), "gelu"),
    (nn.GELU("tanh"), "gelu_tanh"),
    (nn.SiLU(inplace=True), "silu"),
    (nn.Sigmoid(), "sigmoid"),
    (nn.Hardsigmoid(), "hardsigmoid"),
    (nn.Hardswish(), "hardswish"),
    (nn.Mish(), "mish"),
    (nn.Tanh(), "tanh"),
    (nn.Softplus(2, 3), "softplus"),
    (nn.Softsign(), "softsign"),
]


def add_in_place(self, x):
    y = self.bn(self.a(x))
    y += self.b(x)
    return y.relu_()


def add_to_input(self, x):
    x += self.a(x)
    return x


def add_to_other_branch(self, x):
    y = self.a(x)
    other = self.b(x)
    other += y
    return other


def write_input_between(self, x):
    y = self.a(x)
    x.mul_(2)
    return F.relu(y + x)


def write_view_between(self, x):
    y = self.a(x)
    x.flatten(1).zero_()
    return F.relu(y)


def write_result_unseen(self, x):
    y = self.a(x)
    F.relu(y, inplace=True)
    return y


def keep_alias(self, x):
    y = alias = self.a(x)
    y += x
    return y, alias


def second_reader(self, x):
    y = self.a(x)
    return F.relu(self.bn(y)), y


def two_norms(self, x):
    y = self.a(x)
    return self.bn(y) + self.other(y)


def doubled(self, x):
    y = self.a(x)
    return y + y


GROUPS = [
    (lambda s, x: F.relu(s.bn(s.a(x)) + x), ["conv2d+batch_norm+add+relu"]),
    (lambda s, x: x + F.relu6(s.bn(s.a(x))), ["conv2d+batch_norm+relu6+add"]),
    (lambda s, x: F.silu(s.a(x)) * s.b(x), ["conv2d+silu+mul", "conv2d"]),
    (lambda s, x: (s.a(x) + x).tanh() * x, ["conv2d+add+tanh+mul"]),
    (lambda s, x: s.a(x).clamp(min=0.1), ["conv2d+clamp"]),
    (lambda s, x: torch.clamp_max(s.a(x), 0.1), ["conv2d+clamp"]),
    (lambda s, x: s.a(x).clamp(0.5, -0.5), ["conv2d+clamp"]),
    (lambda s, x: s.a(x).clamp(min=x), ["conv2d"]),
    (lambda s, x: torch.add(s.a(x), x, alpha=2), ["conv2d"]),
    (lambda s, x: s.a(x) - x, ["conv2d"]),
    (lambda s, x: s.a(x) + 1, ["conv2d"]),
    (lambda s, x: s.a(x) + x.shape[0], ["conv2d+add"]),
    (lambda s, x: s.a(x) + x.sum(), ["conv2d"]),
    (lambda s, x: s.bn(F.relu(s.a(x))), ["conv2d+relu"]),
    (
        lambda s, x: s.bn(s.a(x)) + s.other(s.a(x)),
        ["conv2d+batch_norm+add", "conv2d+batch_norm"],
    ),
    (lambda s, x: F.relu(F.conv2d(x, s.a.weight * 2, None, 2, "valid")), ["conv2d+relu"]),
    (add_in_place, ["conv2d+batch_norm+add+relu", "conv2d"]),
    (add_to_input, ["conv2d"]),
    (add_to_other_branch, ["conv2d", "conv2d+add"]),
    (write_input_between, ["conv2d"]),
    (write_view_between, ["conv2d"]),
    (write_result_unseen, ["conv2d"]),
    (keep_alias, ["conv2d"]),
    (second_reader, ["conv2d"]),
    (two_norms, ["conv2d"]),
    (doubled, ["conv2d"]),
]
