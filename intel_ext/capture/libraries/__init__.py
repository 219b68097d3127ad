"""What the tracer is told about the libraries that models are written with.

Each model is of one object or function of its library, so other code is traced as without it.
"""

import functools
import importlib
import sys
from contextlib import suppress

from ..tracer.interfaces import Interfaces
from . import multi_head_attention

# Our file for each library, and the module of it that any of its models has loaded.
_LIBRARIES = {
    "transformers": "transformers.modeling_utils",
    "diffusers": "diffusers.models.modeling_utils",
}


@functools.cache
def _interfaces_of(*libraries: str) -> Interfaces:
    found = multi_head_attention.INTERFACES
    for library in libraries:
        with suppress(ImportError):  # an older release
            found |= importlib.import_module(f".{library}", __name__).INTERFACES
    return found


def loaded_interfaces() -> Interfaces:
    """Loads no library."""
    return _interfaces_of(*(name for name, sign in _LIBRARIES.items() if sign in sys.modules))
