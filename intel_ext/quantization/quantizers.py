"""Our quantizers for transformers 5, by which `from_pretrained` and `save_pretrained` work.

The model keeps its float modules while it loads, so that transformers renames, ties and reports as
usual. Each weight that is to be quantized is a stand-in meanwhile, and the modules are replaced at
the end. Pickled models name `Quantizer`.
"""

import ctypes
import importlib.util
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.integrations import moe
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .. import _C
from ..nn.quantized import QuantizedModule
from . import checkpoints, parcels
from .assembly import Layers, assemble
from .calibration import listed, needs_calibration
from .candidates import candidate_of, candidates_among, modules_to_try, stacks_of
from .configs import Config
from .conversion import make_layers
from .records import difference

# Transformers only warns of a `quant_method` that it does not know, but raises for this setting.
_NOTICE = "import intel_ext to load this quantized model"


class SavedConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """What config.json says of a model that we quantized. Its layers describe themselves."""

    def __init__(self, quant_method: str = Config.quant_method, version: Any = None) -> None:
        version = parcels.VERSION if version is None else version
        if version != parcels.VERSION:
            raise ValueError(
                f"from_pretrained: the model has intel_ext's format version {version!r}, and this "
                f"release reads version {parcels.VERSION}: upgrade intel_ext"
            )
        self.quant_method, self.version = quant_method, version


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"from_pretrained: {what}: {error}") from error


def _unmap(tensor: Tensor) -> None:
    """The file stays mapped until the load ends, and so would all that has been read of it."""
    if _C.lies_in_private_file(tensor) and tensor.is_contiguous():
        first = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        pages = (tensor.data_ptr() + tensor.nbytes - first) // mmap.PAGESIZE
        span = ctypes.c_void_p(first), ctypes.c_size_t(max(pages, 0) * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)


def _stand_in(like: Tensor) -> Tensor:
    return torch.zeros((), dtype=like.dtype, device="cpu").expand(like.shape)


def _holder(model: nn.Module, key: str) -> Any:
    """What a quantized layer replaces, by the key of its weight."""
    module, _, name = key.rpartition(".")
    return model.get_submodule(module) if name == "weight" else model.get_parameter(key)


def _was_read(parameter: Tensor) -> bool:
    return getattr(parameter, "_is_hf_initialized", False)


def _check_nothing_is_missing(model: nn.Module) -> None:
    """A head may be new, but not a part of a stack of layers."""
    for key, parameter in model.named_parameters():
        if not _was_read(parameter) and any(part.isdecimal() for part in key.split(".")):
            raise ValueError(f"from_pretrained: the quantized checkpoint lacks {key!r}")


def _finish(model: Any, layers: Layers) -> None:
    for old, new in layers.items():
        if (bias := getattr(old, "bias", None)) is not None:
            new.bias = bias.detach().to(new.dtype, copy=True)
    # These would have transformers refuse `float()` and `to`, and save under other names.
    model.is_quantized = False
    del model.hf_quantizer, model.quantization_method, model.config.quantization_config
    assemble(model, layers, None)


class _Step:
    """As transformers' `ConversionOps`, which cannot be imported as early as this file is."""

    supports_many_to_many = False

    def __init__(self, quantizer: Any) -> None:
        self.hf_quantizer = quantizer

    def __deepcopy__(self, memo: Any) -> "_Step":
        return self

    def convert(self, tensors: Any, *, model: Any, full_layer_name: str, **_: Any) -> Any:
        tensors = {k: v[0] if isinstance(v, list) else v for k, v in tensors.items()}
        return self.hf_quantizer.take(model, full_layer_name, tensors)


class _Base(HfQuantizer):  # type: ignore[misc]
    is_trainable = True
    dtype = torch.float32
    files: tuple[str, ...] = ()

    def is_serializable(self) -> bool:
        return True

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        self.dtype = dtype
        return dtype

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if places - {"cpu"}:
            raise ValueError(
                f"from_pretrained: intel_ext loads quantized models onto the CPU, but device_map "
                f"has {listed(sorted(places))}: move or dispatch the model afterwards"
            )

    def stored_dtypes(self) -> dict[str, str]:
        """Of each tensor in the files. Opening one checks its header against its size."""
        found: dict[str, str] = {}
        for path in (path for path in self.files if path.endswith(".safetensors")):
            try:
                with safe_open(path, "pt") as file:
                    found |= {key: file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
            except SafetensorError as error:
                raise ValueError(
                    f"from_pretrained: {path} is truncated or damaged ({error})"
                ) from None
        return found

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self.files = tuple(map(str, kwargs.get("checkpoint_files") or ()))
        self.prepare(model)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        _finish(model, self.make_layers(model))


class _Rounder(_Base):
    """Rounds each weight of a float checkpoint as it is read. Tied ones wait for the end."""

    def prepare(self, model: Any) -> None:
        config = self.quantization_config
        if needs_calibration(config):
            raise ValueError(
                f"from_pretrained: {type(config).__name__} needs calibration: load the float "
                "model, and call intel_ext.quantize"
            )
        self.tried = modules_to_try("from_pretrained", model, config)
        tied = {key for pair in model.all_tied_weights_keys.items() for key in pair}
        self.wanted = {c.name for n, m in self.tried.items() for c in stacks_of(n, m)} | {
            f"{name}.weight" for name, m in self.tried.items() if not isinstance(m, nn.Embedding)
        } - tied
        self.rounded: dict[str, QuantizedModule] = {}

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.wanted and model.get_parameter_or_buffer(param_name).dim() > 1

    def get_quantize_ops(self) -> _Step:
        return _Step(self)

    def take(self, model: Any, _: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {key: self._round(model, key, weight) for key, weight in tensors.items()}

    def _round(self, model: Any, key: str, weight: Tensor) -> Tensor:
        name, _, own = key.rpartition(".")
        if key not in self.wanted or weight.shape != model.get_parameter_or_buffer(key).shape:
            self.wanted.discard(key)  # so that transformers reports the mismatch
            return weight
        module, config = self.tried[name], self.quantization_config
        if not weight.isfinite().all():  # which the last pass will name
            return weight
        setattr(module, own, nn.Parameter(weight))
        found = [candidate_of(name, module, config), *stacks_of(name, module)]
        for candidate in (c for c in found if c and c.parameter == own):
            (self.rounded[key],) = make_layers(module, [candidate], config).values()
            if self.files:
                _unmap(weight)
            return _stand_in(weight)
        return weight

    def make_layers(self, model: Any) -> Layers:
        layers = {_holder(model, key): layer for key, layer in self.rounded.items()}
        # A layer that the checkpoint lacks is there to be trained, and stays in floats.
        rest = {name: module for name, module in self.tried.items() if module not in layers}
        candidates = [
            c
            for c in candidates_among(model, rest, self.quantization_config)
            if _was_read(c.stored) and c.name not in self.rounded
        ]
        return layers | make_layers(model, candidates, self.quantization_config)


class Quantizer(_Base):
    """Writes and reads a folder in which each quantized weight is a parcel."""

    is_intel_exts = True

    def __new__(cls, config: Any = None, **kwargs: Any) -> Any:
        """One method has one class, and a config of ours asks for the other job."""
        return _Rounder(config, **kwargs) if isinstance(config, Config) else super().__new__(cls)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        vars(model.config)["experts_implementation"] = _NOTICE
        model._weight_conversions = []  # a parcel cannot be split or transposed
        return parcels.state_with_parcels(model), {}

    def update_weight_conversions(self, weight_conversions: Any, model: Any) -> Any:
        return [
            c for c in weight_conversions if not (self.has_parcels and hasattr(c, "operations"))
        ]

    def update_attn_implementation(self, config: Any) -> Any:
        if config._experts_implementation == _NOTICE:
            config._experts_implementation = None
        return config

    def prepare(self, model: Any) -> None:
        prefix, dtypes = f"{model.base_model_prefix}.", self.stored_dtypes()
        self.has_parcels = "U8" in dtypes.values()
        self.shapes = {key: p.shape for key, p in model.named_parameters(remove_duplicate=False)}
        for key in list(model.all_tied_weights_keys) if self.has_parcels else ():
            if dtypes.keys() & {key, prefix + key, key.removeprefix(prefix)}:
                del model.all_tied_weights_keys[key]

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        """Transformers then leaves the shape to us."""
        return self.has_parcels and len(self.shapes.get(param_name, ())) > 1

    def _all_weights(self) -> dict[int, dict[str, Tensor]]:
        found = {}
        for path in self.files:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    if parcels.is_parcel(parcel := file.get_tensor(key)):
                        record, own = parcels.unwrap(parcel)
                        found.update({record["weight"]: own} if "weight_levels" in own else {})
        return found

    def make_layers(self, model: Any) -> Layers:
        _check_nothing_is_missing(model)
        opened, weights, layers = {}, {}, {}
        for key, parcel in list(model.named_parameters(remove_duplicate=False)):
            if self.shapes[key] != parcel.shape:
                if parcel.dtype != torch.uint8:
                    raise ValueError(f"from_pretrained: the weights are for another model: {key!r}")
                with _blaming(f"{key!r} is damaged"):
                    record, own = opened[key] = parcels.unwrap(parcel)
                    if "weight_levels" in own:
                        weights[record["weight"]] = own
                _unmap(parcel)
        if any(record["weight"] not in weights for record, _ in opened.values()):
            weights |= self._all_weights()  # the first of some tied layers is not in this model
        for key, (record, own) in opened.items():
            name, _, parameter = key.rpartition(".")
            empty = torch.empty(self.shapes[key], dtype=self.dtype, device="meta")
            setattr(model.get_submodule(name), parameter, nn.Parameter(empty))
            old = _holder(model, key)
            if not isinstance(old, nn.Embedding):  # a head may have been tied to one's parcel
                record |= {"embedding": False, "factor": 1.0}
            with _blaming(f"{key!r} is damaged"):
                layer = parcels.layer_in(record, own, weights)
            if (bias := getattr(old, "bias", None)) is not None:
                layer.bias = bias.detach()
            if reason := difference(old, layer):
                raise ValueError(
                    f"from_pretrained: the weights are for another model: {name!r} {reason}"
                )
            stays_wide = self.dtype == torch.float16 and not set(name.split(".")).isdisjoint(
                model._keep_in_fp32_modules or ()
            )
            layers[old] = layer.to(torch.float32 if stays_wide else self.dtype)
        return layers


class _CheckpointReader(_Base):
    """Of GPTQ and AWQ."""

    serialized_names = {"weight": list(checkpoints.PARTS)}  # noqa: RUF012

    def get_load_operations(self) -> dict[str, Any]:
        return {"deserialize": _Step}

    def prepare(self, model: Any) -> None:
        if not self.pre_quantized:
            raise ValueError("from_pretrained: quantizing by GPTQ or AWQ needs gptqmodel")
        keys = set(self.stored_dtypes())
        self.parts: dict[str, dict[str, Tensor]] = {}
        with _blaming("the checkpoint"):
            self.format = checkpoints.Format.of(self.quantization_config.to_dict())
            checkpoints.check_scales(keys, model.state_dict())
        # A stack of experts has no key of its own for each one's parts.
        for name, module in model.named_modules():
            if stacks_of(name, module):
                raise ValueError(
                    f"from_pretrained: GPTQ's and AWQ's experts cannot be read: {name!r}"
                )
        # Their tools write zeros for a bias that a layer does not have.
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, r"\.bias$"}

    def take(self, model: Any, key: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        self.parts[key] = tensors
        return {key: _stand_in(model.get_parameter(key))}

    def make_layers(self, model: Any) -> Layers:
        _check_nothing_is_missing(model)
        layers: Layers = {}
        for key in list(self.parts):
            module, parts = _holder(model, key), self.parts.pop(key)
            with _blaming(f"layer {key.removesuffix('.weight')!r}"):
                layers[module] = checkpoints.read_layer(module, parts, self.format, self.dtype)
            for part in parts.values() if self.files else ():
                _unmap(part)
        if not layers:
            raise ValueError("from_pretrained: the checkpoint has no 'qweight' for this model")
        return layers


def attach(module: Any) -> None:
    """If it is a model of transformers, has it save its quantized layers."""
    is_theirs = any(
        c.__module__ == "transformers.modeling_utils" and c.__name__ == "PreTrainedModel"
        for c in type(module).__mro__
    )
    if is_theirs and not hasattr(module, "hf_quantizer"):
        module.config.quantization_config = SavedConfig().to_dict()
        module.hf_quantizer = Quantizer(SavedConfig())
        if not any(
            h.hook is parcels.open_parcels for h in module._load_state_dict_pre_hooks.values()
        ):
            module.register_load_state_dict_pre_hook(parcels.open_parcels)


moe.ALL_EXPERTS_FUNCTIONS.register(_NOTICE, moe.batched_mm_experts_forward)
auto.register_quantization_config(Config.quant_method)(SavedConfig)
auto.register_quantizer(Config.quant_method)(Quantizer)
# Without that package transformers can only refuse these.
if importlib.util.find_spec("gptqmodel") is None:
    auto.AUTO_QUANTIZER_MAPPING.update(gptq=_CheckpointReader, awq=_CheckpointReader)
