"""Classes that are both one of ours and the float module's, so that `isinstance` holds as before.

Pickled models name `derive`, which must stay where it is.
"""

import abc
import copyreg
import weakref
from typing import Any

from torch import nn

_made: "weakref.WeakValueDictionary[Any, type]" = weakref.WeakValueDictionary()


class _Derived(abc.ABCMeta):
    _origin: tuple[Any, ...]


def can_derive_from(cls: type) -> bool:
    return type(cls) in (type, abc.ABCMeta)


def derive(ours: type, theirs: type, keeps_forward: bool = False) -> Any:
    """With `keeps_forward`, `theirs` is an `nn.Linear` whose `super().forward` then runs ours."""
    key = ours, theirs, keeps_forward
    if (cls := _made.get(key)) is None:
        bases = (theirs, derive(ours, nn.Linear)) if keeps_forward else (ours, theirs)
        members = {"__module__": __name__, "_origin": key}
        cls = _made[key] = _Derived(f"Quantized{theirs.__name__}", bases, members)
    return cls


copyreg.pickle(_Derived, lambda cls: (derive, cls._origin))
