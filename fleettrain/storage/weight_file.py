"""A plain .safetensors file, as any library writes it."""

import json
import operator
import os
import posixpath
from typing import IO, Any

import numpy as np
import safetensors

from fleettrain.errors import CheckpointError, suggest
from fleettrain.storage.folder import Folder, Location

MAX_HEADER_BYTES = 16 << 20  # room for 100,000 tensors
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
        raise _damaged(name, error) from error
    return {key: _array(tensor, f"{key} in {name}") for key, tensor in sorted(tensors)}


def _array(tensor: dict[str, Any], name: str) -> np.ndarray:
    if (kind := tensor["dtype"]) not in _TYPES:
        raise CheckpointError(f"{name} has the type {kind}. Use weights that are not quantized")
    try:
        array = np.frombuffer(tensor["data"], _TYPES[kind]).reshape(tensor["shape"])
    except ValueError as error:  # too many axes, or a huge one beside an empty one
        raise _damaged(name, error) from error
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
        header, content = _content(file, os.fspath(path))
    return _read(content, os.fspath(path)), (header.get("__metadata__") or {}).get("format")


def _content(file: IO[bytes], name: str) -> tuple[dict[str, Any], bytes]:
    """The header and the file, of which little more is read than the header describes."""
    length = int.from_bytes(start := file.read(8), "little")
    if start == b"version " and file.read(15) == b"https://git-lfs":
        raise CheckpointError(f"{name} is only a Git LFS pointer. Run `git lfs pull` in its folder")
    if length > MAX_HEADER_BYTES:
        raise _damaged(name, f"its header is over the limit of {MAX_HEADER_BYTES >> 20} MiB")
    parts = [start, file.read(length)]
    try:
        header = json.loads(parts[1])
        ends = [value["data_offsets"][1] for key, value in header.items() if key != "__metadata__"]
        left = operator.index(max(ends, default=0)) + 1  # a byte too many shows a longer file
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise _damaged(name, "its header is no list of tensors") from None
    while left > 0 and (part := file.read(min(left, 64 << 20))):
        parts.append(part)
        left -= len(part)
    return header, b"".join(parts)


def _damaged(name: str, cause: object) -> CheckpointError:
    return CheckpointError(
        f"{name} is damaged, or no safetensors file ({cause}). Download or copy it again"
    )
