"""Times a whole training step (forward, backward, update), and measures its peak memory.

Each contender has its own process, and they take turns.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from contenders import megabytes
from torch import nn

CONTENDERS = ("intel_ext", "eager", "channels_last", "inductor")
WORKLOADS = ("resnet50", "bert-base", "resnet18", "mobilenet_v3_large", "unet")


class UNet(nn.Module):
    """Ronneberger's, with batch norms and half the channels."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(self._stage, (3, *widths), widths))
        narrower = widths[-2::-1]
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in narrower)
        self.up = nn.ModuleList(self._stage(2 * n, n) for n in narrower)
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def _stage(inputs: int, outputs: int) -> nn.Module:
        layers: list[nn.Module] = []
        for n in (inputs, outputs):
            convolution = nn.Conv2d(n, outputs, 3, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
        return nn.Sequential(*layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips: list[torch.Tensor] = []
        for stage in self.down:
            skips.append(stage(F.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for widen, stage in zip(self.widen, self.up, strict=True):
            x = stage(torch.cat([skips.pop(), widen(x)], 1))
        return self.head(x)


def load(name: str) -> tuple[Any, torch.optim.Optimizer, torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    if name == "bert-base":
        from transformers import BertConfig, BertForSequenceClassification

        model = BertForSequenceClassification(BertConfig())
        optimizer = torch.optim.AdamW(model.parameters(), 2e-5)
        return model, optimizer, torch.randint(1000, 30000, (8, 128)), torch.randint(2, (8,))
    if name == "unet":
        model = UNet()
        optimizer = torch.optim.Adam(model.parameters(), 1e-4)
        return model, optimizer, torch.randn(4, 3, 128, 128), torch.randint(2, (4, 128, 128))
    import torchvision

    model = torchvision.models.get_model(name)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, weight_decay=1e-4)
    return model, optimizer, torch.randn(16, 3, 224, 224), torch.randint(1000, (16,))


def serve(contender: str, workload: str, dtype: torch.dtype) -> None:
    """Takes a step for each line of input."""
    import torchvision  # noqa: F401  (these three, so that the peak leaves them out)
    from transformers import BertModel  # noqa: F401

    import intel_ext

    Path("/proc/self/clear_refs").write_text("5")
    after_imports = megabytes("VmRSS")
    model, optimizer, x, labels = load(workload)
    if contender == "intel_ext":
        model, optimizer = intel_ext.optimize(model, optimizer, dtype)
    elif contender != "eager" and x.dim() == 4:
        model.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    if contender == "inductor":
        model = torch.compile(model)

    for _ in sys.stdin:
        start = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            output = model(x)
            loss = F.cross_entropy(getattr(output, "logits", output), labels)
        loss.backward()
        optimizer.step()
        seconds = time.perf_counter() - start
        print(json.dumps([seconds, loss.item(), megabytes("VmHWM") - after_imports]), flush=True)


def race(workload: str, options: argparse.Namespace) -> None:
    names = [n for n in options.contenders if (n, workload) != ("channels_last", "bert-base")]
    turns: dict[str, list[list[float]]] = {name: [] for name in names}
    with ExitStack() as stack:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = sys.executable, __file__, "--workloads", workload, "--dtype", options.dtype
        processes = {
            name: stack.enter_context(subprocess.Popen([*command, "--serve", name], **pipes))
            for name in names
        }
        for _ in range(options.rounds + 2):
            for name, process in processes.items():
                time.sleep(0.15)  # idle threads spin for a while
                print(file=process.stdin, flush=True)
                if not (line := process.stdout.readline()):
                    raise SystemExit(f"{name} failed; its error is above")
                turns[name].append(json.loads(line))

    print(f"{workload}, {options.dtype}")
    for name, found in turns.items():
        ratios = [a[0] / b[0] for a, b in zip(found[2:], turns[names[0]][2:], strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
        print(
            f"  {name:14}{statistics.median(turn[0] for turn in found[2:]) * 1e3:7.0f} ms  "
            f"{middle:.2f} ({low:.2f} to {high:.2f})  first step {found[0][0]:5.1f} s  "
            f"peak {found[-1][2]:5.0f} MB  loss {found[0][1]:.4f} to {found[-1][1]:.4f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS[:2])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=7, help="at least 2")
    parser.add_argument("--serve", choices=CONTENDERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve, options.workloads[0], getattr(torch, options.dtype))
    for workload in options.workloads:
        race(workload, options)


if __name__ == "__main__":
    main()
