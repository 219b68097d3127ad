"""Loads the compiled library, once it is known to match the torch that is installed."""

import importlib
import shlex
import sys


def _reinstall(source: str) -> str:
    pip = f"{shlex.quote(sys.executable)} -m pip"
    return f"{pip} install --force-reinstall --no-deps --no-cache-dir {source}"


def _load() -> None:
    try:
        import torch
    except ModuleNotFoundError as error:
        raise ImportError("intel_ext needs torch: install it, then reinstall intel-ext") from error
    try:
        build = importlib.import_module("._build_info", __package__)
    except ModuleNotFoundError:
        raise ImportError(
            f"this copy of intel_ext, in {__file__.rpartition('/')[0]}, has not been built. "
            "Run `make build` in its checkout, or leave that folder to import an installed copy."
        ) from None

    mend = f"To rebuild it, run this in intel-ext's source folder:\n    {_reinstall('.')}"
    # Libtorch's ABI changes between releases, and a mismatch can crash the process while loading.
    # The CPU and CUDA builds of one release share it.
    if str(torch.__version__).partition("+")[0] != build.TORCH.partition("+")[0]:
        raise ImportError(
            f"intel_ext was built for torch {build.TORCH}, but torch {torch.__version__} is "
            f"installed. {mend}"
        )
    try:
        native = importlib.import_module("._C", __package__)
    except ImportError as error:
        raise ImportError(f"intel_ext's library did not load ({error}). {mend}") from error
    try:
        native.active_target()
    except ValueError as error:
        raise ImportError(str(error)) from None


_load()
