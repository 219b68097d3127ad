"""`x[...]`, of tensors, and of shapes and tuples."""

from typing import Any

from .. import _C
from .overloads import calculate, call
from .values import Builder, Type, is_tensor, require, type_of


def _parts(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


def _ends(part: slice) -> tuple[Any, Any, Any]:
    ends = part.start, part.stop, 1 if part.step is None else part.step
    require(all(end is None or type_of(end) is Type.INT for end in ends))
    return ends


def _view(builder: Builder, tensor: Any, index: tuple[Any, ...]) -> Any:
    """The rank is not known, so the axes after an ellipsis are counted from the last."""
    takes_axis = [part is not None and part is not ... for part in index]
    require(sum(part is ... for part in index) <= 1)
    if any(part is ... for part in index) and any(takes_axis):
        builder.add("aten::size.int", [tensor, sum(takes_axis) - 1], Type.INT)  # it has that many
    view, axis, from_last = tensor, 0, False
    for place, part in enumerate(index):
        if from_last:
            axis = -sum(takes_axis[place:]) - (part is None)
        if part is ...:
            from_last = True
        elif part is None:
            view, axis = call(builder, "unsqueeze", view, axis), axis + 1
        elif isinstance(part, slice):
            view, axis = call(builder, "slice", view, axis, *_ends(part)), axis + 1
        else:
            view = call(builder, "select", view, axis, part)
    return call(builder, "alias", view) if view is tensor else view


def _gather(builder: Builder, tensor: Any, indexes: tuple[Any, ...]) -> Any:
    """None stands for a whole axis."""
    for index in filter(None, indexes):  # one without axes would select, and give a view
        (rank,) = builder.add("aten::dim", [index], Type.INT)
        builder.check(calculate(builder, "aten::gt", rank, 0), True)
    (listed,) = builder.add(_C.pack_indexes_op(), indexes, Type.TENSORS)
    return builder.add("aten::index.Tensor", [tensor, listed], Type.TENSOR)[0]


def setitem(builder: Builder, tensor: Any, index: Any, value: Any) -> None:
    """Of a number. For a tensor, torch first drops leading axes of size 1."""
    require(is_tensor(tensor) and type_of(value) in (Type.INT, Type.FLOAT))
    call(builder, "fill_", _view(builder, tensor, _parts(index)), value)


def getitem(builder: Builder, sequence: Any, index: Any) -> Any:
    if is_tensor(sequence):
        parts = _parts(index)
        if any(map(is_tensor, parts)) and all(is_tensor(p) or p == slice(None) for p in parts):
            return _gather(builder, sequence, tuple(p if is_tensor(p) else None for p in parts))
        return _view(builder, sequence, parts)
    if type(sequence) is tuple:
        require(type(index) is int and -len(sequence) <= index < len(sequence))
        return sequence[index]
    kind = type_of(sequence)
    require(kind in (Type.SHAPE, Type.TENSORS))
    if isinstance(index, slice):
        require(index.step is None)
        return builder.add("aten::slice.t", [sequence, *_ends(index)], sequence.type)[0]
    require(type_of(index) is Type.INT)
    item = Type.INT if kind is Type.SHAPE else Type.TENSOR
    return builder.add("aten::__getitem__.t", [sequence, index], item)[0]
