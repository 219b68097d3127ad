"""The stand-ins for values that are known only when the block runs.

Each class lists what may be done to it. Anything else declines.
"""

import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from ...fusion.facts import facts
from ...fusion.vocabulary import unpack
from ..effects import Effects
from . import bytecode, stock
from .decline import Decline
from .examples import MISSING
from .recording import Computed, Recording, Value, computed_of, is_value

# What a value formats as: a character from Unicode's private area.
PLACEHOLDER_TEXT = "\ue000"

# What a trace without examples takes a tensor for, likeliest first.
_RANKS = (4, 3, 2, 5)
_ASSUMED = [torch.empty([1] * rank, dtype=torch.float32, device="cpu") for rank in _RANKS]

_KIND_ATTRIBUTES = {
    *("dtype", "device", "ndim", "layout", "itemsize", "is_cpu", "is_cuda", "is_xpu", "is_mps"),
    *("is_meta", "is_sparse", "is_quantized", "is_nested"),
}
_KIND_METHODS = {"dim", "ndimension", "is_floating_point", "is_complex", "element_size", "type"}
_TENSOR_ATTRIBUTES = {"T", "mT"}


def _recording(value: object) -> Recording:
    return computed_of(value).recording


class _Computed(Value):
    __slots__ = ()
    noun = "a computed value"

    def __getattribute__(self, name: str) -> Any:
        raise Decline(f"reads `.{name}` of {type(self).noun}")

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise Decline(f"sets `.{name}` of {type(self).noun}")

    __delattr__ = __setattr__

    def __format__(self, spec: str = "") -> str:
        _recording(self).state.unexplained_texts += 1
        return PLACEHOLDER_TEXT

    __str__ = __repr__ = __format__

    def _needs_contents(self, *args: object) -> NoReturn:
        raise Decline(f"needs the contents of {type(self).noun}")

    __int__ = __float__ = __index__ = __round__ = __bool__ = __hash__ = _needs_contents
    __contains__ = __len__ = __call__ = _needs_contents

    def __iter__(self) -> Iterator[Any]:
        """Unpacking says how many there are, and raises by itself if there are not."""
        if (count := bytecode.unpack_count(sys._getframe(1))) is None:
            if type(self) not in (Shape, Tensors):
                raise Decline(f"loops over or star-unpacks {type(self).noun}")
            return iter([self[index] for index in range(len(self))])  # type: ignore[index]
        cls = {Shape: Shape, Unknown: Unknown}.get(type(self), Tensors)
        items = _record_as(cls, unpack, self, count)
        return iter([items[index] for index in range(count)])


class Tensor(_Computed):
    __slots__ = ()
    noun = "a tensor"

    def __getattribute__(self, name: str) -> Any:
        if name in _KIND_ATTRIBUTES:
            return ask_kind(self, operator.attrgetter(name), name)
        if name == "shape":
            return _record_as(Shape, getattr, self, name, rank=computed_of(self).rank)
        if name in _TENSOR_ATTRIBUTES:
            return _record_as(Tensor, getattr, self, name)
        return _method_of(self, name)

    def __bool__(self) -> bool:  # type: ignore[override]
        return bool(_recording(self).ask(self, bool, (False, True)))

    def __getitem__(self, index: object) -> Any:
        item = _operate("getitem", self, index)
        computed_of(item).has_fixed_kind &= type(index) is not Tensors  # each takes an axis
        return item

    def __setitem__(self, index: object, value: object) -> None:
        _operate("setitem", self, index, value)


class Size(_Computed):
    """A size, or another number that may differ from call to call."""

    __slots__ = ()
    noun = "a size"

    def __init__(self, computed: Computed) -> None:
        Value.__init__(self, computed)
        computed.is_number = True

    def __bool__(self) -> bool:  # type: ignore[override]
        target = computed_of(self).node.target
        is_rare = target in (operator.eq, operator.lt, operator.le, operator.mod)
        return bool(_recording(self).ask(self, bool, (not is_rare, is_rare)))


class Shape(_Computed):
    """A tuple of sizes."""

    __slots__ = ()
    noun = "a shape"

    def __getattribute__(self, name: str) -> Any:
        if name != "numel":
            return _Computed.__getattribute__(self, name)
        return Method(lambda: _record_as(Size, name, self))

    def __len__(self) -> int:  # type: ignore[override]
        rank = computed_of(self).rank
        return _recording(self).ask(self, len, _RANKS, of_kind=True) if rank is None else rank

    def __bool__(self) -> bool:  # type: ignore[override]
        return len(self) > 0

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not slice:
            return _record_as(Size, operator.getitem, self, index)
        is_fixed = not any(map(is_value, (index.start, index.stop, index.step)))
        whole = computed_of(self).rank
        rank = len(range(whole)[index]) if is_fixed and whole is not None else None
        part = _record_as(Shape, operator.getitem, self, index, rank=rank)
        computed_of(part).has_fixed_kind &= is_fixed
        return part


class Tensors(_Computed):
    """A tuple of tensors, whose length may differ from call to call."""

    __slots__ = ()
    noun = "a tuple of tensors"

    def __getattribute__(self, name: str) -> Any:
        if name in ("values", "indices") and hasattr(
            _recording(self).example_of(computed_of(self)), name
        ):
            return _record_as(Tensor, getattr, self, name)
        return _Computed.__getattribute__(self, name)

    def __len__(self) -> int:  # type: ignore[override]
        length: int = _recording(self).ask(self, len, (2, 3, 4))
        return length

    def __getitem__(self, index: object) -> Any:
        cls = Tensors if type(index) is slice else Tensor
        item = _record_as(cls, operator.getitem, self, index)
        computed_of(item).has_fixed_kind &= not is_value(index)  # they may be of several kinds
        return item


class Unknown(_Computed):
    """It may be passed on and operated on, as the block will do. It answers no question."""

    __slots__ = ()
    noun = "the result of an untraced child"

    def __getattribute__(self, name: str) -> Any:
        recording = _recording(self)
        if name in bytecode.UNKNOWNS_ATTRIBUTES:
            _note_hidden(recording, name)
            return _record_as(Unknown, getattr, self, name)
        # Only a call shows that it is a method: a record's `mean`, or a device's `index`, is none.
        method, is_uncalled = _method_of(self, name), True
        recording.state.uncalled_methods += 1

        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_uncalled
            recording.state.uncalled_methods -= is_uncalled
            is_uncalled = False
            return method(*args, **kwargs)

        return Method(call)

    def __getitem__(self, index: object) -> Any:
        item = _record_as(Unknown, operator.getitem, self, index)
        # Ops give tensors.
        is_size = computed_of(self).node.args[1:] == ("shape",)
        return may_be_none(item) if _recording(self).state.untraced_calls and not is_size else item

    def __setitem__(self, index: object, value: object) -> None:
        _record_as(Unknown, operator.setitem, self, index, value)


class Method:
    """A bound method of a computed value, which can only be called."""

    def __init__(self, call: Callable[..., Any]) -> None:
        object.__setattr__(self, "_call", call)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return object.__getattribute__(self, "_call")(*args, **kwargs)

    def _only_called(self, *args: object) -> NoReturn:
        raise Decline("uses a method of a computed value without calling it")

    __getattribute__ = __setattr__ = __eq__ = __hash__ = __repr__ = __bool__ = _only_called


def may_be_none(value: Unknown) -> Unknown:
    facts(computed_of(value).node).may_be_none = True
    _recording(value).state.may_be_none += 1
    return value


def _note_hidden(recording: Recording, name: str) -> None:
    """Of an attribute or a call whose result gets a stand-in: `is` would miss a bool or a dtype."""
    is_constant = name in ("dtype", "result_type", "item", "equal", "allclose")
    recording.state.has_hidden_constants |= is_constant or name.startswith(("is_", "has_"))


def ask_kind(tensor: Value, question: Callable[[Any], Any], attribute: str | None = None) -> Any:
    """Without an example, a dtype or a device may still be passed on."""
    computed = computed_of(tensor)
    if attribute == "ndim" and computed.rank is not None:
        return computed.rank
    if attribute == "ndim" and not computed.has_fixed_kind:
        # A check on the tensor itself would keep the steps that read it out of its layer's group.
        rank = _record_as(Size, getattr, tensor, attribute)
        return computed.recording.ask(rank, int, _RANKS)
    if attribute in ("dtype", "device") and computed.example is None:
        _note_hidden(computed.recording, attribute)
        return _record_as(Unknown, getattr, tensor, attribute)
    guesses = list(dict.fromkeys(map(question, _ASSUMED)))
    return _recording(tensor).ask(tensor, question, guesses, of_kind=True)


def _method_of(value: Value, name: str) -> Any:
    if name.startswith("_") or name in ("values", "indices") or not stock.is_method(name):
        return _Computed.__getattribute__(value, name)  # type: ignore[arg-type]
    return Method(lambda *args, **kwargs: call_method(value, name, *args, **kwargs))


def call_method(value: Value, name: str, /, *args: Any, **kwargs: Any) -> Any:
    recording = _recording(value)
    stock.guard_method(recording, name)
    if type(value) is Unknown:
        # It may be no tensor, so nothing is known of the call. Nothing before it can be taken back.
        _note_hidden(recording, name)
        result = Unknown(recording.record(name, (value, *args), kwargs, Effects()))
        return may_be_none(result) if name in ("sort", "copy", "get") else result
    if name in _KIND_METHODS and not args and not kwargs:
        is_rank = name in ("dim", "ndimension")
        return ask_kind(value, operator.methodcaller(name), "ndim" if is_rank else None)
    if name in ("size", "stride") and not args and not kwargs:
        return _record_as(Shape, name, value, rank=computed_of(value).rank)
    if name in ("size", "stride", "numel", "item"):
        _note_hidden(recording, name)
        return Size(recording.record(name, (value, *args), kwargs))
    if name == "is_contiguous":
        return _truth(recording.record(name, (value, *args), kwargs))
    return call_op(recording, name, value, *args, **kwargs)


def call_op(recording: Recording, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For one of torch's functions, or a method by its name."""
    computed = recording.record(op, args, kwargs)
    if computed.gives_tensor:
        return Tensor(computed)
    example, name = recording.example_of(computed), getattr(op, "__name__", op)
    if example is MISSING:
        _note_hidden(recording, name)
        return Unknown(computed)
    items = example if isinstance(example, tuple | list) else [example]
    if not all(type(item) in (torch.Tensor, nn.Parameter) for item in items):
        raise Decline(f"calls `{name}`, which gives no tensor")
    computed.gives_tensor = items is not example
    return Tensor(computed) if computed.gives_tensor else Tensors(computed)


def _record_as(cls: Any, target: Any, *args: Any, rank: int | None = None) -> Any:
    first = next(filter(is_value, args))
    computed = _recording(first).record(target, args, {})
    computed.gives_tensor, computed.rank = cls is Tensor, rank
    computed.is_outside &= cls not in (Size, Shape)
    return cls(computed)


def compute(function: Callable[..., Any], *args: Any) -> Any:
    """One of Python's functions of numbers, such as `max` or `math.ceil`."""
    classes = set(map(type, args))
    if Unknown in classes or (Tensor in classes and function in (max, min)):
        return _record_as(Unknown, function, *args)
    if Tensor in classes and function in (abs, pow):
        return _operate(function.__name__, *args)
    if function is divmod:
        return args[0] // args[1], args[0] % args[1]
    if function.__name__ in ("isnan", "isinf", "isfinite", "isclose"):
        return _truth(computed_of(_record_as(Size, function, *args)))
    if function.__name__ in ("modf", "frexp") or not classes <= {Tensor, Size, Shape, int, float}:
        raise Decline(f"calls `{function.__name__}` on a computed value")
    return _record_as(Size, function, *args)


def _truth(computed: Computed) -> Any:
    """A real bool, behind a check. Under `torch.jit.trace` sizes are tensors, and so are these."""
    computed.gives_tensor = False
    return Size(computed) if computed.recording.is_jit_trace else bool(Size(computed))


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_NUMBERS = (bool, int, float, complex, Size)


def _operate(name: str, *operands: Any) -> Any:
    function, classes = getattr(operator, f"__{name}__"), [type(o) for o in operands]
    recording = _recording(next(filter(is_value, operands)))
    if name == "getitem" or name == "setitem" or Tensor in classes or Unknown in classes:
        stock.guard_method(recording, f"__{name}__")
        if name in _COMPARISONS and not all(c in (Tensor, Unknown, *_NUMBERS) for c in classes):
            if Unknown in classes:
                raise Decline("compares the result of an untraced child")
            raise Decline("compares a tensor with what is no number")
        is_known = name == "getitem" or Unknown not in classes
        result = _record_as(Tensor if is_known else Unknown, function, *operands)
        return may_be_none(result) if name in _COMPARISONS and not is_known else result
    if name in _COMPARISONS:
        return _truth(recording.record(function, operands, {}))
    if all(cls in _NUMBERS for cls in classes):
        return _record_as(Size, function, *operands)
    parts = [o for o in operands if type(o) is not Shape]
    are_sizes = all(
        type(o) in (tuple, torch.Size) and {*map(type, o)} <= {int, Size} for o in parts
    )
    if name in ("add", "iadd") and are_sizes:
        return _record_as(Shape, operator.add, *operands)
    return NotImplemented


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if reflected and type(operands[1]) is list:
            return NotImplemented  # so that `+=` extends the list itself
        if reflected and type(operands[0]) is Tensor:
            stock.guard_method(_recording(operands[0]), f"__r{name}__")
        return _operate(name, *(operands[::-1] if reflected else operands))

    return method


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():  # noqa: SIM905
    setattr(_Computed, f"__{_name}__", _operator(_name))
    setattr(_Computed, f"__r{_name}__", _operator(_name, reflected=True))
    setattr(_Computed, f"__i{_name}__", _operator(f"i{_name}"))
for _name in (*_COMPARISONS, "neg", "pos", "invert", "abs"):
    setattr(_Computed, f"__{_name}__", _operator(_name))
