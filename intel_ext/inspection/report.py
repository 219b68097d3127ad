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
    # "intel_ext", "onednn" or "stock", each with our epilogue; "twin", "torchscript" or "not known"
    kernel: str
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
class Work:
    """All the runs, in one call, of one op in like layers."""

    name: str  # of those layers, with `*` for each number
    what: str  # such as "conv2d + batch_norm + relu", "attention" or "cumsum"; or "Python"
    kernel: str  # "ours", perhaps with its method; "stock"; "stock, our epilogue"; or "Python"
    op: str | None  # as the profiler names it
    source: str | None  # the file and line of a stock op, or of what keeps a block in Python
    reason: str | None  # why it is in no program
    calls: int
    seconds: float


@dataclass(frozen=True)
class Advice:
    share: float  # of the call's time
    source: str | None
    cause: str
    remedy: str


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
    left: tuple[Left, ...]  # layers in no group, unless they were seen to run on our kernels
    untraced: tuple[Left, ...]  # blocks whose own code runs as it is; their children may be fused
    bytes_added: int  # by the packed weights that are held now
    seconds: float | None = None
    stock_seconds: float | None = None
    difference: float | None = None  # the largest error, relative to stock's largest output
    quantized: tuple[Quantized, ...] = ()
    work: tuple[Work, ...] = ()  # what really ran, the longest first
    advice: tuple[Advice, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Everything but the module instances, ready for `json.dumps`."""

        def plain(value: Any) -> Any:
            if isinstance(value, tuple):
                return list(map(plain, value))
            if isinstance(value, Report | FusedGroup | Left | Quantized | Work | Advice):
                return {f.name: plain(getattr(value, f.name)) for f in fields(value)}
            return type(value).__name__ if isinstance(value, FusedLayer) else value

        result: dict[str, Any] = plain(self)
        return result

    def __str__(self) -> str:
        if not self.optimized and not self.fused:
            return f"{self.model} is not optimized: use the model that optimize() returns."
        lines = [
            f"{self.model}: {len(self.fused)} fused groups, {len(self.untraced)} blocks not traced",
            f"Instruction set {self.isa}, computing in {self.dtype or 'the dtype of the weights'}",
            f"Memory added: {self.bytes_added / 1e6:.1f} MB (weights are packed on first use)",
        ]
        lines += sorted({f"Route: {g.kernel}" for g in self.fused if g.kernel.startswith("twin")})
        if self.seconds is not None and self.stock_seconds is not None:
            other = "layer by layer" if self.quantized else "stock"
            lines.append(
                f"One call: {self.seconds * 1e3:.2f} ms, {other} {self.stock_seconds * 1e3:.2f} ms"
            )
        elif self.seconds is not None:
            lines.append(f"One call: {self.seconds * 1e3:.2f} ms; it has no stock graph to compare")
        if self.difference is not None:
            other = "the same quantized layers, run one by one" if self.quantized else "stock"
            lines.append(f"Difference from {other}: {self.difference:.1e} of the largest output")
        worst = sorted(self.quantized, key=lambda q: -hypot(q.weight_error, q.input_error or 0))
        if self.work:
            lines += _section("Where the time goes", _work_rows(self.work), 14)
            lines += ["", "What would help"] * bool(self.advice)
            for advice in self.advice[:5]:
                where = f"{advice.source}: " if advice.source else ""
                lines += [
                    f"  {advice.share:4.0%}  {where}{advice.cause}",
                    f"        {advice.remedy}",
                ]
        else:
            lines += _section("Fused", _group_rows(self.fused), 12)
            lines += _section("In no group", _summarize(self.left), 6)
            lines += _section("Not traced", _summarize(self.untraced), 5)
        lines += _section("Quantized, largest error first", list(map(_errors, worst)), 4)
        return "\n".join(lines)

    __repr__ = __str__


def _section(title: str, rows: list[list[str]], most: int) -> list[str]:
    """At most `most` lines under the title."""
    shown = rows if len(rows) <= most else rows[: most - 1]
    more = [f"  and {len(rows) - len(shown)} more, which the report's fields have"]
    return ["", title, *table(shown), *more * (len(shown) < len(rows))] if rows else []


def _and_others(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")


def _work_rows(work: tuple[Work, ...]) -> list[list[str]]:
    """Parts under a hundredth are merged by what they do, whichever layers they are in."""
    total = sum(part.seconds for part in work)
    merged = defaultdict(list)
    for part in work:
        is_large = part.seconds >= total / 100 and part.kernel != "Python"
        merged[part.what, part.kernel, part.name if is_large else None].append(part)
    rows = []
    for parts in sorted(merged.values(), key=lambda parts: -sum(p.seconds for p in parts)):
        share, first = sum(part.seconds for part in parts) / total, parts[0]
        bar = "#" * round(20 * share) or "."
        kernel = "" if first.kernel == "Python" else first.kernel
        names = _and_others([*dict.fromkeys(part.name for part in parts)])
        calls = sum(part.calls for part in parts)
        rows.append([f"{share:4.0%}", bar, f"{calls:4} x {first.what}", kernel, names])
    return rows


def _group_rows(groups: tuple[FusedGroup, ...]) -> list[list[str]]:
    names = defaultdict(list)
    for group in groups:
        names[" + ".join(group.steps), group.kernel].append(group.name or "(model)")
    ranked = sorted(names.items(), key=lambda item: -len(item[1]))
    return [[_and_others(own), *key] for key, own in ranked]


def _errors(layer: Quantized) -> list[str]:
    input = "" if layer.input_error is None else f"input {layer.input_error:.2%}"
    return [layer.name or "(model)", layer.scheme, f"weight {layer.weight_error:.2%}", input]


def _summarize(entries: tuple[Left, ...]) -> list[list[str]]:
    """One row for each type and reason."""
    names = defaultdict(list)
    for entry in entries:
        names[entry.type, entry.reason].append(entry.name or "(model)")
    return [[_and_others(own), *key] for key, own in names.items()]


def table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]
