"""Keeps quantized layers out of Hugging Face's folders, which load them as random weights.

Pickled models name `refuse`, which must stay where it is.
"""

import inspect
from typing import NoReturn

from torch import nn

_SAVE = "save_pretrained"


def refuse(*args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(
        "a quantized model cannot be written by save_pretrained or push_to_hub, since it would be "
        "read back with random weights: use intel_ext.quantization.save(model, path)"
    )


def block_saving(module: nn.Module) -> None:
    """Hides the methods that write such a folder, on this instance and its copies."""
    # sentence-transformers does the work in a `save` beside it. Any other `save` may be sound.
    owners = [cls for cls in type(module).__mro__ if _SAVE in vars(cls)]
    names = [name for name in (_SAVE, "push_to_hub") if owners and hasattr(type(module), name)]
    names += ["save" for cls in owners if "save" in vars(cls)]
    vars(module).update(dict.fromkeys(names, refuse))


def refuse_if_saving() -> None:
    """For a parent that `block_saving` never saw, as when only a part of it was quantized.

    A layer does not know its parents, but one that is saving is among its callers.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == _SAVE and isinstance(frame.f_locals.get("self"), nn.Module):
            refuse()
        frame = frame.f_back
