"""Where the pickle of a prepared model looks for its state's class."""

from ..quantization.preparation import _Prepared

__all__ = ["_Prepared"]
