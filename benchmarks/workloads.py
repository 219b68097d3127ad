"""The models that are raced, with seeded random weights, so that nothing is downloaded."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

Workload = tuple[nn.Module, Tensor]


def _image_model(name: str, batch: int) -> Workload:
    import torchvision

    model = torchvision.models.get_model(name)
    # Without real statistics in its norms, a random network's activations decay to denormals.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model(torch.randn(4, 3, 224, 224))
    return model, torch.randn(batch, 3, 224, 224)


def _vision_transformer() -> Workload:
    import timm  # torchvision's untrained ViT has a head of zeros

    return timm.create_model("vit_base_patch16_224"), torch.randn(1, 3, 224, 224)


class _HiddenStates(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, tokens: Tensor) -> Tensor:
        return self.encoder(tokens).last_hidden_state


def _bert(tokens: int, **sizes: int) -> Workload:
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig(**sizes), add_pooling_layer=False)
    return _HiddenStates(model), torch.randint(1000, 30000, (1, tokens))


_minilm = partial(_bert, hidden_size=384, num_hidden_layers=6, intermediate_size=1536)


def _mlp() -> Workload:
    """So small that the cost of a call counts as much as its arithmetic."""
    layers = nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    return nn.Sequential(*layers), torch.randn(1, 128)


class _Sequences(nn.Module):
    def __init__(self, kind: type[nn.LSTM | nn.GRU]) -> None:
        super().__init__()
        self.body = kind(128, 256, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x)[0]


def _recurrent(kind: type[nn.LSTM | nn.GRU], batch: int) -> Workload:
    return _Sequences(kind), torch.randn(100, batch, 128)


def _vae_decoder() -> Workload:
    """Stable Diffusion's, for an image of 128 by 128."""
    from diffusers.models.autoencoders.vae import Decoder

    widths = (128, 256, 512, 512)
    model = Decoder(4, 3, ("UpDecoderBlock2D",) * len(widths), widths)
    return model, torch.randn(1, 4, 16, 16)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "resnet50-b1": partial(_image_model, "resnet50", 1),
    "resnet50-b16": partial(_image_model, "resnet50", 16),
    "resnet18-b1": partial(_image_model, "resnet18", 1),
    "mobilenet_v3_large-b1": partial(_image_model, "mobilenet_v3_large", 1),
    "efficientnet_b0-b1": partial(_image_model, "efficientnet_b0", 1),
    "vit-b16-b1": _vision_transformer,
    "bert-base-128": partial(_bert, 128),
    "bert-base-512": partial(_bert, 512),
    "minilm-l6-32": partial(_minilm, 32),
}
SUITE = list(WORKLOADS)
OTHERS = [
    *("convnext_tiny", "densenet121", "googlenet", "mnasnet1_0", "mobilenet_v2", "regnet_y_400mf"),
    *("resnext50_32x4d", "shufflenet_v2_x1_0", "squeezenet1_1", "swin_t"),
]
WORKLOADS |= {name: partial(_image_model, name, 1) for name in OTHERS}
WORKLOADS |= {
    f"{kind.__name__.lower()}-b{batch}": partial(_recurrent, kind, batch)
    for kind in (nn.LSTM, nn.GRU)
    for batch in (1, 32)
}
WORKLOADS |= {"vae-decoder": _vae_decoder, "minilm-l6-8": partial(_minilm, 8), "mlp": _mlp}


def load(name: str) -> Workload:
    torch.manual_seed(0)
    model, input = WORKLOADS[name]()
    return model.eval(), input
