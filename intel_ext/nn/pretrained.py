"""Keeps quantized layers out of those folders of Hugging Face's that would load random weights.

Pickled models name `refuse`, which must stay where it is.
"""

import inspect
from typing import NoReturn

from torch import nn

_SAVE = "save_pretrained"


def refuse(*args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(
        "a quantized model cannot be written by save_pretrained or push_to_hub here, since it "
        "would be read back with random weights: use intel_ext.quantization.save(model, path)"
    )


def saves_itself(module: nn.Module) -> bool:
    """Whether it is a model of transformers that has our quantizer."""
    return getattr(vars(module).get("hf_quantizer"), "is_intel_exts", False)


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
        saver = frame.f_locals.get("self") if frame.f_code.co_name == _SAVE else None
        if isinstance(saver, nn.Module):
            if saves_itself(saver) or hasattr(saver, "peft_config"):  # which saves only adapters
                return
            refuse()
        frame = frame.f_back
