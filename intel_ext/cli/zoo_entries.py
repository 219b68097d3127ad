"""The zoo's architectures, and how each is built and called."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .models import with_random_weights

Call = Callable[[Any], Any]  # of the stock model, or of its optimized copy

_TEXT = (
    "The ferry left the harbour an hour late, because fog had settled over the water before dawn. "
    "By noon it had cleared, and the passengers could see the whole coast from the upper deck."
)
_NEW_TOKENS = 8
_SAMPLE_RATE = 16000


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    input: str
    call: Call
    answer: Call | None = None  # what is compared with stock, if not the result of `call`


@dataclass(frozen=True)
class Entry:
    source: str
    task: str
    build: Callable[[], Workload]


def _untrained(model: nn.Module, *shape: int) -> torch.Tensor:
    """Prepares a model that has random weights, and returns an input for it."""
    for weight in model.parameters():
        # Heads and layer scales that start at zero would hide the errors of all before them.
        if weight.numel() and weight.abs().max() <= 1e-5:
            weight.normal_(std=min(0.1, weight[0].numel() ** -0.5) if weight.dim() else 0.1)
    input = torch.randn(1, *shape)
    with_random_weights(model, "", input)
    return input


def _on_image(model: nn.Module, *shape: int) -> Workload:
    input = _untrained(model, *shape)
    return Workload(model, "x".join(map(str, shape)), lambda model: model(input))


def _torchvision(name: str, shape: tuple[int, ...] = (224, 224), **settings: Any) -> Workload:
    from torchvision.models import get_model

    return _on_image(get_model(name, weights=None, **settings), 3, *shape)


def _timm(name: str) -> Workload:
    import timm

    model = timm.create_model(name)
    return _on_image(model, *model.pretrained_cfg["input_size"])


def _detector(name: str, **settings: Any) -> Workload:
    from torchvision.models import get_model

    model = get_model(name, weights=None, weights_backbone=None, **settings)
    images = _untrained(model, 3, 320, 320)
    boxes = [torch.tensor([[10.0, 20, 90, 120], [40, 30, 300, 280]])]

    def heads(model: Any) -> Any:
        """Random weights score all boxes alike, so rounding decides which of them are kept."""
        features = model.backbone(images)
        if not hasattr(model, "rpn"):
            return model.head(list(features.values()))
        roi, where = model.roi_heads, (features, boxes, [(320, 320)])
        results = [model.rpn.head(list(features.values()))]
        results.append(roi.box_predictor(roi.box_head(roi.box_roi_pool(*where))))
        if roi.has_mask():
            results.append(roi.mask_predictor(roi.mask_head(roi.mask_roi_pool(*where))))
        return results

    return Workload(model, "3x320x320", lambda model: model(images), heads)


def _pretrained(kind: str, name: str) -> Any:
    import transformers

    return getattr(transformers, kind).from_pretrained(name)


def _sound(seconds: int) -> torch.Tensor:
    """A rising tone in noise."""
    time = torch.arange(seconds * _SAMPLE_RATE) / _SAMPLE_RATE
    return 0.3 * torch.sin(1000 * time * (1 + time)) + 0.02 * torch.randn_like(time)


def _text_encoder(name: str) -> Workload:
    tokens = _pretrained("AutoTokenizer", name)(
        [_TEXT, _TEXT[:90]], padding=True, return_tensors="pt"
    )
    described = "{}x{} tokens".format(*tokens["input_ids"].shape)
    return Workload(_pretrained("AutoModel", name), described, lambda model: model(**tokens))


def _image_encoder(kind: str, name: str) -> Workload:
    pixels = torch.randn(1, 3, 224, 224)
    return Workload(_pretrained(kind, name), "3x224x224", lambda model: model(pixels))


def _sentences(name: str) -> Workload:
    from sentence_transformers import SentenceTransformer

    texts = [_TEXT[: 20 * length] for length in range(1, 9)]
    model = SentenceTransformer(name, device="cpu")
    return Workload(model, "8 sentences", lambda model: model.encode(texts, convert_to_tensor=True))


def _generation(model: nn.Module, described: str, inputs: dict[str, Any]) -> Workload:
    def generate(model: Any) -> Any:
        result = model.generate(
            **inputs,
            min_new_tokens=_NEW_TOKENS,
            max_new_tokens=_NEW_TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return result["sequences"], result["logits"]

    return Workload(model, f"{described}, {_NEW_TOKENS} new tokens", generate)


def _text_generator(kind: str, name: str, prefix: str = "") -> Workload:
    tokens = _pretrained("AutoTokenizer", name)(prefix + _TEXT, return_tensors="pt")
    return _generation(_pretrained(kind, name), f"{tokens['input_ids'].numel()} tokens", tokens)


def _speech_generator(name: str) -> Workload:
    features = _pretrained("AutoFeatureExtractor", name)(
        _sound(3).numpy(), sampling_rate=_SAMPLE_RATE, return_tensors="pt"
    )
    model = _pretrained("AutoModelForSpeechSeq2Seq", name)
    return _generation(model, "30 s", {**features, "language": "en"})


def _speech_encoder(name: str) -> Workload:
    sound = _sound(3)[None]
    return Workload(_pretrained("AutoModelForCTC", name), "3 s", lambda model: model(sound))


def _pipeline(task: str, name: str) -> Workload:
    from transformers import pipeline

    pipe = pipeline(task, model=name, device="cpu")
    input: Any = _TEXT
    if task == "image-classification":
        from torchvision.transforms.functional import to_pil_image

        input = to_pil_image(torch.rand(3, 7, 7)).resize((224, 224))

    def call(model: Any) -> Any:
        pipe.model = model
        ranked = pipe(input, top_k=2)
        labels = " ".join(item["label"] for item in ranked).encode()
        return torch.tensor(list(labels)), torch.tensor([item["score"] for item in ranked])

    return Workload(pipe.model, "a paragraph" if input is _TEXT else "an image", call)


ENTRIES: dict[str, Entry] = {}


def _add(
    name: str, source: str, task: str, build: Callable[..., Workload], *args: Any, **settings: Any
) -> None:
    ENTRIES[name] = Entry(source, task, functools.partial(build, *args, **settings))


def _add_untrained() -> None:
    def vision(task: str, build: Callable[..., Workload], *names: str, **settings: Any) -> None:
        for name in names:
            _add(name, "torchvision", task, build, name, **settings)

    classifier = functools.partial(vision, "classification", _torchvision)
    classifier("alexnet", "convnext_tiny", "densenet121", "efficientnet_b0", "efficientnet_v2_s")
    classifier("googlenet", init_weights=False)
    classifier("inception_v3", shape=(299, 299), init_weights=False)
    classifier("maxvit_t", "mnasnet1_0", "mobilenet_v2", "mobilenet_v3_large", "regnet_x_400mf")
    classifier("regnet_y_400mf", "resnet50", "resnext50_32x4d", "shufflenet_v2_x1_0")
    classifier("squeezenet1_1", "swin_t", "swin_v2_t", "vgg11_bn", "vit_b_32", "wide_resnet50_2")

    segmenter = functools.partial(vision, "segmentation", _torchvision, weights_backbone=None)
    segmenter("deeplabv3_mobilenet_v3_large", "fcn_resnet50", "lraspp_mobilenet_v3_large")

    detector = functools.partial(vision, "detection", _detector, min_size=320, max_size=320)
    few = {"rpn_post_nms_top_n_test": 50, "box_detections_per_img": 5}
    detector("fasterrcnn_mobilenet_v3_large_fpn", "maskrcnn_resnet50_fpn", **few)
    detector("retinanet_resnet50_fpn")
    vision("detection", _detector, "ssdlite320_mobilenet_v3_large")

    vision("video", _torchvision, "r3d_18", "r2plus1d_18", "swin3d_t", shape=(8, 112, 112))

    for name in ("convnext_tiny", "swin_tiny_patch4_window7_224", "efficientnet_b0"):
        _add(f"timm:{name}", "timm", "classification", _timm, name)


def _add_pretrained() -> None:
    def hub(name: str, task: str, build: Callable[..., Workload], *args: Any) -> None:
        _add(name, "Hugging Face", task, build, *args)

    distilbert = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    vit = "google/vit-base-patch16-224"
    t5 = "google-t5/t5-small", "translate English to German: "
    hub("bert", "text encoding", _text_encoder, "google-bert/bert-base-uncased")
    hub("roberta", "text encoding", _text_encoder, "FacebookAI/roberta-base")
    hub("distilbert", "text encoding", _text_encoder, distilbert)
    hub("minilm", "sentence-transformers", _sentences, "sentence-transformers/all-MiniLM-L6-v2")
    hub("gpt2", "generate", _text_generator, "AutoModelForCausalLM", "openai-community/gpt2")
    hub("t5", "generate", _text_generator, "AutoModelForSeq2SeqLM", *t5)
    hub("whisper", "generate", _speech_generator, "openai/whisper-tiny")
    hub("wav2vec2", "speech recognition", _speech_encoder, "facebook/wav2vec2-base-960h")
    hub("vit", "classification", _image_encoder, "AutoModelForImageClassification", vit)
    hub("dinov2", "image encoding", _image_encoder, "AutoModel", "facebook/dinov2-small")
    hub("pipeline:distilbert", "pipeline", _pipeline, "text-classification", distilbert)
    hub("pipeline:vit", "pipeline", _pipeline, "image-classification", vit)


_add_untrained()
_add_pretrained()
