"""The model and the photograph that the deployment examples share."""

import argparse

import skimage.data
import timm
import torch
from PIL import Image
from torch import Tensor, nn


def load(description: str | None) -> tuple[nn.Module, Tensor, list[torch.dtype]]:
    """The timm model asked for, a cat (Stefan van der Walt, CC0) for it, and the dtypes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="resnet50.a1_in1k", help="a timm name")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or xpu")
    dtypes = ["float32", "bfloat16", "float16"]
    parser.add_argument("--dtype", nargs="+", choices=dtypes, default=dtypes)
    options = parser.parse_args()
    if not torch.get_device_module(options.device).is_available():
        parser.error(f"the device '{options.device}' is not available on this machine")
    torch.manual_seed(0)
    model = timm.create_model(options.model, pretrained=not options.random_weights).eval()
    dtypes = [getattr(torch, name) for name in options.dtype]
    return model.to(options.device), prepare(model).to(options.device), dtypes


def prepare(model: nn.Module) -> Tensor:
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return transform(Image.fromarray(skimage.data.chelsea()))[None]


def show(name: str, logits: Tensor) -> None:
    chance, index = logits[0].float().softmax(0).max(0)
    label = timm.data.ImageNetInfo().index_to_description(int(index))
    print(f"{name:28}class {int(index)}, {label} ({chance:.1%})")
