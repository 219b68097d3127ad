"""Stored quantized models of each later format still open. The files are never written again."""

import pytest
import torch
from paths import DATA
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from intel_ext.quantization import load

pytestmark = pytest.mark.usefixtures("no_grad")


def test_a_folder_of_version_1_and_a_file_of_version_3_give_their_logits():
    folder = DATA / "quantized-folder-1"
    config = AutoConfig.from_pretrained(folder)
    from_file = load(AutoModelForCausalLM.from_config(config), DATA / "quantized-3.safetensors")
    expected = load_file(folder / "logits.safetensors")["logits"]
    for model in (AutoModelForCausalLM.from_pretrained(folder), from_file):
        logits = model(torch.arange(1, 25).view(2, 12)).logits
        # A rounding may fall the other way on another CPU.
        assert torch.dist(logits, expected) < 5e-3 * expected.norm()


def test_a_pickle_with_a_derived_class_and_a_quantizer_opens():
    model, x, expected, quantizer = torch.load(DATA / "quantized-derived.pt", weights_only=False)
    assert isinstance(model[0], torch.nn.Linear) and quantizer.is_serializable()
    torch.testing.assert_close(model(x), expected)
