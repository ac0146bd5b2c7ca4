"""Rows as plain Python holds them: in a list, or in anything with a length and items."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np

from fleettrain.core.ragged import Ragged
from fleettrain.data.adapters.arrays import Arrays
from fleettrain.data.adapters.collate import Words, stack
from fleettrain.data.adapters.dataset import Indexed
from fleettrain.data.plan import Reader
from fleettrain.errors import DataError
from fleettrain.utils import tree

_COPIED_BYTES = 1 << 26  # a smaller list is turned into arrays, which are quicker to batch


def plain_row(row: Any) -> Any:
    """`row` with an array for each list of numbers, which Paddle would take for several fields."""
    if isinstance(row, Mapping):
        return {name: plain_row(item) for name, item in row.items()}
    if not isinstance(row, tuple | list) or isinstance(row, Ragged):
        return row
    if isinstance(row, list) and _is_array(row):
        return np.array(row)
    if isinstance(row, list) and all(isinstance(item, str) for item in row):
        return Words(row)
    items = map(plain_row, row)
    return type(row)(*items) if hasattr(row, "_fields") else tuple(items)


def _is_array(items: list[Any]) -> bool:
    """Whether a list holds numbers, or equal lists or arrays of them, unlike [inputs, label]."""
    if not items or isinstance(items[0], Number):
        return all(isinstance(item, Number) for item in items)
    return type(items[0]) in (list, np.ndarray) and _is_uniform(items) and _has_numbers(items[0])


def _has_numbers(item: Any) -> bool:
    return _is_array(item) if isinstance(item, list) else item.dtype.kind in "biuf"


def _form(item: Any) -> Any:
    """What the values of one field have in common."""
    if isinstance(item, Ragged):
        return Ragged, np.shape(item.lengths)
    if isinstance(item, Mapping):
        return {name: _form(value) for name, value in item.items()}
    if isinstance(item, tuple | list):
        return [_form(value) for value in item]
    if shape := tuple(getattr(item, "shape", ())):
        return shape, "float" in str(getattr(item, "dtype", "")).lower()
    return isinstance(item, str | bytes)


def _is_uniform(items: Any) -> bool:
    first = _form(items[0])
    return all(_form(item) == first for item in items[1:])


def _length_as_field(item: Any) -> int | None:
    if isinstance(item, Ragged):
        return next(iter(np.shape(item.lengths)), None)
    if type(item) in (tuple, list):
        return len(item) if item and _is_uniform(item) else None
    return next(iter(getattr(item, "shape", ())), None)


def from_list(data: list[Any], most_fields: float) -> Reader:
    """A list of rows, or of fields. One that is longer than `most_fields` can only be rows."""
    if not data:
        raise DataError("the list is empty. Give it rows")
    tuples = all(isinstance(item, tuple) and not isinstance(item, Ragged) for item in data)
    lengths = set(map(_length_as_field, data)) if len(data) <= most_fields else {None}
    if len(lengths) > 1 or None in lengths:
        return _rows(data)
    if not _is_uniform(data):
        return Arrays(tuple(list(item) if type(item) is tuple else item for item in data))
    if tuples and len(data[0]) <= most_fields:
        return _rows(data)
    raise DataError(
        f"this list could be {len(data)} rows, or {len(data)} fields of {lengths.pop()} rows each. "
        "For rows, pass np.array(data), or make each row a dict. For fields, pass tuple(data)"
    )


def _rows(rows: list[Any]) -> Reader:
    size = sum(getattr(leaf, "nbytes", 0) for leaf in tree.leaves(rows[0]))
    if size * len(rows) > _COPIED_BYTES:
        return Indexed(rows, plain_row)
    try:
        fields = _fields([plain_row(row) for row in rows])
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(
            f"the items of the list differ in their fields or shapes ({error}). Give each row the "
            "same fields and pad them, or pass a DataLoader with a collate_fn. If the items are "
            "fields, give them equal numbers of rows"
        ) from error
    several = isinstance(fields, tuple | dict) and not isinstance(fields, Ragged)
    return Arrays(fields if several else (fields,))


def _fields(rows: Any) -> Any:
    first = rows[0]
    if isinstance(first, Ragged):
        return stack(rows)
    if isinstance(first, dict):
        return {name: _fields([row[name] for row in rows]) for name in max(rows, key=len)}
    if isinstance(first, tuple):
        fields = map(_fields, zip(*rows, strict=True))
        return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)
    if isinstance(first, str | bytes):
        return np.array(rows, object)
    return stack([np.asarray(row) for row in rows] if hasattr(first, "shape") else rows)
