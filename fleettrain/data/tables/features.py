"""From columns of raw values to a CTR model's `dense` and `ids`. Nothing here imports Paddle."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numba import uint64

from fleettrain.core.ragged import Ragged
from fleettrain.data.clicks.native import FLOAT32_MAX, kernel, preload
from fleettrain.data.tables import cells
from fleettrain.data.tables.file import Columns
from fleettrain.data.tables.hashing import Hasher

VERSION = 1  # of a description, and so of the hash
#: Makes the error for a row of some columns, a column's name and a cause.
Blame = Callable[[int, str, str], Exception]
Allocate = Callable[..., np.ndarray]  # as np.empty


class Encoded(NamedTuple):
    """Some rows, column by column."""

    dense: np.ndarray  # [rows, numeric columns]
    singles: np.ndarray  # [categorical columns, rows]
    lists: list[Ragged]  # one for each list column


@contextmanager
def blaming(blame: Blame, name: str) -> Iterator[None]:
    try:
        yield
    except cells.BadCell as bad:
        raise blame(bad.row, name, bad.cause) from None


def finite(column: pa.Array, decimal: str = ".") -> np.ndarray:
    """`cells.numbers`, for values that float32 must hold."""
    try:
        values = cells.numbers(column, decimal)
    except cells.BadCell as bad:
        if decimal == "." and re.match(r"'[^']*[0-9],[0-9]", bad.cause):
            bad.cause += '. If the comma is a decimal mark, give Tabular decimal=",".'
        raise
    cells.refuse(
        np.abs(values) > FLOAT32_MAX,
        column,
        "is not a finite float32 number. Correct it, or leave it empty.",
    )
    return values


def log_scale(values: np.ndarray) -> np.ndarray:
    """Brings counts and prices near 1 without statistics, so every day and every server agree."""
    return np.copysign(np.log1p(np.abs(values)), values)


def list_ids(
    column: pa.Array, separator: str | None, convert: Callable[[pa.Array], np.ndarray]
) -> Ragged:
    """`convert` of the items of a list column. Its errors come to name the row of the list."""
    items, lengths = cells.lists(column, separator)
    try:
        return Ragged(convert(items), lengths)
    except cells.BadCell as bad:
        row = lengths.cumsum().searchsorted(bad.row, side="right")
        raise cells.BadCell(row, bad.cause) from None


class Features:
    """Converts columns as a `Tabular`'s description says."""

    def __init__(self, description: Mapping[str, Any], decimal: str = ".") -> None:
        self.numeric: list[str] = description["numeric"]
        self.categorical: list[str] = description["categorical"]
        self.lists: list[str] = description["lists"]
        self.names = [*self.numeric, *self.categorical, *self.lists]
        self._log, self._decimal = description["scale"] == "log", decimal
        self._separator = description["list_separator"]
        self._hashers = {
            name: Hasher(description["share_ids"].get(name, name))
            for name in [*self.categorical, *self.lists]
        }

    def encode(self, columns: Columns, blame: Blame, allocate: Allocate = np.empty) -> Encoded:
        rows, name = len(columns[self.names[0]]), ""
        dense = np.empty((rows, len(self.numeric)), np.float32)
        singles, lists = allocate((len(self.categorical), rows), np.int64), []
        try:
            for place, name in enumerate(self.numeric):
                values = finite(columns[name], self._decimal)
                values = np.where(np.isnan(values), 0, values)
                dense[:, place] = log_scale(values) if self._log else values
            for name, out in zip(self.categorical, singles, strict=True):
                self._hashers[name](columns[name], out)
            for name in self.lists:
                lists.append(self._list(columns[name], self._hashers[name]))
        except cells.BadCell as bad:
            raise blame(bad.row, name, bad.cause) from None
        return Encoded(dense, singles, lists)

    def _list(self, column: pa.Array, hasher: Hasher) -> Ragged:
        ids, lengths = list_ids(column, self._separator, hasher)
        if (missing := ids == hasher.missing).any():
            owners = np.repeat(np.arange(len(lengths)), lengths)[missing]
            return Ragged(ids[~missing], lengths - np.bincount(owners, minlength=len(lengths)))
        return Ragged(ids, lengths)

    def assemble(
        self,
        parts: Iterable[tuple[Encoded, np.ndarray]],
        rows: int,
        allocate: Allocate = np.empty,
    ) -> dict[str, Any]:
        """`dense` and `ids`, with the rows of each part in the places that come with it."""
        ids = allocate((rows, len(self.categorical)), np.int64)
        return assemble(parts, ids, len(self.numeric), len(self.lists))


def assemble(
    parts: Iterable[tuple[Encoded, np.ndarray]], ids: np.ndarray, numeric: int, lists: int
) -> dict[str, Any]:
    """`ids` is room for the categorical columns of all rows."""
    rows, singles = ids.shape
    dense = np.empty((rows, numeric), np.float32)
    lengths = np.ones((rows, singles + lists if lists else 0), np.int64)
    waiting = []  # until the lengths of all rows are known
    for part, places in parts:
        if numeric:
            dense[places] = part.dense
        _scatter(part.singles, places, ids)
        for slot, ragged in enumerate(part.lists, singles):
            lengths[places, slot] = ragged.lengths
            waiting.append((ragged, places, slot))
    if not lists:
        return {"dense": dense, "ids": ids}
    starts = lengths.cumsum().reshape(lengths.shape) - lengths
    flat = np.empty(lengths.sum(), np.int64)
    _spread(ids.reshape(-1), np.full(rows, singles), starts[:, 0].copy(), flat)
    for ragged, places, slot in waiting:
        _spread(ragged.ids, ragged.lengths, starts[places, slot], flat)
    return {"dense": dense, "ids": Ragged(flat, lengths)}


@kernel
def _scatter(columns: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    size = 8 * len(columns)
    for row in range(len(places)):
        if row + 8 < len(places):  # shuffled rows lie far apart
            ahead = np.int64(out.ctypes.data) + places[row + 8] * size
            for address in range(ahead, ahead + size + 56, 64):
                preload(address)
        place = uint64(places[row])
        for slot in range(len(columns)):
            out[place, slot] = columns[slot, row]


@kernel
def _spread(ids: np.ndarray, lengths: np.ndarray, starts: np.ndarray, out: np.ndarray) -> None:
    at = 0
    for row in range(len(lengths)):
        for item in range(lengths[row]):
            out[starts[row] + item] = ids[at + item]
        at += lengths[row]
