"""The choice of whether, and for which GPUs, to build the CUDA library."""

import runpy

import pytest
import setuptools
from paths import ROOT


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setattr(setuptools, "setup", lambda **settings: None)
    for name in ("INTEL_EXT_CUDA", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    return runpy.run_path(str(ROOT / "setup.py"))


def test_torchs_list_of_architectures_is_honoured(script):
    assert script["cuda_architectures"]("8.6;9.0a 12.0+PTX") == "86-real;90a-real;120"


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ([["sm_86"], ["sm_75", "sm_90"]], "8.6+PTX"),
        ([[], ["sm_70", "sm_90a", "sm_75", "sm_100", "compute_100"]], "7.5 9.0 10.0+PTX"),
        ([["sm_130"], ["sm_75"]], "7.5+PTX"),
    ],
)
def test_it_builds_for_the_visible_gpu_or_else_for_torchs_list(script, tmp_path, found, expected):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho sm_75 sm_86 sm_90 sm_100")
    nvcc.chmod(0o755)
    script["usual_architectures"].__globals__["ask_python"] = lambda text: found
    assert script["usual_architectures"](nvcc) == expected


@pytest.mark.parametrize(
    ("has_cuda", "environment", "reason"),
    [
        (False, {}, "this torch has no CUDA"),
        (True, {"CUDACXX": "false"}, "their build failed"),
        (True, {"CUDACXX": "false", "TORCH_CUDA_ARCH_LIST": "9"}, "TORCH_CUDA_ARCH_LIST has '9'"),
    ],
)
def test_a_failure_is_told_and_stops_only_a_forced_build(
    script, monkeypatch, tmp_path, capsys, has_cuda, environment, reason
):
    (tmp_path / "lib").mkdir()
    if has_cuda:
        (tmp_path / "lib/libc10_cuda.so").touch()
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    arguments = tmp_path / "tree", {"INTEL_EXT_TORCH_DIR": tmp_path}, tmp_path
    assert reason in script["build_cuda"](*arguments)
    assert reason in capsys.readouterr().err
    monkeypatch.setenv("INTEL_EXT_CUDA", "1")
    with pytest.raises(SystemExit, match=reason):
        script["build_cuda"](*arguments)
    monkeypatch.setenv("INTEL_EXT_CUDA", "0")
    assert "INTEL_EXT_CUDA was 0" in script["build_cuda"](*arguments)
