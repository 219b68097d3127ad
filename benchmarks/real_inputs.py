"""Real photographs and text that come with installed packages, so that nothing is downloaded."""

import importlib.resources
import random
import re
from pydoc_data.topics import topics

import skimage.data
import sklearn.datasets
import torch
from PIL import Image
from torch import Tensor
from torchvision import transforms


def photographs() -> list[Image.Image]:
    names = ["astronaut", "camera", "chelsea", "coffee", "rocket"]
    arrays = [getattr(skimage.data, name)() for name in names]
    arrays += [skimage.data.stereo_motorcycle()[0], *sklearn.datasets.load_sample_images().images]
    return [Image.fromarray(array).convert("RGB") for array in arrays]


def crops(count: int, seed: int) -> Tensor:
    """Of each photograph in turn, at 224 by 224 and normalized as for ImageNet."""
    crop = transforms.Compose(
        [
            transforms.RandomResizedCrop(224, scale=(0.15, 1.0)),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    sources = photographs()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return torch.stack([crop(sources[i % len(sources)]) for i in range(count)])


def paragraphs() -> list[str]:
    """The prose of Python's language reference, which differs a little between releases."""
    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n"))
    # Code and tables are indented or ruled, and headings are short.
    prose = (" ".join(b.split()) for b in blocks if re.fullmatch(r"[A-Z][^|]{80,}[.:]", b))
    # Topics share passages, and a passage seen before is too easy to predict.
    return list(dict.fromkeys(prose))


def other_prose() -> str:
    """Scikit-learn's descriptions of its data sets."""
    folder = importlib.resources.files("sklearn.datasets.descr")
    files = sorted((f for f in folder.iterdir() if f.name.endswith(".rst")), key=lambda f: f.name)
    blocks = (block for file in files for block in file.read_text("utf-8").split("\n\n"))
    return "\n".join(" ".join(b.split()) for b in blocks if re.fullmatch(r"[A-Z][^|]{80,}[.:]", b))


def sentences(count: int, seed: int) -> list[str]:
    """All different."""
    found = (s for text in paragraphs() for s in re.split(r"(?<=\.) (?=[A-Z])", text))
    return random.Random(seed).sample(sorted({s for s in found if 40 <= len(s) <= 250}), count)
