"""Predictions as the columns of a table."""

import json
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa

from fleettrain.core.ragged import Ragged
from fleettrain.errors import DataError
from fleettrain.utils import tree
from fleettrain.utils.spreadsheet import as_text


def named_outputs(result: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The columns of a result of `join` with `rows_first`, where only a list is one item a row."""
    if isinstance(result, Ragged) or not isinstance(result, tuple | Mapping):
        if result is not None:
            yield name or "prediction", result
    elif isinstance(result, Mapping) or hasattr(result, "_fields"):
        fields = result if isinstance(result, Mapping) else result._asdict()  # type: ignore[attr-defined]
        for key, item in fields.items():
            yield from named_outputs(item, f"{name}_{key}" if name else str(key))
    else:
        for place, item in enumerate(result):
            yield from named_outputs(item, f"{name or 'prediction'}_{place}")


def table(columns: list[tuple[str, Any]], rows: int, flat: bool) -> pa.Table:
    """With `flat`, as CSV needs it: a column for each value of a vector, and JSON for the rest."""
    found: dict[str, pa.Array] = {}
    for field, value in columns:
        if isinstance(value, np.ndarray) and value.shape[1:] == (1,):
            value = value[:, 0]
        several = flat and isinstance(value, np.ndarray) and value.ndim == 2
        each = {f"{field}_{n}": v for n, v in enumerate(value.T)} if several else {field: value}
        for name, own in each.items():
            if name in found:
                raise DataError(
                    f"two columns of the predictions are called {name!r}. Return the output in a "
                    "dict, under another key"
                )
            try:
                array = _array(own)
            except (pa.ArrowException, TypeError, OverflowError) as error:
                raise DataError(
                    f"{name!r} does not fit a column: {error}. Give numbers or text of one type"
                ) from error
            if len(array) != rows:
                raise DataError(f"{name!r} has {len(array)} values for {rows} rows. Give one a row")
            found[name] = _cells(array) if flat else array
    return pa.table(list(found.values()), [as_text(name) if flat else name for name in found])


def _array(value: Any) -> pa.Array:
    if isinstance(value, Ragged):
        ends = np.r_[0, value.lengths.cumsum()].astype(np.int32)
        return _nested(pa.ListArray.from_arrays(ends, value.ids), value.lengths.shape)
    if isinstance(value, np.ndarray) and value.dtype != object:
        value = value.astype(np.float32) if value.dtype == np.float16 else value
        return _nested(pa.array(value.ravel()), value.shape)
    return pa.array(tree.map_leaves(_plain, list(value)))


def _nested(values: pa.Array, shape: tuple[int, ...]) -> pa.Array:
    """Lists of any length, as batches may be padded to different ones."""
    for axis in reversed(range(1, len(shape))):
        starts = np.arange(np.prod(shape[:axis]) + 1, dtype=np.int32) * np.int32(shape[axis])
        values = pa.ListArray.from_arrays(starts, values)
    return values


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray) and leaf.ndim != 1:
        return [_plain(row) for row in leaf] if leaf.ndim else leaf[()]
    return str(leaf) if isinstance(leaf, PurePath) else leaf


def _cells(array: pa.Array) -> pa.Array:
    if pa.types.is_nested(array.type):
        texts = [json.dumps(item, ensure_ascii=False, default=str) for item in array.to_pylist()]
    elif pa.types.is_dictionary(array.type):
        return _cells(array.dictionary_decode())
    elif "string" in str(array.type) or "binary" in str(array.type):  # each has several layouts
        raw = (v.decode(errors="replace") if isinstance(v, bytes) else v for v in array.to_pylist())
        texts = [text and as_text(text) for text in raw]
    else:
        return array
    return pa.array(texts, pa.string())
