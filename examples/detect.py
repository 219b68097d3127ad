"""Finds the objects in a photograph with pretrained DETR, stock and optimized, and draws them."""

import argparse
import time
from pathlib import Path

import skimage.data
import torch
from PIL import Image, ImageDraw
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import intel_ext

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--image", type=Path, help="(default: a cup of coffee, Rachel Michetti, CC0)")
parser.add_argument("--model", default="facebook/detr-resnet-50")
parser.add_argument("--output", type=Path, default="detections.png")
options = parser.parse_args()

photograph = Image.open(options.image) if options.image else Image.fromarray(skimage.data.coffee())
photograph = photograph.convert("RGB")
processor = AutoImageProcessor.from_pretrained(options.model)
stock = AutoModelForObjectDetection.from_pretrained(options.model).eval()
inputs = processor(images=photograph, return_tensors="pt")

for name, model in (("stock", stock), ("optimized", intel_ext.optimize(stock))):
    with torch.no_grad():
        model(**inputs)
        start = time.perf_counter()
        outputs = model(**inputs)
    print(f"{name}: {time.perf_counter() - start:.2f} s")
    (found,) = processor.post_process_object_detection(outputs, 0.9, [photograph.size[::-1]])
    labels = [stock.config.id2label[label] for label in found["labels"].tolist()]
    objects = list(zip(labels, found["scores"].tolist(), found["boxes"].tolist(), strict=True))
    for label, score, box in objects:
        print(f"  {label:14}{score:.1%} at {[round(side) for side in box]}")

drawing = ImageDraw.Draw(photograph)
for label, score, box in objects:
    drawing.rectangle(box, outline="yellow", width=2)
    drawing.text((max(0, box[0]) + 4, max(0, box[1]) + 2), f"{label} {score:.0%}", fill="yellow")
photograph.save(options.output)
print(f"saved {options.output}")
