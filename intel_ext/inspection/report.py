"""What `explain` returns, and how it prints."""

from collections import defaultdict
from dataclasses import dataclass, fields
from math import hypot
from typing import Any

from ..nn.fused import FusedLayer


@dataclass(frozen=True)
class FusedGroup:
    """A convolution, a linear layer or a norm in training mode, and the steps inside it."""

    name: str  # of the layer, as in `named_modules`
    steps: tuple[str, ...]  # such as ("conv2d", "batch_norm", "add", "relu")
    layers: tuple[str, ...]  # the modules that those steps came from
    module: FusedLayer | None  # None for a norm or a quantized layer, and in a TorchScript graph
    kernel: str  # "intel_ext", "onednn" or "stock", each with our epilogue; or "twin"
    bytes_added: int
    seconds: float | None = None  # for one call of the model
    # How our kernel made its sums in that call: "direct", "winograd", "int16" or "int16 winograd".
    method: str | None = None


@dataclass(frozen=True)
class Left:
    """A module that runs as it did before."""

    name: str
    type: str
    reason: str


@dataclass(frozen=True)
class Quantized:
    """A quantized layer. Its errors are RMS, relative to the exact values'."""

    name: str
    scheme: str  # such as "static int8" or "int4 weight"
    weight_error: float
    input_error: float | None  # of its result, from rounding its input; None unless it was called


@dataclass(frozen=True)
class Report:
    """What `optimize` made of a model. The measurements are None unless inputs were given.

    Stock's are None too for a script module that was traced or saved with our ops in it.
    """

    model: str
    optimized: bool
    isa: str
    dtype: str | None
    fused: tuple[FusedGroup, ...]
    left: tuple[Left, ...]  # layers on stock ops
    untraced: tuple[Left, ...]  # blocks whose own code runs as it is; their children may be fused
    bytes_added: int  # by the packed weights that are held now
    seconds: float | None = None
    stock_seconds: float | None = None
    difference: float | None = None  # the largest error, relative to stock's largest output
    quantized: tuple[Quantized, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Everything but the module instances, ready for `json.dumps`."""

        def plain(value: Any) -> Any:
            if isinstance(value, tuple):
                return list(map(plain, value))
            if isinstance(value, Report | FusedGroup | Left | Quantized):
                return {f.name: plain(getattr(value, f.name)) for f in fields(value)}
            return type(value).__name__ if isinstance(value, FusedLayer) else value

        result: dict[str, Any] = plain(self)
        return result

    def __str__(self) -> str:
        if not self.optimized and not self.fused:
            return f"{self.model} is not optimized: use the model that optimize() returns."
        lines = [
            f"{self.model}: {len(self.fused)} fused groups, {len(self.left)} layers left",
            f"Instruction set {self.isa}, computing in {self.dtype or 'the dtype of the weights'}",
            f"Memory added: {self.bytes_added / 1e6:.1f} MB (weights are packed on first use)",
        ]
        if self.seconds is not None and self.stock_seconds is not None:
            lines.append(
                f"One call: {self.seconds * 1e3:.2f} ms, stock {self.stock_seconds * 1e3:.2f} ms"
            )
        elif self.seconds is not None:
            lines.append(f"One call: {self.seconds * 1e3:.2f} ms; it has no stock graph to compare")
        if self.difference is not None:
            lines.append(f"Difference from stock: {self.difference:.1e} of its largest output")
        if self.fused:
            lines += ["", "Fused", *_table([_row(group) for group in self.fused])]
        if self.quantized:
            worst = sorted(self.quantized, key=lambda q: -hypot(q.weight_error, q.input_error or 0))
            lines += ["", "Quantized, largest error first", *_table(list(map(_errors, worst)))]
        for title, entries in (("Left on stock ops", self.left), ("Not traced", self.untraced)):
            if entries:
                lines += ["", title, *_table(_summarize(entries))]
        return "\n".join(lines)

    __repr__ = __str__


def _row(group: FusedGroup) -> list[str]:
    time = [] if group.seconds is None else [f"{group.seconds * 1e3:8.3f} ms"]
    kind = type(group.module).__name__ if group.module else ""
    kernel = group.kernel + ("" if group.method in (None, "direct") else f", {group.method}")
    return [group.name or "(model)", kind, " + ".join(group.steps), kernel, *time]


def _errors(layer: Quantized) -> list[str]:
    input = "" if layer.input_error is None else f"input {layer.input_error:.2%}"
    return [layer.name or "(model)", layer.scheme, f"weight {layer.weight_error:.2%}", input]


def _summarize(entries: tuple[Left, ...]) -> list[list[str]]:
    """One row for each type and reason."""
    names = defaultdict(list)
    for entry in entries:
        names[entry.type, entry.reason].append(entry.name or "(model)")
    return [
        [first + (f" and {len(rest)} more" if rest else ""), *key]
        for key, (first, *rest) in names.items()
    ]


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]
