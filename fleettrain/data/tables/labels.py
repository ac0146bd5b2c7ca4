"""What a `Tabular` reads besides the model's inputs: labels, weights and kept columns."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleettrain.data.tables import cells
from fleettrain.data.tables.classes import class_name
from fleettrain.data.tables.features import finite
from fleettrain.errors import suggest


def is_fractional(column: pa.Array, decimal: str) -> bool:
    """Whether a label column is stored as floats, or written with a decimal mark."""
    return bool(pc.any(pc.match_substring(cells.text(column), decimal)).as_py()) or (
        pa.types.is_floating(column.type) or pa.types.is_decimal(column.type)
    )


def labels(column: pa.Array, dtype: str, decimal: str) -> np.ndarray:
    try:
        values = finite(column, decimal)
    except cells.BadCell as bad:
        fix = "If the labels are names, list them with classes=."
        raise cells.BadCell(bad.row, f"{bad.cause.rstrip('.')}. {fix}") from None
    cells.refuse(np.isnan(values), column, "is a missing label. Fill it in, or remove the row.")
    if dtype == "int64":
        inexact = (values != np.floor(values)) | (np.abs(values) >= 2.0**53)
        cells.refuse(inexact, column, 'is not a whole number. Pass label_dtype="float32".')
    return values.astype(dtype)


def named_labels(column: pa.Array, dtype: str, named: dict[str, int]) -> np.ndarray:
    distinct = cells.validated(column).dictionary_encode()
    names, codes = [*map(class_name, distinct.dictionary.to_pylist())], distinct.indices.to_numpy()
    values = np.array([named.get(name, -1) for name in names])[codes]
    if (unknown := values < 0).any():
        nearest = suggest(names[codes[unknown.argmax()]][:100], named)[:300]
        cells.refuse(unknown, column, f"is not one of `classes`. {nearest}")
    return values.astype(dtype)


def weights(column: pa.Array, decimal: str) -> np.ndarray:
    values = finite(column, decimal)
    cells.refuse(~(values >= 0), column, "is not a weight of 0 or more. Correct or remove the row.")
    return values.astype(np.float32)


def kept(column: pa.Array) -> np.ndarray:
    """The values as they are stored: numbers in their own type, and all else as objects."""
    column = cells.decoded(column)
    exact = pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)
    if pa.types.is_floating(column.type) or (exact and not column.null_count):
        return column.to_numpy(zero_copy_only=False)
    try:
        if cells.is_text(column.type):
            return column.to_numpy(zero_copy_only=False)
        return np.fromiter(column.to_pylist(), object, len(column))
    except cells.UNREADABLE:
        row = cells.first_failure(len(column), lambda start, stop: column[start:stop].to_pylist())
        cause = "this is text that is not UTF-8, or a time out of range. Correct or remove the row."
        raise cells.BadCell(row, cause) from None
