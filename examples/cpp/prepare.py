"""Writes what `classify` reads into the current folder: a model, cat.ppm and labels.txt.

model.pt is stock TorchScript, made without intel_ext. model.pt2 is a lowered program that
AOTInductor has compiled.
"""

import argparse
from pathlib import Path

import skimage.data
import timm
import torch
from PIL import Image

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="resnet50.a1_in1k", help="a timm name")
parser.add_argument("--aoti", action="store_true", help="write model.pt2 in place of model.pt")
options = parser.parse_args()
model = timm.create_model(options.model, pretrained=True).eval()
image = torch.zeros(1, 3, 224, 224)

with torch.no_grad():
    if options.aoti:
        import intel_ext

        program = intel_ext.lower(torch.export.export(model, (image,)))
        torch._inductor.aoti_compile_and_package(program, package_path="model.pt2")
    else:
        torch.jit.freeze(torch.jit.trace(model, image)).save("model.pt")
Image.fromarray(skimage.data.chelsea()).save("cat.ppm")  # by Stefan van der Walt, CC0
Path("labels.txt").write_text("\n".join(timm.data.ImageNetInfo().label_descriptions()) + "\n")
