"""Scripts that were written for IPEX run unchanged under `intel-ext run`."""

from pathlib import Path

import pytest
import torch
from reference import rms_error
from torchvision.models import resnet50

from intel_ext.cli import main
from intel_ext.inspection.difference import relative_difference

SCRIPTS = Path(__file__).parent / "ipex_scripts"


def launch(script, *arguments):
    assert main(["run", str(SCRIPTS / script), *map(str, arguments)]) == 0


def check_modes(file, call):
    results, expected = torch.load(file), call()
    with torch.autocast("cpu"):
        autocast = call()
    for mode in ("imperative", "torchscript"):
        assert relative_difference(results[torch.float32, mode], expected) < 2e-5
        low = results[torch.bfloat16, mode]
        assert low.dtype == autocast.dtype
        assert rms_error(low, expected) <= 1.25 * rms_error(autocast, expected)


def test_resnet_inference(no_grad, tmp_path):
    launch("resnet_inference.py", tmp_path / "results.pt")
    torch.manual_seed(0)
    model, data = resnet50().eval(), torch.rand(1, 3, 32, 32)
    check_modes(tmp_path / "results.pt", lambda: model(data))


def test_bert_inference(no_grad, tmp_path):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 50}
    model = BertModel(BertConfig(**sizes)).eval()
    model.save_pretrained(tmp_path)
    launch("bert_inference.py", tmp_path, tmp_path / "results.pt")
    check_modes(tmp_path / "results.pt", lambda: model(torch.arange(32).view(2, 16)).pooler_output)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_int8_inference(no_grad, tmp_path):
    launch("int8_inference.py", tmp_path / "int8.pt")
    torch.manual_seed(0)
    model, data = resnet50().eval(), torch.rand(2, 3, 32, 32)
    archive = torch.jit.load(tmp_path / "int8.pt")
    assert str(archive.graph).count("intel_ext::quantized_layer") == 54
    assert relative_difference(archive(data), model(data)) < 0.05


def test_resnet_training_leaves_a_checkpoint_that_stock_resumes(tmp_path):
    launch("resnet_training.py", tmp_path)
    torch.manual_seed(0)
    model = resnet50(num_classes=10, zero_init_residual=True)
    data, target = torch.randn(4, 3, 64, 64), torch.arange(4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

    def step():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(data), target)
        loss.backward()
        optimizer.step()
        return loss.item()

    expected = [step() for _ in range(3)]
    assert expected[2] < 0.9 * expected[0]
    for dtype, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 2e-2)):
        file = tmp_path / f"{dtype}.pth"
        checkpoint = torch.load(file)
        file.unlink()
        model.load_state_dict(checkpoint["model_state_dict"])
        optimizer.load_state_dict(checkpoint["optimizer_state_dict"])
        assert [*checkpoint["losses"], step()] == pytest.approx(expected, rel=tolerance)
