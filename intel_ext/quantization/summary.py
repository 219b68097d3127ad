"""A calibration as a JSON file, in the format that docs/formats.md describes."""

import json
import os
import reprlib
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .atomic import write_atomically
from .calibration import InputRounding, calibrated, listed
from .candidates import Candidate
from .configs import Config, SmoothQuant, Static

_KEY = "intel_ext.calibration"
_VERSION = 1
_LAYER_KEYS = ("grid", "means", "smoothing")


def _method(config: Config) -> dict[str, Any]:
    """The settings that a calibration depends on."""
    if isinstance(config, SmoothQuant):
        return {"alpha": config.alpha}
    return {"observer": config.observer} if isinstance(config, Static) else {}


def write_summary(
    path: str | os.PathLike[str],
    candidates: list[Candidate],
    config: Config,
    inputs: dict[str, InputRounding],
) -> None:
    summary = {
        _KEY: _VERSION,
        "method": _method(config),
        "uncalled": [c.name for c in calibrated(candidates, config) if c.name not in inputs],
        "finer": [name for name, rounding in inputs.items() if rounding.loses_much],
        "layers": {
            name: {
                key: None if (t := getattr(rounding, key)) is None else t.tolist()
                for key in _LAYER_KEYS
            }
            for name, rounding in inputs.items()
        },
    }
    text = json.dumps(summary, indent=1)
    write_atomically("save_qconf_summary", path, lambda file: file.write_text(text))


def read_summary(
    path: str | os.PathLike[str], candidates: list[Candidate], config: Config
) -> dict[str, InputRounding]:
    """Raises unless the file is whole, and was made for these layers and this config."""
    start, content = f"load_qconf_summary: {path}", Path(path).read_bytes()
    wanted = {c.name: c for c in calibrated(candidates, config)}
    try:
        summary = _parse(content)
        inputs = {
            name: replace(_rounding(name, layer), loses_much=name in summary.get("finer", ()))
            for name, layer in summary["layers"].items()
        }
        if (method := summary.get("method", _method(config))) != _method(config):
            raise ValueError(f"is for another config: its 'method' is {method}, not {config}'s")
        for name, rounding in inputs.items():
            _check_fits(name, rounding, wanted.get(name), config)
        known = {*inputs, *summary.get("uncalled", ())}
        missing = [name for name in wanted if name not in known]
        if (missing and "uncalled" in summary) or (wanted and not inputs):
            raise ValueError(
                f"is for another model, or another skip: it lacks {listed(missing or wanted)}"
            )
    except ValueError as error:
        raise ValueError(f"{start} {error}") from None
    if missing:
        warnings.warn(
            f"{start} lacks {listed(missing)}, which will stay in floats. Either calibration "
            "never called them, or it is for another model: this older file does not say which",
            stacklevel=3,
        )
    return inputs


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} comes {count} times")
    return dict(pairs)


def _damaged(where: str, expected: str, value: object) -> ValueError:
    return ValueError(f"is damaged: {where} must be {expected}, but is {reprlib.repr(value)}")


def _parse(content: bytes) -> dict[str, Any]:
    try:
        summary = json.loads(content, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"is damaged, or is not JSON: line {line} is not UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is damaged, or is not JSON: {error}") from None
    if not isinstance(summary, dict) or _KEY not in summary:
        raise ValueError(f"was not written by intel_ext, since it has no key {_KEY!r}")
    version = summary[_KEY]
    if type(version) is int and version > _VERSION:
        raise ValueError(f"has format version {version}: upgrade intel_ext")
    if isinstance(version, bool) or version != _VERSION:
        raise _damaged(repr(_KEY), f"the number {_VERSION}", version)
    if not isinstance(summary.get("layers"), dict):
        raise _damaged("'layers'", "an object", summary.get("layers"))
    for key in ("uncalled", "finer"):
        names = summary.get(key, [])
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise _damaged(repr(key), "a list of names", names)
    return summary


def _numbers(where: str, values: object) -> Tensor:
    if not isinstance(values, list):
        raise _damaged(where, "a list of numbers", values)
    largest = torch.finfo(torch.float32).max
    for index, value in enumerate(values):
        if type(value) not in (int, float) or not abs(value) <= largest:
            raise _damaged(f"item {index} of {where}", "a finite number", value)
    return torch.tensor([float(value) for value in values], dtype=torch.float32, device="cpu")


def _rounding(name: str, layer: Any) -> InputRounding:
    if not isinstance(layer, dict):
        raise _damaged(f"layer {name!r}", "an object", layer)
    if layer.keys() != set(_LAYER_KEYS):
        raise _damaged(f"the set of keys of layer {name!r}", str(list(_LAYER_KEYS)), list(layer))
    at = {key: f"{key!r} of layer {name!r}" for key in _LAYER_KEYS}
    grid, means = (_numbers(at[key], layer[key]) for key in ("grid", "means"))
    if len(grid) != 2 or grid[0] < torch.finfo(grid.dtype).tiny or float(grid[1]) not in range(256):
        raise _damaged(at["grid"], "a positive scale and a zero from 0 to 255", layer["grid"])
    if layer["smoothing"] is None:
        return InputRounding(grid, means, None)
    smoothing = _numbers(at["smoothing"], layer["smoothing"])
    if len(smoothing) != len(means) or (smoothing <= 0).any():
        expected = f"{len(means)} positive numbers, one for each of its 'means'"
        raise _damaged(at["smoothing"], expected, layer["smoothing"])
    return InputRounding(grid, means, smoothing)


def _check_fits(
    name: str, rounding: InputRounding, candidate: Candidate | None, config: Config
) -> None:
    if candidate is None:
        raise ValueError(f"is for another model, or another skip: {name!r} is not calibrated here")
    if len(rounding.means) != candidate.channels:
        raise ValueError(
            f"is for another model: layer {name!r} has {len(rounding.means)} 'means', "
            f"for {candidate.channels} input channels"
        )
    smoothed = isinstance(config, SmoothQuant) and candidate.weight.dim() == 2
    if smoothed != (rounding.smoothing is not None):
        raise ValueError(
            f"is for another config than {config}: "
            f"layer {name!r} has {'no ' if smoothed else ''}'smoothing'"
        )
