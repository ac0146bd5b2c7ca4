"""A plain .safetensors file, as any library writes it."""

import json
import os
import posixpath
from typing import Any

import numpy as np
import safetensors

from fleettrain.errors import CheckpointError, suggest
from fleettrain.storage.folder import Folder, Location

_TYPES = {
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
    "BF16": "<u2",
    "BOOL": "?",
}


def _read(content: bytes, name: str) -> dict[str, np.ndarray]:
    """The arrays in the bytes of the file `name`. bfloat16, which numpy lacks, becomes float32."""
    try:
        tensors = safetensors.deserialize(content)
    except safetensors.SafetensorError as error:
        pointer = content.startswith(b"version https://git-lfs")
        raise CheckpointError(
            f"{name} is only a Git LFS pointer. Run `git lfs pull` in its folder"
            if pointer
            else f"{name} is damaged, or no safetensors file ({error}). Download or copy it again"
        ) from error
    return {key: _array(tensor, f"{key} in {name}") for key, tensor in sorted(tensors)}


def _array(tensor: dict[str, Any], name: str) -> np.ndarray:
    if (kind := tensor["dtype"]) not in _TYPES:
        raise CheckpointError(f"{name} has the type {kind}. Use weights that are not quantized")
    array = np.frombuffer(tensor["data"], _TYPES[kind]).reshape(tensor["shape"])
    return (array.astype(np.uint32) << 16).view(np.float32) if kind == "BF16" else array


def read_file(path: Location) -> tuple[dict[str, np.ndarray], str | None]:
    """The arrays in a local or remote file, and the library that it names, such as "pt"."""
    parent, name = posixpath.split(os.fspath(path))
    folder = Folder(parent or ".")
    if name not in (names := folder.names()):
        others = [other for other in names if other.endswith(".safetensors")]
        advice = suggest(name, others) if others else "Check the path"
        raise CheckpointError(f"{folder} has no file {name}. {advice}")
    with folder.open(name) as file:
        content = file.read()
    weights = _read(content, os.fspath(path))
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return weights, (header.get("__metadata__") or {}).get("format")
