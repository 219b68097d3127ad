"""What the first release pickled still opens and works. The files are never written again."""

import pytest
import torch
from paths import DATA
from transformers import DynamicCache

import intel_ext
from intel_ext.quantization import Dynamic, SmoothQuant, Static, WeightOnly, convert

pytestmark = pytest.mark.usefixtures("no_grad")


def stored(name):
    return torch.load(DATA / f"{name}-0.1.0.pt", weights_only=False)


@pytest.mark.parametrize(
    "name",
    [
        "FrozenBatchNorm2d",
        "FusedConv",
        "FusedLinear",
        "MergedEmbeddingBag",
        "MergedEmbeddingBagWithSGD",
        "QuantizedEmbedding",
        "QuantizedLayer",
        "RoIAlign",
    ],
)
def test_a_stored_module_gives_its_old_answers(name):
    model, args, expected = stored("modules")[name]
    assert name in [type(module).__name__ for module in model.modules()]
    torch.testing.assert_close(model(*args), expected)


def test_a_stored_quantized_model_still_refuses_save_pretrained():
    with pytest.raises(RuntimeError, match="cannot be written by save_pretrained"):
        stored("modules")["QuantizedLayer"][0].save_pretrained("nowhere")


def test_stored_configs_equal_new_ones():
    expected = [Dynamic(), Static("minmax"), SmoothQuant(0.75), WeightOnly(4)]
    assert stored("prepared")["configs"] == expected


@pytest.mark.parametrize("state", ["calibrated", "loaded"])
def test_a_stored_prepared_model_converts(state):
    model, x, expected = stored("prepared")[state]
    torch.testing.assert_close(convert(model)(x), expected)


def test_a_stored_cache_grows_and_its_hook_is_still_ours():
    model, layer, keys, values = stored("cache")
    expected = torch.cat([keys, values], 2), torch.cat([values, keys], 2)
    torch.testing.assert_close(layer.update(values, keys), expected)
    with intel_ext.overrides():
        assert model(DynamicCache()).layer_class_to_replicate is type(layer)
    assert not intel_ext.restore(model)._forward_pre_hooks
