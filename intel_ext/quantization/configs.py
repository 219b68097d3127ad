"""The ways to quantize a model."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from ..ops.rounding import BLOCK_INPUTS


@dataclass(frozen=True, kw_only=True)
class Config:
    # Modules to leave in floats, with all below them: names as in `named_modules`, or patterns
    # with `*`.
    skip: Sequence[str] = ()

    def __post_init__(self) -> None:
        names = (self.skip,) if isinstance(self.skip, str) else self.skip
        if not isinstance(names, Sequence | set) or not all(isinstance(n, str) for n in names):
            raise TypeError(f"{self._name}: skip must be a list of names, but got {self.skip!r}")
        object.__setattr__(self, "skip", tuple(names))

    # With these two, it is a `quantization_config` to transformers.
    quant_method = "intel_ext"

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method, "config": self._name, **asdict(self)}

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _require(self, field: str, holds: bool, expected: str) -> None:
        if not holds:
            value = getattr(self, field)
            raise ValueError(f"{self._name}: {field} must be {expected}, but got {value!r}")


@dataclass(frozen=True)
class Dynamic(Config):
    """int8 linear layers. Each row of an input is rounded by its own range, on every call."""


@dataclass(frozen=True)
class Static(Config):
    """int8 convolutions and linear layers, whose inputs' ranges come from calibration.

    "minmax" takes the whole range that was seen. "histogram" gives up rare extremes where that
    lowers the mean squared error.
    """

    observer: Literal["histogram", "minmax"] = "histogram"

    def __post_init__(self) -> None:
        super().__post_init__()
        known = self.observer in ("histogram", "minmax")
        self._require("observer", known, "'histogram' or 'minmax'")


@dataclass(frozen=True)
class SmoothQuant(Config):
    """`Static("minmax")`, after moving the share `alpha` of the spread between a linear layer's
    input channels into its weight."""

    alpha: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        in_range = type(self.alpha) in (int, float) and 0 <= self.alpha <= 1
        self._require("alpha", in_range, "a number from 0 to 1")


@dataclass(frozen=True)
class WeightOnly(Config):
    """Linear layers with 8-bit or 4-bit weights, and large embeddings with 8-bit ones.

    `group_size` inputs share a scale, or all of an output's do if it is None. With `round_inputs`,
    inputs are rounded to twice `bits` for the product, which is faster. Each 32 have a scale.
    """

    bits: Literal[4, 8] = 8
    group_size: int | None = 32
    round_inputs: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        size = self.group_size
        fits = size is None or (type(size) is int and size > 0 and size % BLOCK_INPUTS == 0)
        self._require("bits", type(self.bits) is int and self.bits in (4, 8), "4 or 8")
        self._require("group_size", fits, f"a multiple of {BLOCK_INPUTS} or None")
        self._require("round_inputs", isinstance(self.round_inputs, bool), "True or False")


# As the command line names them.
UNCALIBRATED = {"dynamic": Dynamic(), "weight8": WeightOnly(8), "weight4": WeightOnly(4)}
CALIBRATED = {"static": Static(), "smoothquant": SmoothQuant()}
