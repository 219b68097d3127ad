"""Makes `intel_extension_for_pytorch` another name for this package."""

import importlib
import importlib.util
import sys
import warnings
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType, ModuleType
from typing import Any

from ..optimize.torchscript import enable_onednn_fusion

_OLD = "intel_extension_for_pytorch"
_OURS = __name__.partition(".")[0]


def _our_name(name: str) -> str:
    return _OURS + name.removeprefix(_OLD)


class _Alias(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != _OLD:
            return None
        parent, _, child = _our_name(name).rpartition(".")
        if parent and callable(vars(sys.modules[parent]).get(child)):
            # Importing it would bind the module where the function `optimize`, say, is now.
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        if (ours := importlib.util.find_spec(_our_name(name))) is None:
            return None
        is_package = ours.submodule_search_locations is not None
        return ModuleSpec(name, self, origin=ours.origin, is_package=is_package)

    def get_code(self, name: str) -> CodeType | None:
        """For `python -m`."""
        loader: Any = getattr(importlib.util.find_spec(_our_name(name)), "loader", None)
        code: CodeType | None = loader.get_code(_our_name(name))
        return code

    def exec_module(self, module: ModuleType) -> None:
        # An import gives whatever it then finds in `sys.modules`, so no file is run twice.
        sys.modules[module.__name__] = importlib.import_module(_our_name(module.__name__))
        if module.__name__ == _OLD:
            enable_onednn_fusion(True)  # as importing IPEX did


def _register_backend() -> None:
    from importlib.metadata import entry_points

    declared = entry_points(group="torch_dynamo_backends", name="ipex")
    if {point.module for point in declared} == {f"{_OURS}.backend"}:
        return  # which spares the seconds that importing Dynamo takes
    from torch._dynamo import register_backend

    from ..backend import intel_ext

    register_backend(intel_ext, name="ipex")


def install() -> None:
    """Makes `import intel_extension_for_pytorch` give intel_ext, and its submodules ours.

    It lasts for this process, and writes nothing to disk.
    """
    if any(isinstance(finder, _Alias) for finder in sys.meta_path):
        return
    if _OLD in sys.modules:
        raise RuntimeError(
            f"compat.install: Intel's own {_OLD} has been imported already. "
            f"Call install() before that import, or remove it: pip uninstall {_OLD}"
        )
    if (real := PathFinder.find_spec(_OLD)) and real.origin:
        warnings.warn(
            f"Intel's own {_OLD} is installed, at {real.origin}. This process gets intel_ext "
            f"under that name instead. To remove Intel's: pip uninstall {_OLD}",
            stacklevel=2,
        )
    _register_backend()
    sys.meta_path.insert(0, _Alias())
