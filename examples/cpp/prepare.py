"""Writes what `classify` reads into the current folder: model.pt, cat.ppm and labels.txt.

The archive is stock TorchScript: this script does not import intel_ext.
"""

import argparse
from pathlib import Path

import skimage.data
import timm
import torch
from PIL import Image

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="resnet50.a1_in1k", help="a timm name")
model = timm.create_model(parser.parse_args().model, pretrained=True).eval()

with torch.no_grad():
    torch.jit.freeze(torch.jit.trace(model, torch.zeros(1, 3, 224, 224))).save("model.pt")
Image.fromarray(skimage.data.chelsea()).save("cat.ppm")  # by Stefan van der Walt, CC0
Path("labels.txt").write_text("\n".join(timm.data.ImageNetInfo().label_descriptions()) + "\n")
