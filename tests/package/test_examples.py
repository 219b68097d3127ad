"""The examples run."""

import pytest
import torch
import torchvision
from paths import ROOT
from processes import run

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    ("script", "ways"),
    [("inference.py", 4), ("torchscript.py", 5), ("torch_compile.py", 3), ("torch_export.py", 3)],
)
def test_every_way_to_deploy_gives_the_same_class(script, ways):
    result = run(EXAMPLES / script, "--model", "resnet10t", "--random-weights")
    assert result.returncode == 0, result.stderr
    classes = [line.partition("class ")[2].partition(",")[0] for line in result.stdout.splitlines()]
    assert classes == [classes[0]] * ways
    assert classes[0].isdecimal()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_training_saves_a_checkpoint_that_stock_loads(dtype, tmp_path):
    settings = "--offline", 4, "--batch", 2, "--dtype", dtype, "--checkpoint", tmp_path / "saved.pt"
    result = run(EXAMPLES / "train.py", *settings)
    assert result.returncode == 0, result.stderr
    assert "2/2" in result.stderr
    saved, model = torch.load(tmp_path / "saved.pt"), torchvision.models.resnet50(num_classes=10)
    model.load_state_dict(saved["model"])
    torch.optim.SGD(model.parameters()).load_state_dict(saved["optimizer"])
    assert model.bn1.num_batches_tracked == 2
    assert all(p.isfinite().all() for p in model.parameters())


def test_dlrm_learns():
    result = run(EXAMPLES / "dlrm.py")
    assert result.returncode == 0, result.stderr
    losses = [float(line.split()[-1]) for line in result.stdout.splitlines()]
    assert losses[-1] < 0.3 * losses[0]


def test_lora_lowers_the_loss_of_a_4_bit_model(tmp_path):
    import transformers

    words = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcd"])}
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=8, num_attention_heads=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    transformers.BertTokenizer(words).save_pretrained(tmp_path)
    (tmp_path / "text").write_text("a b c d " * 30)
    settings = "--model", tmp_path, "--text", tmp_path / "text", "--length", 16
    result = run(EXAMPLES / "lora.py", *settings, "--out", tmp_path / "adapter")
    assert result.returncode == 0, result.stderr
    losses = [float(line.split()[3]) for line in result.stdout.splitlines()[:-1]]
    assert losses[-1] < 0.8 * losses[0]
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()


@pytest.mark.full  # it downloads a model
def test_the_chat_streams_an_answer_to_each_line():
    result = run(EXAMPLES / "chat.py", "--tokens", 12, "My name is Ada.", "What is my name?")
    assert result.returncode == 0, result.stderr
    assert "Ada" in result.stdout.strip().splitlines()[-1]


@pytest.mark.full  # it downloads a model
def test_the_transcription_runs_whispers_pipeline():
    result = run(EXAMPLES / "transcription.py", "--model", "openai/whisper-tiny")
    assert result.returncode == 0, result.stderr
    assert "Transcribed in" in result.stdout


@pytest.mark.full  # it downloads a model
def test_the_detector_finds_the_cup_both_ways(tmp_path):
    result = run(EXAMPLES / "detect.py", "--output", tmp_path / "drawn.png")
    assert result.returncode == 0, result.stderr
    assert all("cup" in part for part in result.stdout.split("optimized:"))
    assert (tmp_path / "drawn.png").exists()
