"""A quantized model as one safetensors file, in the format that docs/quantization.md describes."""

import json
import os
import re
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..nn.quantized import TENSORS, QuantizedEmbedding, QuantizedLayer, QuantizedModule
from ..optimize import check_model
from .atomic import write_atomically
from .candidates import window_of
from .conversion import assemble

Model = TypeVar("Model", bound=nn.Module)

_KEY = "intel_ext.quantized"  # in the file's metadata
_VERSION = 1


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Buffers that are not persistent too, which a model on the meta device lacks."""
    return {
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }


def _record(layer: QuantizedModule) -> dict[str, Any]:
    return {
        "embedding": isinstance(layer, QuantizedEmbedding),
        "shape": layer.weight_shape,
        "group_size": layer.group_size,
        "rounding": layer.rounding,
        "dtype": str(layer.dtype).removeprefix("torch."),
        "error": layer.weight_error,
        "window": layer.window,
        "transposed": layer.transposed_weight,
        "factor": layer.factor,
    }


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes every tensor of a quantized model. An old file is replaced only by a whole one."""
    check_model("save", model)
    layers = {n: _record(m) for n, m in model.named_modules() if isinstance(m, QuantizedModule)}
    if not layers:
        raise ValueError("save: the model is not quantized: use the model that quantize() returns")
    tensors: dict[str, Tensor] = {}
    first_names: dict[int, str] = {}
    ties = {}
    storages = set()
    anchors = {id(m.anchor) for m in model.modules() if isinstance(m, QuantizedModule)}
    for name, tensor in _named_tensors(model).items():
        if id(tensor) in anchors:
            continue
        if (first := first_names.setdefault(id(tensor), name)) != name:
            ties[name] = first
            continue
        # safetensors refuses tensors that share memory.
        storage = tensor.untyped_storage()._cdata
        tensors[name] = (tensor.clone() if storage in storages else tensor).detach().contiguous()
        storages.add(storage)

    header = {"version": _VERSION, "layers": layers, "ties": ties}
    write_atomically("save", path, lambda file: _write(file, tensors, {_KEY: json.dumps(header)}))


def _write(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:  # it has a full disk's number only in its text
        if number := re.search(r"(?:os error|code:) (\d+)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1]))) from None
        raise


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The records of the layers, and the tensors."""
    from safetensors import SafetensorError, safe_open

    path.open("rb").close()  # for Python's own errors
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(_KEY)
            if text is None:
                raise ValueError(f"load: {path} was not written by intel_ext.quantization.save")
            header = json.loads(text)
            if header["version"] != _VERSION:
                raise ValueError(
                    f"load: {path} has format version {header['version']}, and this release reads "
                    f"version {_VERSION}: upgrade intel_ext"
                )
            # Copies, which do not change with the file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        tensors |= {name: tensors[first] for name, first in header["ties"].items()}
        return dict(header["layers"]), tensors
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"load: {path} is truncated or damaged ({error})") from error


def _layer(name: str, record: Any, tensors: dict[str, Tensor]) -> QuantizedModule:
    """Raises unless its parts fit one another."""
    own = {key: tensors.get(f"{name}.{key}" if name else key) for key in TENSORS}
    cls = QuantizedEmbedding if record["embedding"] else QuantizedLayer
    shape, dtype = tuple(record["shape"]), getattr(torch, record["dtype"])
    window = tuple(tuple(part) if isinstance(part, list) else part for part in record["window"])
    settings = shape, record["group_size"], record["rounding"], dtype, float(record["error"])
    layer = cls(own, *settings, window, bool(record["transposed"]))
    layer.factor = float(record["factor"])
    if not all(t is None or t.isfinite().all() for t in (layer.weight_scale, layer.smoothing)):
        raise ValueError("a scale is not finite")
    if layer.input_grid is not None:
        scale, zero = layer.input_grid.tolist()
        if not 0 < scale < torch.inf or zero not in range(256):
            raise ValueError("its input_grid is out of range")

    # On the meta device, the op makes its checks and computes nothing.
    hollow = cls(
        {k: None if t is None else t.to("meta") for k, t in own.items()}, *settings, window
    )
    hollow._dequantized()
    if isinstance(hollow, QuantizedLayer):
        spans = [k * d for k, d in zip(shape[2:], window[2], strict=True)] if window else []
        channels = shape[1] * (window[3] if window else 1)
        hollow(torch.empty(1, channels, *spans, dtype=dtype, device="meta"))
    return layer


def _difference(old: Any, new: QuantizedModule) -> str | None:
    weight = getattr(old, "weight", None)
    if not isinstance(weight, Tensor):
        return "is no layer with a weight"
    if weight.shape != new.weight.shape:
        return f"has a weight of shape {list(weight.shape)}, not {list(new.weight.shape)}"
    if isinstance(old, nn.Embedding | QuantizedEmbedding) != isinstance(new, QuantizedEmbedding):
        return "is another kind of layer"
    is_static = "static" in (new.rounding, getattr(old, "rounding", None))  # which adds a bias
    if (getattr(old, "bias", None) is None) != (new.bias is None) and not is_static:
        return "differs in having a bias"
    window = old.window if isinstance(old, QuantizedModule) else window_of(old)
    return "has another stride, padding, dilation or groups" if window != new.window else None


def _check_attributes(modules: dict[str, nn.Module]) -> None:
    for prefix, module in modules.items():
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta:
                raise ValueError(
                    f"load: {f'{prefix}.{name}'.lstrip('.')!r} is on the meta device, and no file "
                    "holds it, since it is neither a parameter nor a buffer"
                )


def load(model: Model, path: str | os.PathLike[str]) -> Model:
    """Returns a quantized copy of `model` with the file's tensors, optimized and in eval mode.

    Only the structure of `model` counts, so it may be made under `torch.device("meta")`.
    """
    check_model("load", model)
    path = Path(path)

    def for_another_model(reason: str) -> ValueError:
        return ValueError(f"load: {path} is for another model: {reason}")

    with torch.inference_mode(False), torch.device("cpu"):
        records, tensors = _read(path)
        modules = dict(model.named_modules(remove_duplicate=False))
        layers = {}
        for name, record in records.items():
            try:
                layer = _layer(name, record, tensors)
            except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
                raise ValueError(f"load: {path} is damaged at layer {name!r} ({error})") from error
            if name not in modules:
                raise for_another_model(f"this one has no layer {name!r}")
            if reason := _difference(modules[name], layer):
                raise for_another_model(f"this one's {name!r} {reason}")
            layers[modules[name]] = layer

        def left_in_floats(named: dict[str, Tensor]) -> dict[str, Tensor]:
            return {
                n: t for n, t in named.items() if modules.get(n.rpartition(".")[0]) not in layers
            }

        wanted, stored = left_in_floats(_named_tensors(model)), left_in_floats(tensors)
        for name in sorted(wanted.keys() ^ stored.keys()):
            raise for_another_model(f"only {'this one' if name in wanted else 'it'} has {name!r}")
        _check_attributes(modules)
        memo: dict[int, Any] = {}
        made: dict[int, Tensor] = {}
        for name, old in wanted.items():
            new = stored[name]
            if new.shape != old.shape:
                shapes = f"{list(old.shape)}, not {list(new.shape)}"
                raise for_another_model(f"this one's {name!r} has shape {shapes}")
            if isinstance(old, nn.Parameter):
                learns = old.requires_grad and new.is_floating_point()
                new = made.setdefault(id(new), nn.Parameter(new, learns))
            if memo.setdefault(id(old), new) is not new:
                raise for_another_model(f"this one ties {name!r} to another tensor")
        return assemble(model, layers, memo)
