"""The training steps that are raced, with seeded random weights and data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW


def classify(model: Any, x: Tensor, labels: Tensor) -> Tensor:
    output = model(x)
    return F.cross_entropy(getattr(output, "logits", output), labels)


@dataclass
class Job:
    model: nn.Module
    optimizer: Callable[..., torch.optim.Optimizer]  # of the parameters
    x: Tensor
    labels: Tensor
    loss: Callable[[Any, Tensor, Tensor], Tensor] = classify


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


class DecoderBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *wide)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class CharacterModel(nn.Module):
    """The sizes of nanoGPT's model of Shakespeare, without dropout."""

    def __init__(self, width: int = 384, letters: int = 65) -> None:
        super().__init__()
        self.letters, self.places = nn.Embedding(letters, width), nn.Embedding(256, width)
        blocks = (DecoderBlock(width, 6) for _ in range(6))
        self.body = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, letters))

    def forward(self, x: Tensor) -> Tensor:
        return self.body(self.letters(x) + self.places(torch.arange(x.shape[1]))).flatten(0, 1)


class SequenceClassifier(nn.Module):
    def __init__(self, kind: type[nn.LSTM | nn.GRU]) -> None:
        super().__init__()
        self.body, self.head = kind(128, 256, 2, batch_first=True), nn.Linear(256, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x)[0].mean(1))


def _images(name: str) -> Job:
    import torchvision

    optimizer = partial(SGD, lr=1e-3, momentum=0.9, weight_decay=1e-4)
    data = torch.randn(16, 3, 224, 224), torch.randint(1000, (16,))
    return Job(torchvision.models.get_model(name), optimizer, *data)


def _bert() -> Job:
    from transformers import BertConfig, BertForSequenceClassification

    data = torch.randint(1000, 30000, (8, 128)), torch.randint(2, (8,))
    return Job(BertForSequenceClassification(BertConfig()), partial(AdamW, lr=2e-5), *data)


def _characters() -> Job:
    data = torch.randint(65, (4, 256)), torch.randint(65, (4 * 256,))
    return Job(CharacterModel(), partial(AdamW, lr=1e-3), *data)


def _lora() -> Job:
    """SmolLM2-135M's sizes, with peft's default adapters."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig(vocab_size=49152, tie_word_embeddings=True, **sizes, **heads)
    model = get_peft_model(LlamaForCausalLM(config), LoraConfig(task_type="CAUSAL_LM"))
    tokens = torch.randint(49152, (2, 256))

    def loss(model: Any, x: Tensor, labels: Tensor) -> Tensor:
        return model(x, labels=labels, use_cache=False).loss

    return Job(model, partial(AdamW, lr=1e-4), tokens, tokens, loss)


def _sequences(kind: type[nn.LSTM | nn.GRU]) -> Job:
    data = torch.randn(32, 100, 128), torch.randint(10, (32,))
    return Job(SequenceClassifier(kind), partial(Adam, lr=1e-3), *data)


def _table() -> Job:
    layers: list[nn.Module] = []
    for inputs, outputs in ((64, 256), (256, 256), (256, 128)):
        layers += [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU(), nn.Dropout(0.1)]
    data = torch.randn(256, 64), torch.randint(10, (256,))
    return Job(nn.Sequential(*layers, nn.Linear(128, 10)), partial(Adam, lr=1e-3), *data)


def _unet() -> Job:
    data = torch.randn(4, 3, 128, 128), torch.randint(2, (4, 128, 128))
    return Job(UNet(), partial(Adam, lr=1e-4), *data)


def _volume_unet() -> Job:
    from monai.networks.nets import BasicUNet

    data = torch.randn(1, 1, 48, 48, 48), torch.randint(2, (1, 48, 48, 48))
    return Job(BasicUNet(), partial(Adam, lr=1e-4), *data)


JOBS: dict[str, Callable[[], Job]] = {
    **{n: partial(_images, n) for n in ("resnet50", "mobilenet_v3_large", "efficientnet_b0")},
    "bert-base": _bert,
    "nanogpt": _characters,
    "lora": _lora,
    "lstm": partial(_sequences, nn.LSTM),
    "gru": partial(_sequences, nn.GRU),
    "mlp": _table,
}
SUITE = list(JOBS)
JOBS |= {"resnet18": partial(_images, "resnet18"), "unet": _unet, "unet-3d": _volume_unet}


def load(name: str) -> Job:
    torch.manual_seed(0)
    return JOBS[name]()
