"""Tensors and a header in a safetensors file, with a version and checksums."""

import ctypes
import json
import os
import re
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .atomic import write_atomically

_KEY = "intel_ext.quantized"  # in the file's metadata
_CHECKSUM_KEY = "intel_ext.checksum"
_VERSION = 3
# How other files begin, which are easily taken for ours.
_LOOK_ALIKES = {
    b"PK\x03\x04": "is a zip archive, as torch.save writes: read it with torch.load",
    b"\x80\x02\x8a\x0a": "is a pickle, as torch.save writes: read it with torch.load",
    b"version https://git-lfs": "is a Git LFS pointer: run `git lfs pull`",
}


def _checksum(tensor: Tensor) -> int:
    """Of a contiguous tensor's type, shape and bytes."""
    tensor = tensor.cpu()
    form = zlib.crc32(f"{tensor.dtype}{list(tensor.shape)}".encode())
    if not tensor.nbytes:
        return form
    # `numpy()` would mark a live weight's storage as shared, for good.
    return zlib.crc32((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()), form)


def _storable(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import save

    result, storages, dtypes = {}, set(), set()
    for name, tensor in tensors.items():
        if tensor.is_meta:
            raise ValueError(f"save: {name!r} is on the meta device, and has no values")
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise ValueError(f"save: {name!r} is no plain dense tensor, as safetensors needs")
        try:
            if tensor.dtype not in dtypes:
                save({name: torch.zeros(2, dtype=tensor.dtype, device="cpu")})
        except (KeyError, SafetensorError):
            raise ValueError(f"save: {name!r} is {tensor.dtype}, which safetensors lacks") from None
        dtypes.add(tensor.dtype)
        # safetensors refuses tensors that share memory.
        storage = tensor.untyped_storage()._cdata
        own = tensor.detach().clone() if storage in storages else tensor.detach()
        result[name] = own.resolve_conj().resolve_neg().contiguous()
        storages.add(storage)
    return result


def write(path: str | os.PathLike[str], header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    tensors = _storable(tensors)
    checksums = {name: _checksum(tensor) for name, tensor in tensors.items()}
    text = json.dumps({"version": _VERSION, **header, "checksums": checksums})

    def fill(file: Path) -> None:
        try:
            save_file(tensors, file, {_KEY: text, _CHECKSUM_KEY: str(zlib.crc32(text.encode()))})
        except SafetensorError as error:  # it has a full disk's number only in its text
            if number := re.search(r"(?:os error|code:) (\d+)", str(error)):
                raise OSError(int(number[1]), os.strerror(int(number[1]))) from None
            raise

    write_atomically("save", path, fill)


def read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The header, and tensors that do not change with the file."""
    from safetensors import SafetensorError, safe_open

    with path.open("rb") as raw:  # also for Python's own errors
        start = raw.read(64)
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            header = _header(path, metadata)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if header["version"] > 1 or _CHECKSUM_KEY in metadata:
            _verify(path, metadata, header["checksums"], tensors)
        return header, tensors
    except KeyError as error:
        raise ValueError(f"load: {path} is damaged: its header lacks {error}") from None
    except (SafetensorError, json.JSONDecodeError, TypeError, AttributeError) as error:
        reason = next((text for sign, text in _LOOK_ALIKES.items() if start.startswith(sign)), None)
        raise ValueError(f"load: {path} {reason or f'is truncated or damaged ({error})'}") from None


def _header(path: Path, metadata: dict[str, str]) -> dict[str, Any]:
    if _KEY not in metadata:
        raise ValueError(
            f"load: {path} was not written by intel_ext.quantization.save: it has no key {_KEY!r}"
        )
    header: dict[str, Any] = json.loads(metadata[_KEY])
    version = header["version"]
    if type(version) is not int or version < 1:
        raise ValueError(f"load: {path} is damaged: its 'version' is {version!r}")
    if version > _VERSION:
        raise ValueError(
            f"load: {path} has format version {version}, and this release reads up to "
            f"version {_VERSION}: upgrade intel_ext"
        )
    return header


def _verify(
    path: Path, metadata: dict[str, str], checksums: dict[str, int], tensors: dict[str, Tensor]
) -> None:
    if metadata[_CHECKSUM_KEY] != str(zlib.crc32(metadata[_KEY].encode())):
        raise ValueError(f"load: {path} is damaged: its metadata {_KEY!r} fails its checksum")
    for name in sorted(checksums.keys() | tensors.keys()):
        if name not in tensors or _checksum(tensors[name]) != checksums.get(name):
            fault = "fails its checksum" if name in tensors else "is missing"
            raise ValueError(f"load: {path} is damaged: {name!r} {fault}")
