"""What `intel-ext check` runs: small models that between them reach every family of kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn.functional import interaction
from ..ops.detection import nms, roi_align
from ..quantization.configs import Config, Dynamic, Static, WeightOnly


@dataclass(frozen=True)
class Case:
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]  # of its input
    trains: bool = False
    config: Config | None = None
    quantized_error: float = 0  # relative RMS; about twice what rounding costs


class _Decoder(nn.Module):
    """A language model's layer. With one token, it attends to a cache."""

    def __init__(self, width: int = 256, heads: int = 4) -> None:
        super().__init__()
        self.heads, self.first, self.second = heads, nn.RMSNorm(width, 1e-6), nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.gate, self.up = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)
        self.past = nn.Buffer(torch.randn(1, heads, 300, width // heads))
        self.angles = nn.Buffer(torch.randn(1, 1, 1, width // heads))
        nn.init.normal_(self.second.bias)

    def _rotated(self, x: Tensor) -> Tensor:
        half = x.shape[-1] // 2
        turned = torch.cat((-x[..., half:], x[..., :half]), -1)
        return x * self.angles.cos() + turned * self.angles.sin()

    def forward(self, x: Tensor) -> Any:
        y = self.first(x)
        q, k, v = (
            f(y).unflatten(2, (self.heads, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        q, k = self._rotated(q), self._rotated(k)
        is_step = x.shape[1] == 1
        if is_step:
            k, v = torch.cat((self.past, k), 2), torch.cat((self.past, v), 2)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=not is_step)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        y = self.second(x)
        return self.down(F.silu(self.gate(y)) * self.up(y))


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.gru = nn.LSTM(48, 64), nn.GRU(64, 64)

    def forward(self, x: Tensor) -> Any:
        return self.gru(self.lstm(x)[0])[0]


class _Products(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(96, 96)

    def forward(self, x: Tensor) -> Any:
        y = self.layer(x)
        return torch.bmm(torch.bmm(y, x.mT).mul(0.1).softmax(-1), y)


class _Operators(nn.Module):
    """In float64 these run on their twins."""

    def __init__(self) -> None:
        super().__init__()
        corners = torch.rand(40, 2) * 20
        self.boxes = nn.Buffer(torch.cat([corners, corners + 2 + 8 * torch.rand(40, 2)], 1))
        self.scores = nn.Buffer(torch.randperm(40) / 40)

    def forward(self, x: Tensor) -> Any:
        kept = self.boxes[nms(self.boxes, self.scores, 0.3)]
        return interaction(*roi_align(x, [kept], 2).flatten(2).unbind(2))


def _residual() -> nn.Module:
    convolutions = nn.Conv2d(3, 64, 7, 2, 3), nn.Conv2d(64, 64, 3, 1, 1), nn.Conv2d(64, 96, 1)
    layers = (m for c in convolutions for m in (c, nn.BatchNorm2d(c.out_channels), nn.SiLU()))
    return nn.Sequential(*layers, nn.AvgPool2d(2))


def _mobile() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(32, 96, 1), nn.GELU(), nn.Conv2d(96, 96, 5, 1, 2, groups=96), nn.Mish()),
        *(nn.Conv2d(96, 96, 3, 2, 1, groups=4), nn.GroupNorm(8, 96), nn.Conv2d(96, 2, 3)),
    )


def _pooled() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(3, 2), nn.Conv2d(64, 64, 1)),
        *(nn.Hardswish(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 40)),
    )


def _volume() -> nn.Module:
    return nn.Sequential(
        nn.Conv3d(16, 32, 3, 1, 1),
        nn.InstanceNorm3d(32),
        nn.SiLU(),
        nn.ConvTranspose3d(32, 16, 2, 2),
    )


def _sound() -> nn.Module:
    return nn.Sequential(
        nn.ConvTranspose1d(64, 32, 8, 4), nn.Tanh(), nn.Conv1d(32, 32, 7, dilation=3)
    )


CASES = {
    "convolution": Case(_residual, (2, 3, 96, 96), trains=True),
    "depthwise, grouped": Case(_mobile, (2, 32, 28, 28), trains=True),
    "pooling": Case(_pooled, (2, 32, 32, 32)),
    "3-D, transposed": Case(_volume, (1, 16, 12, 16, 16), trains=True),
    "1-D, dilated": Case(_sound, (1, 64, 300)),
    "transformer": Case(_Decoder, (2, 96, 256), trains=True),
    "decoding step": Case(_Decoder, (1, 1, 256)),
    "batched products": Case(_Products, (4, 80, 96), trains=True),
    "LSTM, GRU": Case(_Recurrent, (20, 8, 48), trains=True),
    "static int8": Case(_residual, (2, 3, 96, 96), config=Static(), quantized_error=0.04),
    "dynamic int8": Case(_Decoder, (2, 96, 256), config=Dynamic(), quantized_error=0.04),
    "8-bit weights": Case(_Decoder, (2, 96, 256), config=WeightOnly(8), quantized_error=0.02),
    "8-bit weights, step": Case(_Decoder, (1, 1, 256), config=WeightOnly(8), quantized_error=0.02),
    "4-bit weights": Case(_Decoder, (2, 96, 256), config=WeightOnly(4), quantized_error=0.3),
    "4-bit weights, step": Case(_Decoder, (1, 1, 256), config=WeightOnly(4), quantized_error=0.3),
}
# These have no low precision.
OPERATORS = {"ROIAlign, NMS, interaction": Case(_Operators, (1, 32, 32, 32))}
