"""The model and the photograph that the deployment examples share."""

import argparse

import skimage.data
import timm
import torch
from PIL import Image
from torch import Tensor, nn


def load(description: str | None) -> tuple[nn.Module, Tensor]:
    """The timm model named on the command line, and a cat (Stefan van der Walt, CC0) for it."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="resnet50.a1_in1k", help="a timm name")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    options = parser.parse_args()
    torch.manual_seed(0)
    model = timm.create_model(options.model, pretrained=not options.random_weights).eval()
    return model, prepare(model)


def prepare(model: nn.Module) -> Tensor:
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return transform(Image.fromarray(skimage.data.chelsea()))[None]


def show(name: str, logits: Tensor) -> None:
    chance, index = logits[0].float().softmax(0).max(0)
    label = timm.data.ImageNetInfo().index_to_description(int(index))
    print(f"{name:28}class {int(index)}, {label} ({chance:.1%})")
