"""What a script's dataset holds: other datasets, and the arrays and files behind its rows."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle.io import Dataset, IterableDataset, Subset

from fleettrain.data.digests import (
    MAX_VALUES,
    array_signature,
    files_signature,
    rows_signature,
    signature,
    spread,
)


def _inner(dataset: Any) -> Iterator[tuple[str, Any]]:
    for name, value in getattr(dataset, "__dict__", {}).items():
        if isinstance(value, Dataset):
            yield name, value
        elif isinstance(value, list | tuple) and value and isinstance(value[0], Dataset):
            yield from ((f"{name}[{place}]", item) for place, item in enumerate(value))


def set_epoch(dataset: Any, epoch: int) -> None:
    """Call `set_epoch`, also through `Subset` and Paddle's other wrappers, which lack it."""
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    elif type(dataset).__module__.startswith("paddle."):
        for _, inner in _inner(dataset):
            set_epoch(inner, epoch)


def held(dataset: Any, everything: bool, path: str = "the dataset") -> dict[str, Any]:
    """Signatures of the indices of each `Subset` and, with `everything`, of other columns.

    Those tell one fold from another where augmentation hides the rows themselves.
    """
    found = {}
    if isinstance(dataset, Subset):
        found[f"{path}.indices"] = array_signature(np.asarray(dataset.indices))
    for name, value in _attributes(dataset) if everything else ():
        stream = isinstance(dataset, IterableDataset)
        if summary := _unordered(value) if stream else _column(value, dataset):
            found.setdefault(f"{path}.{name}", summary)
    for name, inner in _inner(dataset) if path.count(".") < 4 else ():
        found.update(held(inner, everything, f"{path}.{name}"))
    return found


def _attributes(dataset: Any) -> Iterator[tuple[str, Any]]:
    """Each attribute, and the items of those that are a few columns."""
    for name, value in {**vars(type(dataset)), **getattr(dataset, "__dict__", {})}.items():
        yield name, value
        if isinstance(value, tuple | dict) and len(value) <= 64:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}[{k!r}]", v) for k, v in items if isinstance(k, str | int))


def _column(value: Any, dataset: Any) -> Any:
    """The signature of an attribute that has an entry for each row."""
    if isinstance(value, paddle.Tensor) or hasattr(type(value), "iloc"):  # or of pandas
        value = np.asarray(value)
    if not (
        value.ndim if isinstance(value, np.ndarray) else isinstance(value, list | tuple | range)
    ):
        return None
    if getattr(type(dataset), "__len__", Dataset.__len__) is Dataset.__len__ or len(value) != len(
        dataset
    ):
        return None
    if isinstance(value, np.ndarray):
        return array_signature(value)
    entries = [value[row] for row in spread(len(value), 128)]
    # A None shows a cache that fills as the rows are read.
    return None if any(entry is None for entry in entries) else rows_signature(entries)


def _unordered(value: Any) -> Any:
    """The signature of a stream's array or files, which it may shuffle in place."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size <= MAX_VALUES:
        return signature([np.sort(value, axis=None)])
    paths = value if isinstance(value, list | tuple) else [value]
    if paths and all(isinstance(p, str | os.PathLike) and os.path.isfile(p) for p in paths):
        return files_signature(paths)
    return None
