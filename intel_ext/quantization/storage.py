"""A quantized model as one safetensors file, in the format that docs/formats.md describes."""

import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..nn.quantized import TENSORS, QuantizedModule
from ..optimize import check_model
from . import container, extra_state
from .assembly import Layers, assemble
from .calibration import listed
from .candidates import has_extra_state, stacks_of
from .records import check_unsummed, difference, layer_of, record_of

Model = TypeVar("Model", bound=nn.Module)

_EXTRA_STATE = "_extra_state"


def _key(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Buffers that are not persistent too, which a model on the meta device lacks."""
    return {
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }


def _with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    """By the state's key. A quantized layer's own is in its record."""
    return {
        _key(name, _EXTRA_STATE): module
        for name, module in model.named_modules()
        if has_extra_state(module) and not isinstance(module, QuantizedModule)
    }


def _encoded_state(key: str, module: nn.Module, tensors: dict[str, Tensor]) -> Any:
    """Adds the state's tensors to `tensors`."""

    def keep(tensor: Tensor) -> str:
        name = f"{key}.{len(tensors)}"
        tensors[name] = tensor
        return name

    if type(module).set_extra_state is nn.Module.set_extra_state:
        raise TypeError(f"save: {key} could never be loaded: its module has no set_extra_state")
    try:
        return extra_state.encode(module.get_extra_state(), key, keep)
    except TypeError as error:
        raise TypeError(f"save: {error}") from error
    except RecursionError:
        raise TypeError(f"save: {key} contains itself") from None


def _check_nothing_is_left_out(model: nn.Module, named: dict[str, Tensor]) -> None:
    """A module or a hook may add entries to a `state_dict`. One that only renames does no harm."""
    storages = {t.untyped_storage()._cdata for t in named.values() if torch._C._has_storage(t)}
    for key, value in model.state_dict().items():
        if key in named or key.rpartition(".")[2] == _EXTRA_STATE:
            continue
        has_storage = isinstance(value, Tensor) and torch._C._has_storage(value)
        if not has_storage or value.untyped_storage()._cdata not in storages:
            raise ValueError(
                f"save: the state_dict's {key!r} is no parameter, buffer or extra state, so the "
                "file would lose it: use torch.save"
            )


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes a quantized model's tensors and extra state.

    An old file is replaced only by a whole one, and keeps its permissions.
    """
    check_model("save", model)
    layers = {n: m for n, m in model.named_modules() if isinstance(m, QuantizedModule)}
    if not layers:
        raise ValueError("save: the model is not quantized: use the model that quantize() returns")
    named = _named_tensors(model)
    _check_nothing_is_left_out(model, named)
    tensors: dict[str, Tensor] = {}
    states = {k: _encoded_state(k, m, tensors) for k, m in _with_extra_state(model).items()}
    first_names: dict[int, str] = {}
    ties = {}
    anchors = {id(layer.anchor) for layer in layers.values()}
    for name, tensor in named.items():
        if id(tensor) in anchors:
            continue
        if (first := first_names.setdefault(id(tensor), name)) == name:
            tensors[name] = tensor
        else:
            ties[name] = first
    records = {name: record_of(layer) for name, layer in layers.items()}
    container.write(path, {"layers": records, "ties": ties, "extra_state": states}, tensors)


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, Any] | None]:
    """The layers' records, the tensors, and the extra states, which version 1 does not hold."""
    header, stored = container.read(path)
    try:
        states = None
        if header["version"] > 1:
            states = {k: extra_state.decode(v, stored) for k, v in header["extra_state"].items()}
        tensors = {n: t for n, t in stored.items() if n.rpartition(".")[0] not in (states or ())}
        tensors |= {name: tensors[first] for name, first in header["ties"].items()}
        return dict(header["layers"]), tensors, states
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"load: {path} has a damaged header ({error!r})") from error


def _check_attributes(model: nn.Module) -> None:
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta:
                raise ValueError(
                    f"load: {_key(prefix, name)!r} is on the meta device, and no file "
                    "holds it, since it is neither a parameter nor a buffer"
                )


def _set_extra_states(path: Path, model: nn.Module, states: dict[str, Any] | None) -> None:
    modules = _with_extra_state(model)
    if states is None:
        if modules:
            warnings.warn(
                f"load: {path} has format version 1, which holds no extra state: the model keeps "
                f"its own {listed(modules)}",
                stacklevel=3,
            )
        return
    _check_same_names(path, modules, states)
    for key, module in modules.items():
        module.set_extra_state(states[key])


def _for_another_model(path: Path, reason: str) -> ValueError:
    return ValueError(f"load: {path} is for another model: {reason}")


def _check_same_names(path: Path, wanted: dict[str, Any], stored: dict[str, Any]) -> None:
    if unmatched := wanted.keys() ^ stored.keys():
        holder = "this one" if min(unmatched) in wanted else "it"
        raise _for_another_model(path, f"only {holder} has {min(unmatched)!r}")


def load(model: Model, path: str | os.PathLike[str]) -> Model:
    """Returns a quantized copy of `model` with the file's tensors, optimized and in eval mode.

    No parameter or buffer of `model` is read, so it may be made under `torch.device("meta")`.
    """
    check_model("load", model)
    path = Path(path)
    for_another_model = partial(_for_another_model, path)
    with torch.inference_mode(False), torch.device("cpu"):
        records, tensors, states = _read(path)
        modules = dict(model.named_modules(remove_duplicate=False))
        stacks = {c.name: c.stored for n, m in modules.items() for c in stacks_of(n, m)}
        layers: Layers = {}
        for name, record in records.items():
            try:
                layer = layer_of(record, {key: tensors.get(_key(name, key)) for key in TENSORS})
                if states is None:
                    check_unsummed(layer)
            except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
                raise ValueError(f"load: {path} is damaged at layer {name!r} ({error})") from error
            if (old := stacks.get(name, modules.get(name))) is None:
                raise for_another_model(f"this one has no layer {name!r}")
            if reason := difference(old, layer):
                raise for_another_model(f"this one's {name!r} {reason}")
            if layers.setdefault(old, layer) is not layer:
                raise for_another_model(f"this one shares {name!r} with another layer")

        def left_in_floats(named: dict[str, Tensor]) -> dict[str, Tensor]:
            owners = {name: name.rpartition(".")[0] for name in named}
            return {
                name: named[name]
                for name, owner in owners.items()
                if name not in records and owner not in records and modules.get(owner) not in layers
            }

        wanted, stored = left_in_floats(_named_tensors(model)), left_in_floats(tensors)
        _check_same_names(path, wanted, stored)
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
        model = assemble(model, layers, memo)
        with torch.no_grad():
            _set_extra_states(path, model, states)
    _check_attributes(model)
    return model
