"""Builds the C++ with CMake, against the torch of the environment that is being installed into.

Torch is not a build requirement: pip would download another one to build against.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
OLDEST_TORCH = (2, 11)

# Importing torch would take seconds, and version.py needs nothing else.
FIND_TORCH = """
import importlib.util, json, runpy
folder = importlib.util.find_spec("torch").submodule_search_locations[0]
print(json.dumps([folder, runpy.run_path(folder + "/version.py")["__version__"]]))
"""
FIND_ARCHITECTURES = """
import json, torch
visible = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
print(json.dumps([[f"sm_{a}{b}" for a, b in visible], torch._C._cuda_getArchFlags().split()]))
"""


def stop(message: str) -> SystemExit:
    return SystemExit(f"\nintel-ext: {message}\n")


def ask_python(script: str) -> Any:
    """The JSON that the Python which has torch prints, or None if the script fails."""
    python = os.environ.get("INTEL_EXT_PYTHON", sys.executable)
    # pip hides the target environment's packages from the build with these two variables.
    unhidden = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    for environment in (None, unhidden):
        found = subprocess.run(
            [python, "-c", script], env=environment, capture_output=True, check=False
        )
        if found.returncode == 0:
            return json.loads(found.stdout)
    return None


def find_torch() -> tuple[str, str]:
    """The folder and the version of the torch to build for."""
    if (found := ask_python(FIND_TORCH)) is None:
        raise stop(
            f"{os.environ.get('INTEL_EXT_PYTHON', sys.executable)} has no torch to build against. "
            "Install torch first. If it is installed and your installer hides it from builds, as "
            "uv does, pass --no-build-isolation or set INTEL_EXT_PYTHON to the Python that has it."
        )
    folder, version = found
    if tuple(map(int, version.split(".")[:2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise stop(f"this needs torch {oldest} or later, but torch {version} is installed.")
    return folder, version


def check_compiler() -> None:
    compiler = (os.environ.get("CXX", "").split() or ["c++"])[0]
    if shutil.which(compiler) is None:
        raise stop(
            f"no C++ compiler was found (looked for '{compiler}'). Install GCC 12 or later "
            "(`apt install g++`), or name it or Clang 16 or later in CXX."
        )


def cmake(source: Path, tree: Path, settings: dict[str, object], package: Path) -> None:
    # A compiler that reads torch's headers takes about 1 GB.
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    jobs = os.environ.get("MAX_JOBS") or max(1, min(len(os.sched_getaffinity(0)), memory >> 30))
    for arguments in (
        ["-S", source, "-B", tree, "-G", "Ninja", *(f"-D{k}={v}" for k, v in settings.items())],
        ["--build", tree, "--parallel", str(jobs)],
        ["--install", tree, "--prefix", package],
    ):
        subprocess.run(["cmake", *arguments], check=True)


def cuda_architectures(listed: str) -> str:
    """From torch's spelling, such as "8.0 9.0+PTX", to CMake's."""
    names = []
    for entry in re.split(r"[;,\s]+", listed.strip()):
        if not (found := re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)):
            raise ValueError(
                f"TORCH_CUDA_ARCH_LIST has '{entry}', which is not like 9.0 or 9.0+PTX"
            )
        names.append(found[1] + found[2] + ("" if found[3] else "-real"))
    return ";".join(names)


def usual_architectures(nvcc: str) -> str:
    """The visible GPUs', or else torch's, as far as nvcc knows them. Newer ones compile the PTX."""
    known = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True, check=True)
    for wanted in (*(ask_python(FIND_ARCHITECTURES) or ()), ["sm_80"]):
        names = {name.rstrip("af") for name in wanted} & {*known.stdout.split()}
        if numbers := sorted(int(name.removeprefix("sm_")) for name in names):
            return " ".join(f"{number // 10}.{number % 10}" for number in numbers) + "+PTX"
    raise ValueError("nvcc knows none of torch's architectures")


def build_cuda(tree: Path, settings: dict[str, object], package: Path) -> str | None:
    """Returns why there is no CUDA library, if there is none."""
    wanted = os.environ.get("INTEL_EXT_CUDA", "")
    if wanted not in ("", "0", "1"):
        raise stop(f"INTEL_EXT_CUDA must be 0 or 1, but is '{wanted}'.")
    home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    nvcc = shutil.which(os.environ.get("CUDACXX", home / "bin/nvcc")) or shutil.which("nvcc")
    if wanted == "0":
        reason = "INTEL_EXT_CUDA was 0"
    elif not Path(str(settings["INTEL_EXT_TORCH_DIR"]), "lib/libc10_cuda.so").exists():
        reason = "this torch has no CUDA"
    elif nvcc is None:
        reason = "no nvcc was found"
    else:
        try:
            listed = os.environ.get("TORCH_CUDA_ARCH_LIST") or usual_architectures(nvcc)
            own = {
                "CMAKE_CUDA_COMPILER": nvcc,
                "CMAKE_CUDA_ARCHITECTURES": cuda_architectures(listed),
                "INTEL_EXT_CORE": package / "lib/libintel-ext-pt-cpu.so",
            }
            return cmake(ROOT / "csrc/cuda", tree, settings | own, package)
        except ValueError as error:
            reason = str(error)
        except subprocess.CalledProcessError:
            reason = "their build failed"
    if wanted == "1":
        raise stop(f"INTEL_EXT_CUDA is 1, but the CUDA kernels cannot be built: {reason}.")
    (package / "lib/libintel-ext-pt-cuda.so").unlink(missing_ok=True)
    print(f"intel-ext: GPU models will run on stock ops: {reason}.", file=sys.stderr)
    return f"not built: {reason}"


class CMakeBuild(build_ext):
    def run(self) -> None:
        check_compiler()
        torch_folder, torch_version = find_torch()
        package = Path(self.get_ext_fullpath("intel_ext._C")).resolve().parent
        develop = os.environ.get("INTEL_EXT_DEVELOP") == "1"
        sanitize = develop and os.environ.get("INTEL_EXT_SANITIZE") == "1"
        if develop:
            # Kept, so that builds are incremental; pip's own tools move on every build.
            tree = ROOT / "build" / ("sanitize/cmake" if sanitize else "develop")
        else:
            tree = Path(self.build_temp).resolve() / "cmake"
            shutil.rmtree(tree, ignore_errors=True)
        settings: dict[str, object] = {
            "INTEL_EXT_TORCH_DIR": torch_folder,
            "INTEL_EXT_DEVELOP": "ON" if develop else "OFF",
        }
        python = {"INTEL_EXT_PYTHON": "ON", "Python_EXECUTABLE": sys.executable}
        edited = develop and not sanitize and not os.environ.get("CI")
        kind = {"INTEL_EXT_UNITY": not edited, "INTEL_EXT_SANITIZE": sanitize}
        cmake(ROOT, tree, settings | python | kind, package)
        no_cuda = build_cuda(tree / "cuda", settings, package)
        (package / "_build_info.py").write_text(f"TORCH = {torch_version!r}\nCUDA = {no_cuda!r}\n")


if not sys.platform.startswith("linux"):
    raise stop(f"this runs on Linux only, and this system is {sys.platform}.")
# A wheel to hand out says which torch it is for, as its version's local part.
named = {}
if os.environ.get("INTEL_EXT_NAME_TORCH") == "1":
    named = {"egg_info": {"tag_build": f"+torch{find_torch()[1].partition('+')[0]}"}}
setup(
    ext_modules=[Extension("intel_ext._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    options=named,
)
