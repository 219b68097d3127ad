"""Finds a model by its torchvision, timm or Hugging Face name, and makes an input for it."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn


class ModelError(Exception):
    """The model cannot be had, or run, as asked."""


@dataclass(frozen=True)
class Request:
    name: str
    batch: int
    size: int | None  # of an image's side; None for the model's own
    tokens: int


@dataclass(frozen=True)
class Loaded:
    model: nn.Module
    source: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    generates: bool = False


def with_random_weights(model: nn.Module, source: str, input: torch.Tensor) -> Loaded:
    # Without real statistics in its norms, a random network's activations decay to denormals.
    model.eval()
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    if norms:
        for norm in norms:
            norm.train().momentum = 1.0
        with torch.no_grad():
            model(torch.randn(2, *input.shape[1:]))
    return Loaded(model.eval(), f"{source}, random weights", (input,), {})


def _torchvision(request: Request) -> Loaded | None:
    from torchvision import models

    if request.name not in models.list_models():
        return None
    builder = models.get_model_builder(request.name)
    home = builder.__module__
    if "quantization" in home or "optical_flow" in home:
        raise ModelError(f"'{request.name}' is not a floating-point model of one input")
    has_backbone = "detection" in home or "segmentation" in home
    model = builder(weights=None, **({"weights_backbone": None} if has_backbone else {}))
    side = request.size or getattr(model, "image_size", 224)
    frames = (16,) if "video" in home else ()
    return with_random_weights(
        model, "torchvision", torch.randn(request.batch, 3, *frames, side, side)
    )


def _timm(request: Request) -> Loaded | None:
    import timm

    name = request.name.removeprefix("timm/")
    if "/" in name or not timm.is_model(name):
        return None
    model = timm.create_model(name)
    channels, *sides = model.pretrained_cfg["input_size"]
    sides = [request.size or side for side in sides]
    return with_random_weights(model, "timm", torch.randn(request.batch, channels, *sides))


def _hugging_face(request: Request) -> Loaded | None:
    import transformers

    # A language model has its head, and anything else goes without.
    named = transformers.AutoConfig.from_pretrained(request.name).architectures or [""]
    cls = getattr(transformers, named[0], None)
    generates = bool(cls and cls.can_generate())
    maker: Any = cls if generates else transformers.AutoModel
    model = maker.from_pretrained(request.name, dtype=torch.float32).eval()
    config, batch, main = model.config, request.batch, model.main_input_name
    if main == "input_ids":
        input = torch.randint(config.get_text_config().vocab_size, (batch, request.tokens))
    elif main == "pixel_values":
        side = request.size or getattr(config, "image_size", 224)
        input = torch.randn(batch, getattr(config, "num_channels", 3), side, side)
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        input = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
    elif main == "input_values":
        input = torch.randn(batch, 5 * 16000)
    else:
        raise ModelError(f"cannot make up the input '{main}' that '{request.name}' takes")
    kwargs = {main: input.to(model.dtype) if input.is_floating_point() else input}
    if config.is_encoder_decoder and hasattr(config, "vocab_size"):
        kwargs["decoder_input_ids"] = torch.randint(config.vocab_size, (batch, request.tokens))
    return Loaded(model, "Hugging Face", (), kwargs, generates)


_SOURCES: dict[str, tuple[str, Callable[[Request], Loaded | None]]] = {
    "torchvision": ("torchvision", _torchvision),
    "timm": ("timm", _timm),
    "hf": ("transformers", _hugging_face),
}


def load(name: str, batch: int, size: int | None, tokens: int) -> Loaded:
    """Tries each source in turn, or the one that a prefix such as `timm:` names."""
    prefix, colon, rest = name.partition(":")
    if colon and prefix not in _SOURCES:
        raise ModelError(f"'{prefix}:' is no source; the sources are {', '.join(_SOURCES)}")
    request = Request(rest if colon else name, batch, size, tokens)
    findings = []
    for source in [prefix] if colon else _SOURCES:
        package, find = _SOURCES[source]
        if importlib.util.find_spec(package) is None:
            findings.append(f"{package} is not installed")
            continue
        try:
            if loaded := find(request):
                return loaded
            findings.append(f"{package} has no such model")
        except (OSError, ValueError, RuntimeError, AssertionError) as error:
            findings.append(f"{package} says: {str(error).strip().partition(chr(10))[0]}")
    raise ModelError(f"cannot load '{name}': " + "; ".join(findings))
