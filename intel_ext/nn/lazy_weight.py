"""What code gets that reads a quantized layer's `weight`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

# Methods of a tensor that reach its memory without the dispatcher.
_WRITERS = ("__setitem__", "apply_", "map_", "map2_")
_SHARERS = ("__dlpack__", "share_memory_", "storage")
_READERS = ("numpy", "tolist", "__array__", "__reduce_ex__", "__deepcopy__", "map_", "map2_")
_PRODUCTS = ("matmul", "__matmul__", "mm")
_TRANSPOSES = (Tensor.t, Tensor.T.__get__, Tensor.mT.__get__)  # type: ignore[attr-defined]
_NO_MEMORY = "a quantized layer's weight has no memory to share: clone() it"


class LazyWeight(Tensor):
    """A weight, or a view of one. It refuses writes, and its shape and dtype cost nothing."""

    _compute: Callable[[], Tensor]
    owner: Any  # unless it is a view
    turned: Any = None  # the layer, if it is the transpose of its weight

    @staticmethod
    def __new__(
        cls: Any,
        compute: Callable[[], Tensor],
        like: Tensor,
        device: torch.device,
        owner: Any = None,
    ) -> "LazyWeight":
        self: LazyWeight = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=device
        )
        self._compute, self.owner = compute, owner
        # `to_dlpack` and `other.data = weight` ask no Python code, and would get a null pointer.
        if forbid := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
            forbid(torch._C._storage_address(self), _NO_MEMORY)  # type: ignore[attr-defined]
        else:  # an older torch
            torch._C._set_throw_on_mutable_data_ptr(self)
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._compute())

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        padded: Any = *args, None, None, None
        first, second, bias = padded[:3]
        if not kwargs and type(second) is cls and type(first) is not cls:
            owner = (
                second.owner if func is F.linear else second.turned if name in _PRODUCTS else None
            )
            if owner is not None and owner._serves_as_linear and (bias is None or bias.dim() == 1):
                return owner._product(first, bias)
        if func in _TRANSPOSES and first.owner is not None and first.dim() == 2:
            like = torch.empty(first.shape, dtype=first.dtype, device="meta").t()
            turned = cls(lambda: first._compute().t(), like, first.device)
            turned.turned = first.owner
            return turned
        if type(args[0] if args else None) is cls:
            replaces = func == Tensor.data.__set__  # type: ignore[attr-defined]
            if replaces and isinstance(args[0].owner, nn.Embedding):  # as transformers resizes one
                return args[0].owner._round(args[1])  # type: ignore[operator]
            if name in _WRITERS or replaces:
                raise read_only()
            if name in _SHARERS:
                raise RuntimeError(_NO_MEMORY)
            if name == "data_ptr":  # as on the meta device, for code that looks for ties
                return 0
        if name in _READERS:
            args = tuple(a._compute() if type(a) is cls else a for a in args)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        if name in ("numpy", "__array__") and not result.flags.owndata:
            result.flags.writeable = False
        return result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for index, argument in enumerate(func._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                written = args[index] if index < len(args) else (kwargs or {}).get(argument.name)
                if any(type(leaf) is cls for leaf in tree_leaves(written)):
                    raise read_only()
        if func is torch.ops.aten.detach.default:  # also `.data`
            return cls(args[0]._compute, args[0], args[0].device, args[0].owner)
        computed: list[Tensor] = []

        def compute(lazy: LazyWeight) -> Tensor:
            computed.append(lazy._compute())
            return computed[-1]

        # The schema cannot tell: `reshape` and `to` give a view only at times.
        def guarded(result: Tensor) -> Tensor:
            if not any(torch._C._is_alias_of(result, weight) for weight in computed):  # type: ignore[attr-defined]
                return result
            if func._schema.is_mutable:  # `set_`
                raise read_only()
            return cls(lambda: result, result, result.device)

        args, kwargs = tree_map_only(cls, compute, (args, kwargs))
        return tree_map_only(Tensor, guarded, func(*args, **kwargs or {}))


def read_only() -> RuntimeError:
    return RuntimeError(
        "a quantized layer's weight cannot be written to: edit the float model, and quantize it"
    )
