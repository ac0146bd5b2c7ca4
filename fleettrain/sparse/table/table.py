"""A growing table of rows, found by 64-bit id."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from fleettrain.sparse.table import kernels
from fleettrain.sparse.table.memory import Column, budget
from fleettrain.sparse.table.protocol import Initial, Rows, RowStore, Spec, Status
from fleettrain.sparse.table.rules import STATE, Rule

CHUNK_BYTES = 16 << 20
MAX_DIM = 1 << 16
_MAX_ROWS = 2**31 - 1
_INDEX_BYTES = 12  # for each row, at most
_TABLES: "weakref.WeakSet[Table]" = weakref.WeakSet()


def check(array: Any, dtype: type, *shape: int) -> None:
    """The kernels trust their arguments, and these may come from a file or the network."""
    if not isinstance(array, np.ndarray) or array.dtype != dtype or array.shape != shape:
        found = f"{array.dtype} {array.shape}" if isinstance(array, np.ndarray) else type(array)
        raise ValueError(f"expected an array of {np.dtype(dtype)} {shape}, not {found}")


class Table(RowStore):
    """The rows that one process holds: a whole table, or a shard of one. Not thread-safe.

    Reading never adds a row. Since a first value follows from the seed and the id, the row can
    wait for its first update.
    """

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.configure(spec)
        self.clear()
        _TABLES.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy_of, (self.spec, self.status(), list(self.chunks()))

    def status(self) -> Status:
        return Status(self._size, self.slots, self.steps, self.clock)

    def configure(self, spec: Spec) -> None:
        if not 0 < spec.dim <= MAX_DIM or spec.dim != self.spec.dim:
            raise ValueError(f"a row holds a fixed number of values, 1 to {MAX_DIM}: {spec.dim}")
        if spec.max_bytes is not None and spec.max_bytes <= 0:
            raise ValueError(f"max_bytes must be above zero, not {spec.max_bytes}")
        if spec.distribution:
            spec.distribution.check()
        self.spec = spec

    def clear(self, clock: int = 0) -> None:
        if not 0 <= clock < 2**32:
            raise ValueError(f"no table has had {clock} updates")
        self._size, self.clock = 0, clock
        self._index = kernels.new_index(0)
        self._ids, self._usage = Column(1, np.int64), Column(2, np.uint32)
        self._weights = Column(self.spec.dim, np.float32)
        self.restart(0)

    def empty(self) -> None:
        """Drop every row, but keep their memory and the optimizer's place."""
        self._size = 0
        self._index.fill(-1)

    def restart(self, slots: int, initial: Initial = 0.0, steps: int = 0) -> None:
        if not 0 <= slots <= 8 or not 0 <= steps < 2**32:
            raise ValueError(f"no optimizer has {slots} values per weight after {steps} steps")
        self._check_room(self._size, slots)
        self.slots, self.steps = slots, steps
        self._state = Column(slots * self.spec.dim, np.float32)
        self._rows().state[:] = initial

    def has(self, ids: np.ndarray) -> np.ndarray:
        """Whether each id has a row."""
        return self._find(ids) >= 0

    def read(self, ids: np.ndarray, training: bool = False) -> np.ndarray:
        return self._gather(self._find(ids), ids, training)

    def export(self, ids: np.ndarray, initial: Initial = 0.0) -> Rows:
        found = self._find(ids)
        state = np.full((len(ids), self._state.width), initial, np.float32)
        usage = np.zeros((len(ids), 2), np.uint32)
        known, rows = found >= 0, self._rows()
        state[known], usage[known] = rows.state[found[known]], rows.usage[found[known]]
        return Rows(ids, self._gather(found, ids, True), state, usage)

    def update(self, ids: np.ndarray, grads: np.ndarray, rule: Rule) -> None:
        check(grads, np.float32, len(ids), self.spec.dim)
        if len(STATE[rule.kind]) != self.slots:
            raise ValueError(f"table {self.spec.name!r} was not prepared for {rule.kind}")
        found = self._claim(ids, rule.initial)
        rows = self._rows()
        rule.apply(rows.weights, rows.state, found, grads, self.steps + 1)
        self.steps, self.clock = self.steps + 1, self.clock + 1
        kernels.touch(rows.usage, found, self.clock)

    def update_with(
        self, ids: np.ndarray, grads: np.ndarray, step: Callable[..., None], initial: Initial
    ) -> None:
        """`update`, by a function that changes copies of the rows' weights and state in place."""
        rows = self.export(ids, initial)
        step(rows.weights, rows.state, grads)
        self.steps, self.clock = self.steps + 1, self.clock + 1
        kernels.touch(rows.usage, np.arange(len(ids)), self.clock)
        self.write(rows)

    def write(self, rows: Rows) -> None:
        self.check_rows(rows)
        found = self._claim(rows.ids, 0.0)
        for column, values in zip(self._rows()[1:], rows[1:], strict=True):
            column[found] = values

    def assign(self, ids: np.ndarray, weights: np.ndarray, initial: Initial = 0.0) -> None:
        check(weights, np.float32, len(ids), self.spec.dim)
        found = self._claim(ids, initial)
        self._rows().weights[found] = weights

    def chunk(self, number: int) -> Rows:
        """A copy of one run of rows, which is empty past the end."""
        count = max(1, CHUNK_BYTES // self._row_bytes(self.slots))
        part = self._rows().take(slice(number * count, (number + 1) * count))
        return Rows(*(field.copy() for field in part))

    def chunks(self) -> Iterator[Rows]:
        number = 0
        while len((rows := self.chunk(number)).ids):
            yield rows
            number += 1

    def prune(self, min_count: int = 0, max_age: int | None = None) -> None:
        oldest = 0 if max_age is None else max(0, self.clock - max_age + 1)
        kept = 0
        for rows in self.chunks():
            rows = rows.take((rows.usage[:, 0] >= min_count) & (rows.usage[:, 1] >= oldest))
            for column, values in zip(self._rows(), rows, strict=True):
                column[kept : kept + len(values)] = values
            kept += len(rows.ids)
        self._size = kept
        self._reindex()

    def checksum(self) -> int:
        return kernels.checksum(self._keys(), self._weights.view(self._size))

    def check_rows(self, rows: Rows) -> None:
        """Raise a ValueError unless the arrays have this table's types and widths."""
        count = len(rows.ids)
        check(rows.ids, np.int64, count)
        check(rows.weights, np.float32, count, self.spec.dim)
        check(rows.state, np.float32, count, self._state.width)
        check(rows.usage, np.uint32, count, 2)

    def _rows(self) -> Rows:
        columns = (self._weights, self._state, self._usage)
        return Rows(self._keys(), *(column.view(self._size) for column in columns))

    def _keys(self) -> np.ndarray:
        return self._ids.view(self._size).reshape(-1)

    def _find(self, ids: np.ndarray) -> np.ndarray:
        check(ids, np.int64, len(ids))
        return kernels.find(self._index, self._keys(), np.ascontiguousarray(ids))

    def _gather(self, found: np.ndarray, ids: np.ndarray, training: bool) -> np.ndarray:
        spec, weights = self.spec, self._weights.view(self._size)
        scale = (1.0 if spec.distribution else spec.init_scale) * training
        values = kernels.gather(weights, found, np.ascontiguousarray(ids), spec.seed, scale)
        if training and spec.distribution:
            spec.distribution.transform(values, found)
        return values

    def _claim(self, ids: np.ndarray, initial: Initial) -> np.ndarray:
        """The row of each id, after adding those that are missing."""
        found = self._find(ids)
        missing = np.flatnonzero(found < 0)
        if len(missing):
            new, inverse = kernels.distinct(ids[missing])
            start = self._size
            self._check_room(start + len(new), self.slots)
            first = self._gather(np.full(len(new), -1), new, True)
            self._size += len(new)
            for column, values in zip(self._rows(), (new, first, initial, 0), strict=True):
                column[start:] = values
            if self._size * 3 > len(self._index) * 2:
                self._reindex()
            else:
                kernels.link(self._index, self._keys(), start)
            found[missing] = start + inverse
        return found

    def _reindex(self) -> None:
        del self._index  # first, so that the old and the new never take memory together
        self._index = kernels.new_index(self._size)
        kernels.link(self._index, self._keys(), 0)

    def _row_bytes(self, slots: int) -> int:
        return 16 + _INDEX_BYTES + 4 * self.spec.dim * (1 + slots)

    def _check_room(self, rows: int, slots: int) -> None:
        others = sum(t._size * t._row_bytes(t.slots) for t in list(_TABLES) if t is not self)
        limit = self.spec.max_bytes or max(0, budget() - others)
        if rows * self._row_bytes(slots) > limit or rows > _MAX_ROWS:
            raise MemoryError(
                f"table {self.spec.name!r} is full: {rows:,} rows of {self._row_bytes(slots)} "
                f"bytes pass its limit of {limit:,} bytes or {_MAX_ROWS:,} rows in one process. "
                "Add servers, drop rare or stale ids with prune(), or raise max_bytes."
            )


def copy_of(spec: Spec, status: Status, chunks: Iterable[Rows]) -> Table:
    """A table in this process, from the contents of any."""
    fill(table := Table(spec), status, chunks)
    return table


def fill(table: RowStore, status: Status, chunks: Iterable[Rows]) -> None:
    """Give `table` the contents of another."""
    table.clear(status.clock)
    table.restart(status.slots, steps=status.steps)
    for rows in chunks:
        table.write(rows)
