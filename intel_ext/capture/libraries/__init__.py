"""What the tracer is told about the libraries that models are written with.

Each model is of one object or function of its library, so other code is traced as without it.
"""

import dataclasses
import functools
import sys

from ... import _C
from ..tracer.interfaces import Interfaces


@functools.cache
def _of_transformers() -> Interfaces:
    try:
        from . import transformers
    except ImportError:  # a release before 5
        return Interfaces()
    _C.HANDED_ON.update(transformers.INTERFACES.handed_on)  # for `_C.signature`
    return transformers.INTERFACES


def loaded_interfaces() -> Interfaces:
    """Imports no library."""
    found = _of_transformers() if "transformers.modeling_utils" in sys.modules else Interfaces()
    if base := getattr(sys.modules.get("diffusers.utils.outputs"), "BaseOutput", None):
        found = dataclasses.replace(found, records=(*found.records, base))
    return found
