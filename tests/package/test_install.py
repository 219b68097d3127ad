"""Each way of installing works outside the checkout, beside the torch that is there.

INTEL_EXT_TEST_PYTHONS lists interpreters, each with a torch to try, separated as in PATH. They are
left as they are. Every case compiles the whole library.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from paths import ROOT

pytestmark = pytest.mark.full

PYTHONS = (os.environ.get("INTEL_EXT_TEST_PYTHONS") or sys.executable).split(os.pathsep)
WHICH_TORCH = "import torch; print(torch.__version__, torch.__file__)"


def call(*command, cwd, **settings):
    """What the command prints, in a user's environment. It must succeed."""
    ours = ("PYTHONPATH", "INTEL_EXT_DEVELOP", "INTEL_EXT_PYTHON")
    environment = {k: v for k, v in os.environ.items() if k not in ours} | settings
    result = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    return result.stdout.strip()


def site_packages(python):
    script = "import sysconfig; print(sysconfig.get_path('platlib'))"
    return Path(call(python, "-I", "-c", script, cwd=None))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, without what git ignores, as the one commit of a new repository."""
    folder = tmp_path_factory.mktemp("repository")
    listed = call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    call("git", "init", cwd=folder)
    call("git", "add", ".", cwd=folder)
    author = "-c", "user.name=Test", "-c", "user.email=test@example.com"
    call("git", *author, "commit", "--no-gpg-sign", "-m", "All", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Makes a new environment that sees an interpreter's packages, except for its intel_ext."""
    borrowed = {}

    def make(python, folder):
        if python not in borrowed:
            # Outside the environment, where pip would never uninstall anything.
            borrowed[python] = tmp_path_factory.mktemp("packages")
            for package in site_packages(python).iterdir():
                if "intel_ext" not in package.name:
                    (borrowed[python] / package.name).symlink_to(package)
        call(python, "-m", "venv", folder / "venv", cwd=None)
        made = folder / "venv/bin/python"
        (site_packages(made) / "borrowed.pth").write_text(f"{borrowed[python]}\n")
        return made

    return make


def wheel_of_sdist(python, repository, folder):
    """What pip does with an sdist, in steps, so that one build tries both forms."""
    call("git", "clone", repository, "source", cwd=folder)
    script = "from setuptools import build_meta; build_meta.build_sdist('..')"
    call(sys.executable, "-c", script, cwd=folder / "source")
    shutil.rmtree(folder / "source")
    sdist = next(folder.glob("*.tar.gz"))
    call(python, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist, cwd=folder)
    return next(folder.glob("*.whl"))


def install_and_use(python, source, folder, **settings):
    """Returns what `intel-ext info` says."""
    torch_before = call(python, "-c", WHICH_TORCH, cwd=folder)
    call(python, "-m", "pip", "install", "--no-cache-dir", source, cwd=folder, **settings)
    assert call(python, "-c", WHICH_TORCH, cwd=folder) == torch_before

    job = shutil.copy(ROOT / "tests/package/installed_job.py", folder)
    for way in ("optimize", "intel_ext", "ipex"):
        call(python, job, way, cwd=folder)
    facts = json.loads(call(python.with_name("intel-ext"), "info", "--json", cwd=folder))
    assert Path(facts["location"]).is_relative_to(folder)
    assert facts["built_for_torch"] == torch_before.split()[0]
    return facts


@pytest.mark.parametrize("interpreter", PYTHONS)
def test_it_installs_and_runs_and_keeps_torch(environment, repository, tmp_path, interpreter):
    python = environment(interpreter, tmp_path)
    install_and_use(python, wheel_of_sdist(python, repository, tmp_path), tmp_path)


def test_clang_builds_a_git_url_right_and_uses_torchs_threads(environment, repository, tmp_path):
    clang = os.environ.get("INTEL_EXT_TEST_CLANG", "clang++")
    assert shutil.which(clang), f"install {clang}, or name another in INTEL_EXT_TEST_CLANG"
    python = environment(sys.executable, tmp_path)
    facts = install_and_use(python, f"git+{repository.as_uri()}", tmp_path, CXX=clang)
    assert "clang" in facts["compiler"].lower()

    library = Path(facts["location"], "lib/libintel-ext-pt-cpu.so")
    assert "omp.so" not in call("readelf", "--dynamic", library, cwd=tmp_path)
    tests = [
        "ops/test_kernels.py",
        "ops/test_ops.py",
        "ops/test_winograd.py",
        "overrides/test_attention.py",
        "ops/test_quantized_kernels.py",
        "runtime/test_resources.py::test_kernels_really_use_a_second_thread",
    ]
    call(python, "-m", "pytest", *(repository / "tests" / name for name in tests), cwd=tmp_path)
