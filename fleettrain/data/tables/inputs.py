"""Raw rows as the inputs of a trained model, for serving. Nothing here imports Paddle."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from fleettrain.core.ragged import Ragged
from fleettrain.data.clicks.tokens import token_ids
from fleettrain.data.tables import cells
from fleettrain.data.tables.features import (
    VERSION,
    Encoded,
    Features,
    assemble,
    blaming,
    finite,
    list_ids,
    log_scale,
)
from fleettrain.data.tables.table import Frame
from fleettrain.data.tables.typed_files import InMemory
from fleettrain.errors import ConfigError

RawRows = Frame | Mapping[str, Any] | Sequence[Mapping[str, Any]]


def to_inputs(rows: RawRows, description: Mapping[str, Any]) -> dict[str, Any]:
    """The `dense` and `ids` that the reader of the training data would give for `rows`.

    Args:
        rows: a list of dicts, a DataFrame, an Arrow table, a dict of columns, or one row as a
            dict. None is a missing value, and further columns are ignored.
        description: that reader's `vocabulary()["inputs"]`, which an export records.

    Example:
        >>> rows = [{"user": 7, "price": 2.5}]
        >>> reader = Tabular(rows, numeric=["price"], categorical=["user"])
        >>> to_inputs({"user": "7", "price": None}, reader.vocabulary()["inputs"])["ids"].shape
        (1, 1)
    """
    kinds = {"table": _table, "criteo": _criteo, "slots": _slots}
    if not isinstance(description, Mapping) or description.get("format") not in kinds:
        raise ConfigError(
            f'Expected a reader\'s vocabulary()["inputs"], but got {description!r:.200}'
        )
    if description.get("version") != VERSION:
        raise ConfigError("These inputs are described by a later fleettrain. Upgrade this one.")
    if getattr(rows, "ndim", None) == 1 and hasattr(rows, "to_dict"):  # a row of a DataFrame
        rows = rows.to_dict()
    if isinstance(rows, Mapping) and any(v is None or np.isscalar(v) for v in rows.values()):
        rows = [rows]
    return kinds[description["format"]](InMemory(rows), description)


def _select(table: InMemory, names: list[str]) -> np.ndarray:
    """Find the columns, and return the numbers of the rows."""
    if table.header:
        table.select(names)
    else:
        table.columns = dict.fromkeys(names, pa.nulls(0))
    return np.arange(table.count())


def _table(table: InMemory, description: Mapping[str, Any]) -> dict[str, Any]:
    features = Features(description)
    rows = _select(table, features.names)
    return features.assemble([(features.encode(table.columns, table.error), rows)], len(rows))


def _convert(table: InMemory, name: str, convert: Callable[[pa.Array], Any]) -> Any:
    with blaming(table.error, name):
        return convert(table.columns[name])


def _criteo(table: InMemory, description: Mapping[str, Any]) -> dict[str, Any]:
    counts, tokens = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]
    _select(table, counts + tokens)
    dense = np.stack([_convert(table, name, finite) for name in counts], axis=1)
    values = np.stack([_convert(table, name, _hexadecimal) for name in tokens], axis=1)
    return {
        "dense": log_scale(np.nan_to_num(dense)).astype(np.float32),
        "ids": token_ids(values, description["buckets"]),
    }


def _hexadecimal(column: pa.Array) -> np.ndarray:
    tokens = [token.strip() for token in cells.text(column).to_pylist()]
    bad = np.array([not re.fullmatch("[0-9a-fA-F]{0,8}", token) for token in tokens], bool)
    cells.refuse(bad, column, "is not a token of up to 8 hexadecimal digits. Pass it as text.")
    return np.array([int(token or "-1", 16) for token in tokens], np.int64)


def _slots(table: InMemory, description: Mapping[str, Any]) -> dict[str, Any]:
    slots, widths = description["slots"], description["dense"]
    rows = _select(table, [*slots, *(name for name, _ in widths)])
    dense = [_convert(table, name, partial(_vector, width=width)) for name, width in widths]
    lists = [
        _convert(table, name, partial(list_ids, separator=None, convert=_id)) for name in slots
    ]
    joined = np.concatenate([np.empty((len(rows), 0)), *dense], axis=1)
    part = Encoded(joined, np.empty((0, len(rows)), np.int64), lists)
    inputs = assemble(
        [(part, rows)], np.empty((len(rows), 0), np.int64), joined.shape[1], len(slots)
    )
    return inputs if slots else {**inputs, "ids": Ragged(np.empty(0, np.int64), inputs["ids"])}


def _id(items: pa.Array) -> np.ndarray:
    texts = cells.text(items).to_pylist()
    found = [re.fullmatch(r"\s*([0-9]{1,20})(\.0)?\s*", text) for text in texts]
    values = [int(match[1]) if match else 2**64 for match in found]
    cells.refuse(
        np.array([v >= 2**64 for v in values]),
        items,
        "is not an id from 0 to 2**64 - 1. Hash it to one.",
    )
    return np.array(values, np.uint64).view(np.int64)


def _vector(column: pa.Array, width: int) -> np.ndarray:
    values, lengths = list_ids(column, None, finite)
    cells.refuse(
        (lengths != width) & (lengths > 0), column, f"is not {width} numbers. Give all, or None."
    )
    vectors = np.zeros((len(column), width))
    vectors[lengths > 0] = np.nan_to_num(values).reshape(-1, width)
    return vectors
