"""The models that are raced, with seeded random weights, so that nothing is downloaded."""

import os
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

Workload = tuple[nn.Module, Tensor]


def _with_statistics(model: nn.Module, *shape: int) -> nn.Module:
    """Without real statistics in its norms, a random network's activations decay to denormals."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(shape))
    return model


def _image_model(name: str, batch: int) -> Workload:
    import torchvision

    model = _with_statistics(torchvision.models.get_model(name), 4, 3, 224, 224)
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


class _Result(nn.Module):
    """One of its model's results, for an input and some constants."""

    def __init__(self, model: nn.Module, key: int | str, *constants: Tensor) -> None:
        super().__init__()
        self.model, self.key, self.constants = model, key, constants

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, *self.constants)[self.key]


def _basic_unet() -> Workload:
    from monai.networks.nets import BasicUNet

    return BasicUNet(), torch.randn(1, 1, 48, 48, 48)


def _residual_unet() -> Workload:
    """As in MONAI's tutorial on the spleen."""
    from monai.networks.nets import UNet

    model = UNet(3, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2)
    return model, torch.randn(1, 1, 96, 96, 96)


def _video_model() -> Workload:
    import torchvision

    model = _with_statistics(torchvision.models.video.r3d_18(), 2, 3, 8, 56, 56)
    return model, torch.randn(1, 3, 16, 112, 112)


def _diffusion_unet() -> Workload:
    """With the sizes of DDPM's for CIFAR-10."""
    from diffusers import UNet2DModel

    down = "DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"
    up = "UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"
    blocks = {"down_block_types": down, "up_block_types": up, "attention_head_dim": None}
    model = UNet2DModel(32, block_out_channels=(128, 256, 256, 256), **blocks)
    return _Result(model, 0, torch.tensor([500])), torch.randn(1, 3, 32, 32)


def _yolo() -> Workload:
    os.environ["YOLO_OFFLINE"] = "true"  # so that importing it reaches for no network
    from ultralytics.nn.tasks import DetectionModel

    model = _with_statistics(DetectionModel("yolo11n.yaml", verbose=False), 2, 3, 320, 320)
    return _Result(model, 0), torch.rand(1, 3, 640, 640)


def _deeplab() -> Workload:
    import torchvision

    model = torchvision.models.segmentation.deeplabv3_resnet50(weights_backbone=None)
    return _Result(_with_statistics(model, 4, 3, 96, 96), "out"), torch.randn(1, 3, 256, 256)


def _vocoder() -> Workload:
    """HiFi-GAN V1, for half a second of speech."""
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    config = SpeechT5HifiGanConfig(normalize_before=False, initializer_range=0.03)
    return SpeechT5HifiGan(config), torch.randn(1, 32, 80)


def _wav2vec2() -> Workload:
    """The base model, on three seconds."""
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    model = Wav2Vec2Model(Wav2Vec2Config())
    # A parametrized module cannot be pickled, and the engines fold its weight too.
    positions = model.encoder.pos_conv_embed.conv
    nn.utils.parametrize.remove_parametrizations(positions, "weight")
    positions._load_state_dict_pre_hooks.clear()
    return _Result(model, 0), torch.randn(1, 48000)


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
BEYOND_CLASSIFIERS = {
    "basic-unet-3d": _basic_unet,
    "residual-unet-3d": _residual_unet,
    "r3d_18": _video_model,
    "vae-decoder": _vae_decoder,
    "diffusion-unet": _diffusion_unet,
    "yolo11n": _yolo,
    "deeplabv3": _deeplab,
    "hifi-gan": _vocoder,
    "wav2vec2": _wav2vec2,
}
WORKLOADS |= BEYOND_CLASSIFIERS | {"minilm-l6-8": partial(_minilm, 8), "mlp": _mlp}


def load(name: str) -> Workload:
    torch.manual_seed(0)
    model, input = WORKLOADS[name]()
    return model.eval(), input
