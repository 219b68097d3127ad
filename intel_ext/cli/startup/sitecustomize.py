"""Prepares each Python that starts under `intel-ext run`, the script's own children included.

Python runs this file by itself, so the script is started as it would be by hand. Torch is not
imported before the script asks for it, except with --auto-ipex.
"""

import importlib.util
import io
import json
import os
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


class _InstallOnImport(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "intel_extension_for_pytorch":
            return None
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules[module.__name__]
        importlib.import_module("intel_ext.compat").install()
        importlib.import_module(module.__name__)


def _run_shadowed_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    spec = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != here])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def _apply_settings() -> None:
    """They are for the script's process: not for torchrun above it, nor for its children."""
    settings = json.loads(os.environ.get("INTEL_EXT_RUN", "{}"))
    if settings.get("ranks"):
        if "LOCAL_RANK" not in os.environ:
            return
        cpus, threads = settings["ranks"][int(os.environ["LOCAL_RANK"])]
        os.sched_setaffinity(0, cpus)
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
    os.environ.pop("INTEL_EXT_RUN", None)
    if automatic := settings.get("automatic"):
        importlib.import_module("intel_ext.compat.automatic").optimize_on_first_call(**automatic)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _InstallOnImport())
    # It keeps the log up to date. Unbuffered, Python drops the rest of a write that a signal cuts.
    if "INTEL_EXT_LOGGED" in os.environ and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    _run_shadowed_sitecustomize()
    _apply_settings()
