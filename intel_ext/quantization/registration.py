"""Registers our quantizers with transformers 5, whichever of us is imported first."""

import functools
import importlib
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_REGISTRY = "transformers.quantizers.auto"


def quantizers() -> Any:
    """Our module of them, if transformers' registry has been loaded."""
    if _REGISTRY not in sys.modules or sys.modules["transformers"].__version__.startswith("4."):
        return None
    return importlib.import_module(".quantizers", __package__)


def _run_then_register(run: Any, module: ModuleType) -> None:
    run(module)
    quantizers()


class _Watcher(MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _REGISTRY else None
        if spec is not None and (loader := spec.loader) is not None:
            vars(loader)["exec_module"] = functools.partial(_run_then_register, loader.exec_module)
        return spec


def register() -> None:
    """Imports nothing of transformers, which takes seconds."""
    if _REGISTRY in sys.modules:
        quantizers()
    else:
        sys.meta_path.insert(0, _Watcher())
