"""Trains ResNet-50 on CIFAR-10 at 224 pixels, and saves a checkpoint that stock torch loads."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from tqdm import tqdm

import intel_ext


def images(options: argparse.Namespace) -> Dataset:
    steps = transforms.Resize(options.size), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)
    if options.offline:
        return torchvision.datasets.FakeData(
            options.offline, (3, 32, 32), 10, transforms.Compose(steps)
        )
    return torchvision.datasets.CIFAR10(
        options.data, transform=transforms.Compose(steps), download=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or xpu")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--size", type=int, default=224, help="of an image's side")
    parser.add_argument("--data", type=Path, default="build/cifar10", help="where to download to")
    parser.add_argument(
        "--offline",
        type=int,
        nargs="?",
        const=64,
        metavar="COUNT",
        help="train on this many random images (64 by default), and download nothing",
    )
    parser.add_argument("--checkpoint", type=Path, default="checkpoint.pt")
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype)
    if not torch.get_device_module(options.device).is_available():
        parser.error(f"the device '{options.device}' is not available on this machine")
    device = torch.device(options.device)
    loader = DataLoader(images(options), options.batch, shuffle=True)

    model = torchvision.models.resnet50(num_classes=10).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    model, optimizer = intel_ext.optimize(model, optimizer, dtype)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    for epoch in range(options.epochs):
        for x, labels in (progress := tqdm(loader, f"epoch {epoch + 1}")):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x.to(device)), labels.to(device))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            progress.set_postfix(loss=loss.item())

    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state, options.checkpoint)
    print(f"saved {options.checkpoint}")


if __name__ == "__main__":
    main()
