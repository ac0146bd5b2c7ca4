"""Short plain values that stand for rows, arrays and files, and are the same in every process."""

import gzip
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np

from fleettrain.data.remote import Location, RemoteFile, open_bytes

MAX_VALUES = 1 << 20  # of a larger array, only some rows count
_SAMPLED_ROWS = 1024
_ROUNDING = 1e-5
_FILE_BYTES, _FILE_PARTS = 16 << 20, 16

Signature = dict[str, Any]


def spread(total: int, count: int) -> np.ndarray:
    """Up to `count` of the numbers below `total`, with both ends, and in no regular stride."""
    if total <= count:
        return np.arange(total)
    edges = np.arange(count + 1) * total // count
    picked = edges[:-1] + np.arange(count) ** 2 * 2654435761 % np.diff(edges)
    picked[-1] = total - 1
    return picked


def _values(value: Any, attributes: bool = True) -> Iterator[Any]:
    """The arrays and plain values in `value`, without addresses or the order of dicts and sets."""
    numeric = isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind not in "OUS"
    if numeric or isinstance(value, (str, bytes, int, float, PurePath)):
        yield value
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from _values(item, attributes)
    elif isinstance(value, Mapping):
        yield from _values([value[key] for key in sorted(value, key=str)], attributes)
    elif isinstance(value, set | frozenset):
        yield from sorted(map(checksum, value))
    elif isinstance(value, np.ndarray):
        yield from _values(value.tolist(), attributes)
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        yield from _values(np.asarray(value), attributes)
    elif attributes:  # of the row's own objects only: deeper ones may be shared, or circular
        names = getattr(value, "__dict__", None) or getattr(value, "__slots__", ())
        yield from _values([getattr(value, name, None) for name in names], False)


def checksum(row: Any) -> int:
    """A quick number for exactly what `row` holds."""
    total = 0
    for value in _values(row):
        raw = isinstance(value, (np.ndarray, np.generic)) and not isinstance(value, str)
        text = value.tobytes() if raw else repr(value).encode()
        total = zlib.crc32(text, total)
    return total


def signature(values: Iterable[Any], limit: int = MAX_VALUES) -> Signature:
    """Stands for `values`, whatever their precision and wherever the files are that they name.

    Floats go into a weighted sum, as another machine or thread count rounds them otherwise.
    Up to `limit` numbers of each array count.
    """
    exact, floats = 0, [np.empty(0)]
    for value in _values(list(values)):
        if isinstance(value, str | PurePath):
            value = file_digest(value, 8192) if os.path.isfile(value) else ascii(str(value))
        array = np.asarray(value).ravel()
        array = array[:: (array.size - 1) // limit + 1 or 1]
        if array.dtype.kind == "f":
            floats.append(array)
        elif array.dtype.kind in "biu":
            exact = zlib.crc32(array.astype(np.int64).tobytes(), exact)
        else:
            exact = zlib.crc32(
                repr(value).encode() if array.dtype == object else array.tobytes(), exact
            )
    # arcsinh keeps one column of large numbers from drowning the others.
    scaled = np.arcsinh(np.nan_to_num(np.concatenate(floats), nan=0.37, posinf=1e9, neginf=-1e9))
    places = np.arange(1, len(scaled) + 1, dtype=np.uint64)
    weights = (places * places * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(40)) / 2**23 - 1
    total, norm = (scaled * weights).sum(), np.square(scaled).sum() ** 0.5
    return {"crc": exact, "sum": float(total), "norm": float(norm)}


def rows_signature(values: Iterable[Any]) -> Signature:
    """The `signature` of one field in a few rows, each of which may be large."""
    return signature(values, 16384)


def array_signature(array: np.ndarray) -> Signature:
    """The `signature` of a whole array, or of some rows of a large one, which may be on disk."""
    limit = MAX_VALUES if array.dtype.kind in "biuf" else 4 * _SAMPLED_ROWS
    if array.size > limit:
        count = np.clip(MAX_VALUES * len(array) // array.size, 8, _SAMPLED_ROWS)
        return signature(array[row] for row in spread(len(array), int(count)))
    return signature([array])


def alike(first: Any, second: Any) -> bool:
    """Whether two signatures, other plain values, or lists of them, stand for the same."""
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(alike, first, second))
    if all(isinstance(s, dict) and s.keys() == {"crc", "sum", "norm"} for s in (first, second)):
        gap = max(abs(first[name] - second[name]) for name in ("sum", "norm"))
        return bool(first["crc"] == second["crc"] and gap <= _ROUNDING * first["norm"])
    return bool(first == second)


def file_digest(path: str | os.PathLike[str] | RemoteFile, budget: int) -> int:
    """A number for a file's size and about `budget` of its bytes. 0 if it cannot be read."""
    with suppress(OSError, EOFError, zlib.error), open_bytes(path, min(budget, 1 << 16)) as file:
        gzipped, size = file.read(2) == b"\x1f\x8b", file.seek(0, os.SEEK_END)
        file.seek(0)
        if gzipped:  # its header holds a name and a time, and its end the text's checksum and size
            head = gzip.GzipFile(fileobj=file).read(budget + 1)
            file.seek(-8, os.SEEK_END)
            return zlib.crc32(head + file.read() if len(head) > budget else head)
        if size <= budget:
            return zlib.crc32(file.read())
        total, parts = size % 2**32, min(budget // 4096 + 1, _FILE_PARTS)
        for offset in np.linspace(0, size - budget // parts, parts, dtype=np.int64).tolist():
            file.seek(offset)
            total = zlib.crc32(file.read(budget // parts), total)
        return total
    return 0


def files_signature(paths: Sequence[Location]) -> Signature:
    """Stands for what some files hold, under any names."""
    budget = min(max(_FILE_BYTES // len(paths), 4096), 1 << 20)
    with ThreadPoolExecutor(8) as pool:  # each part of a remote file is a round trip
        return signature(sorted(pool.map(file_digest, paths, [budget] * len(paths))))
