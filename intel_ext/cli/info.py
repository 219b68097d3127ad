"""Print the CPU, the kernel targets, torch and the build."""

import argparse
import importlib
import json
import platform
from pathlib import Path
from typing import Any

import torch

from .. import _C
from .._version import __version__


def cpu_name() -> str:
    fields: dict[str, str] = {}
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        key, _, value = line.partition(":")
        fields.setdefault(key.strip(), value.strip())
    name = fields.get("model name", platform.machine())
    if "cpu family" in fields:
        name += f" (family {fields['cpu family']}, model {fields.get('model')})"
    return name


def _routes(kind: str, unbuilt: str | None) -> str:
    """The route on this kind of device, or on each one if they differ."""
    fused = torch._C._dispatch_has_kernel_for_dispatch_key(
        "mkldnn::_linear_pointwise", kind.upper()
    )

    def route(failure: str) -> str:
        name = _C.device_route(torch.device(kind), torch.float32, not failure, fused)
        return f"route {name}" + (f" (our kernels: {failure})" if failure else "")

    failure = unbuilt or _C.load_device_library(torch.device(kind))
    count = torch.get_device_module(kind).device_count()
    obstacles = [failure or _C.device_obstacle(torch.device(kind, i)) for i in range(count)]
    if len(set(obstacles)) <= 1:
        return f"{count} devices, {route(obstacles[0] if obstacles else failure)}"
    return f"{count} devices, " + "; ".join(
        f"{kind}:{i} {route(obstacle)}" for i, obstacle in enumerate(obstacles)
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none but --json."""


def facts() -> dict[str, Any]:
    build = importlib.import_module("intel_ext._build_info")
    targets = {name: runs for name, runs in _C.targets().items() if name != "wide"}
    return {
        "intel_ext": __version__,
        "cpu": cpu_name(),
        "threads": torch.get_num_threads(),
        "target": _C.active_target(),
        "targets_supported": [name for name, runs in targets.items() if runs],
        "targets_built": list(targets),
        "vnni": _C.active_target() != "portable" and _C.has_vnni("512" in _C.active_target()),
        "amx": _C.has_amx(torch.bfloat16),
        "cuda": _routes("cuda", build.CUDA),
        "xpu": _routes("xpu", "there are none"),
        "torch": str(torch.__version__),
        "built_for_torch": build.TORCH,
        "compiler": _C.COMPILER,
        "python": platform.python_version(),
        "location": str(Path(__file__).parents[1]),
    }


def run(options: argparse.Namespace) -> None:
    if options.json:
        print(json.dumps(facts(), indent=2))
        return
    for key, value in facts().items():
        label = key if key == "intel_ext" else key.replace("_", " ")
        print(f"{label:19}{', '.join(value) if isinstance(value, list) else value}")
