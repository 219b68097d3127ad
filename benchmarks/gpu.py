"""Times ResNet-50 and a BERT-shaped encoder in bf16 on a GPU, beside stock eager.

The models are written out here, so that it needs nothing but torch.
"""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import intel_ext


def unit(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        body = *unit(inputs, width, 1), *unit(width, width, 3, stride), *unit(width, 4 * width, 1)
        self.body = nn.Sequential(*body[:-1])
        projection = unit(inputs, 4 * width, 1, stride)[:-1] if inputs != 4 * width else []
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu_()


def resnet50(batch: int) -> tuple[nn.Module, Tensor]:
    layers, inputs = [*unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for index in range(count):
            layers.append(Bottleneck(inputs, width, 2 if index == 0 and width > 64 else 1))
            inputs = 4 * width
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)
    return nn.Sequential(*layers, *head), torch.randn(batch, 3, 224, 224)


class EncoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(768, 768) for _ in range(3))
        self.out = nn.Linear(768, 768)
        self.mlp = nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768))
        self.first_norm, self.second_norm = nn.LayerNorm(768), nn.LayerNorm(768)

    def forward(self, x: Tensor) -> Tensor:
        heads = [p(x).view(-1, 128, 12, 64).transpose(1, 2) for p in self.projections]
        attended = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = self.first_norm(self.out(attended) + x)
        return self.second_norm(self.mlp(x) + x)


def bert(batch: int) -> tuple[nn.Module, Tensor]:
    return nn.Sequential(*(EncoderLayer() for _ in range(12))), torch.randn(batch, 128, 768)


def seconds(model: nn.Module, x: Tensor, calls: int) -> float:
    synchronize = torch.get_device_module(x.device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        model(x)
    synchronize()
    return (time.perf_counter() - start) / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--calls", type=int, default=20, help="in each turn")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    intel_ext.autocast(options.device)  # says so if the device is not there
    for make in (resnet50, bert):
        for batch in options.batches:
            stock, x = (part.to(options.device, torch.bfloat16) for part in make(batch))
            models = intel_ext.optimize(stock.eval()), stock
            with torch.no_grad():
                turns = [
                    [seconds(m, x, options.calls) for m in models]
                    for _ in range(options.rounds + 1)
                ]
                ours, theirs = (model(x).float() for model in models)
            milliseconds = statistics.median(a for a, _ in turns[1:]) * 1e3
            print(
                f"{make.__name__:9} batch {batch:3} {milliseconds:8.2f} ms, "
                f"{statistics.median(b / a for a, b in turns[1:]):.2f} times as fast, "
                f"difference {(ours - theirs).abs().max() / theirs.abs().max():.1e}"
            )


if __name__ == "__main__":
    main()
