"""Each code block of the manual runs as written, and each of its links leads somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from paths import ROOT
from processes import run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FILES = {"cmake": "CMakeLists.txt", "cpp": "app.cpp"}
# Their commands take minutes.
FULL = {"README.md", "devices.md"}
# What the README's reader has already.
GIVEN = "import torch\nmodel = torch.nn.Sequential(torch.nn.Linear(4, 4))\n"


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language, full=()):
    return [
        pytest.param(page, id=page.name, marks=[pytest.mark.full] * (page.name in full))
        for page in PAGES
        if language in dict(blocks(page))
    ]


def run_python(page, folder):
    # A folder of a model's name comes before the hub's model.
    tiny = folder / "HuggingFaceTB/SmolLM2-135M-Instruct"
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=4, num_attention_heads=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tiny)
    words = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]"])}
    tokenizer = transformers.BertTokenizer(words, model_input_names=["input_ids", "attention_mask"])
    tokenizer.save_pretrained(tiny)
    script = "".join(code for language, code in blocks(page) if language == "python")
    (folder / "page.py").write_text(GIVEN * (page.name == "README.md") + script)
    result = run("page.py", cwd=folder, HF_HUB_OFFLINE="1")
    assert result.returncode == 0, result.stderr


def test_every_block_is_in_a_language_that_runs():
    assert {name for page in PAGES for name, _ in blocks(page)} == {"python", "sh", *FILES}


# That page's Python runs before its commands, which need what it saved.
@pytest.mark.parametrize("page", [p for p in pages_with("python") if p.id != "deployment.md"])
def test_python_blocks_run(page, tmp_path):
    run_python(page, tmp_path)


@pytest.mark.parametrize("page", pages_with("sh", FULL))
def test_commands_run(page, tmp_path):
    if page.name == "deployment.md":
        run_python(page, tmp_path)
    (tmp_path / "script.py").write_text("import intel_extension_for_pytorch")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTEST_ARGS": "tests/package/test_layers.py"}
    for language, code in blocks(page):
        if language in FILES:
            (tmp_path / FILES[language]).write_text(code)
        elif language == "sh":
            folder = ROOT if code.startswith("make") else tmp_path
            result = subprocess.run(
                ["bash", "-ec", code], cwd=folder, env=environment, capture_output=True, check=False
            )
            assert result.returncode == 0, (result.stdout + result.stderr).decode()[-4000:]


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("C*.md")], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
