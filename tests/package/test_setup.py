"""Importing, building and moving between machines."""

import re
import subprocess

import pytest
import torch
from blocks import image, randomize
from paths import DATA, ROOT
from processes import python, run
from torch import nn

import intel_ext
from intel_ext import _C


def test_importing_prints_nothing_and_changes_no_other_model():
    script = """
import torch
from torch import nn
model, x = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Linear(7, 7)), torch.randn(2, 8, 9, 9)
def observe():
    spaces = torch, torch.nn.functional, nn.Module, nn.Conv2d, nn.Linear, torch.Tensor
    functions = {(id(s), k): v for s in spaces for k, v in vars(s).items() if callable(v)}
    with torch.no_grad():
        return model(x).tolist(), functions, torch.get_num_threads(), torch.get_rng_state().tolist()
before = observe()
import intel_ext
with torch.no_grad():
    intel_ext.optimize(model)(x)
assert observe() == before
"""
    result = run("-W", "error", "-c", script)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_another_torch_raises_import_error_with_the_cure():
    script = """
import sys, torch
torch.__version__ = "2.99.0+cpu"
try:
    import intel_ext
except ImportError as error:
    print(error, "intel_ext._C" in sys.modules)
"""
    message = python(script)
    assert "but torch 2.99.0+cpu is installed" in message
    assert "pip install --force-reinstall --no-deps --no-cache-dir . False" in message


def test_an_unknown_isa_is_named():
    result = run("-c", "import intel_ext", INTEL_EXT_ISA="sse9")
    assert re.search("ImportError: INTEL_EXT_ISA must be one of portable.*'sse9'", result.stderr)


def test_the_widest_target_is_chosen_and_a_cap_never_raises_it():
    real = {name: runs for name, runs in _C.targets().items() if name != "wide"}
    widest = [name for name, runs in real.items() if runs][-1]
    script = "import intel_ext; print(intel_ext._C.active_target())"
    assert python(script, INTEL_EXT_ISA="").strip() == widest
    assert python(script, INTEL_EXT_ISA=list(real)[-1].upper()).strip() == widest


def test_a_saved_model_runs_on_another_target(no_grad, tmp_path):
    model, x = randomize(nn.Sequential(nn.Conv2d(8, 40, 3), nn.BatchNorm2d(40))), image()
    torch.save((intel_ext.optimize(model, sample_input=x), x, model(x)), tmp_path / "model.pt")
    script = f"""
import torch
model, x, expected = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
with torch.no_grad():
    torch.testing.assert_close(model(x), expected)
import intel_ext
report = intel_ext.explain(model)
print(report.isa, len(report.fused))
"""
    assert python(script, INTEL_EXT_ISA="portable").split() == ["portable", "1"]


def test_a_model_pickled_by_the_first_release_still_opens(no_grad):
    model, x, expected = torch.load(DATA / "optimized-0.1.0.pt", weights_only=False)
    report = intel_ext.explain(model, x)
    assert [group.steps for group in report.fused] == [
        ("conv2d", "batch_norm", "relu"),
        ("linear",),
    ]
    assert report.dtype == "bfloat16"
    torch.testing.assert_close(model(x), expected, rtol=0, atol=0.02)


@pytest.mark.parametrize(
    ("preamble", "environment", "message"),
    [
        ("", {"CXX": "no-such-compiler"}, "no C++ compiler was found"),
        ("import sys, setuptools.command.build_ext; sys.platform = 'darwin'", {}, "Linux only"),
        ("", {"INTEL_EXT_PYTHON": "false"}, "--no-build-isolation"),
    ],
)
def test_a_build_that_cannot_work_says_why(tmp_path, preamble, environment, message):
    script = f"{preamble}\nimport runpy; runpy.run_path('setup.py', run_name='__main__')"
    result = run("-c", script, "build_ext", "-t", tmp_path, "-b", tmp_path, cwd=ROOT, **environment)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_no_code_is_shared_between_targets():
    """The linker would keep one copy of a shared inline function, perhaps the AVX-512 one."""
    objects = list((ROOT / "build/develop/csrc/cpu").glob("CMakeFiles/kernels_*.dir/**/*.o"))
    assert objects, "run `make build` first"
    for file in objects:
        target = re.search(r"kernels_(\w+)\.dir", str(file))[1]
        listing = subprocess.check_output(["nm", "-C", "--defined-only", file], text=True)
        exported = [line for line in listing.splitlines() if line.split()[1] in "TW"]
        assert [line for line in exported if f"cpu::{target}::" not in line] == []
