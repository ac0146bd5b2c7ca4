"""A growing table of rows, found by 64-bit id."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from fleettrain.sparse.table import kernels
from fleettrain.sparse.table.memory import Column, budget
from fleettrain.sparse.table.protocol import Counts, Initial, Rows, RowStore, Spec, Status
from fleettrain.sparse.table.rules import STATE, Rule
from fleettrain.sparse.table.waiting import ENTRY_BYTES, MAX_COUNT, Waiting

CHUNK_BYTES = 16 << 20
MAX_DIM = 1 << 16
_MAX_ROWS = 2**31 - 1
_SWEEPS = 4  # how often stale ids are looked for within `max_age` updates
_Run = TypeVar("_Run", Rows, Counts)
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
        return copy_of, (self.spec, self.status(), list(self.chunks()), list(self.waiting()))

    def status(self) -> Status:
        return Status(self._size, self.slots, self.steps, self.clock, len(self._waiting))

    def configure(self, spec: Spec) -> None:
        if not 0 < spec.dim <= MAX_DIM or spec.dim != self.spec.dim:
            raise ValueError(f"a row holds a fixed number of values, 1 to {MAX_DIM}: {spec.dim}")
        if spec.max_bytes is not None and spec.max_bytes <= 0:
            raise ValueError(f"max_bytes must be above zero, not {spec.max_bytes}")
        if not 1 <= spec.min_count <= MAX_COUNT:
            raise ValueError(f"min_count must be from 1 to {MAX_COUNT:,}, not {spec.min_count}")
        if spec.max_age is not None and spec.max_age < 1:
            raise ValueError(f"max_age must be at least 1, not {spec.max_age}")
        if spec.distribution:
            spec.distribution.check()
        self.spec = spec

    def clear(self, clock: int = 0) -> None:
        if not 0 <= clock < 2**32:
            raise ValueError(f"no table has had {clock} updates")
        self._size, self.clock = 0, clock
        self._index, self._waiting = kernels.new_index(0), Waiting()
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
        return self._gather(self._find(ids), ids, training and self.spec.min_count == 1)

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
        ids, grads = self._admitted(ids, grads)
        found = self._claim(ids, rule.initial)
        rows = self._rows()
        rule.apply(rows.weights, rows.state, found, grads, self.steps + 1)
        kernels.touch(rows.usage, found, self.clock + 1)
        self.advance(1)

    def update_with(
        self, ids: np.ndarray, grads: np.ndarray, step: Callable[..., None], initial: Initial
    ) -> None:
        """`update`, by a function that changes copies of the rows' weights and state in place."""
        ids, grads = self._admitted(ids, grads)
        if len(ids):
            rows = self.export(ids, initial)
            step(rows.weights, rows.state, grads)
            kernels.touch(rows.usage, np.arange(len(ids)), self.clock + 1)
            self.write(rows)
        self.advance(1)

    def advance(self, updates: int) -> None:
        """Move the clock on. It alone decides when to evict, so shards and resumed runs agree."""
        self.steps, self.clock = self.steps + updates, self.clock + updates
        if (age := self.spec.max_age) and self.clock % max(1, age // _SWEEPS) < updates:
            self.prune(max_age=age)

    def count(self, ids: np.ndarray, counts: np.ndarray, initial: Initial = 0.0) -> None:
        check(counts, np.uint32, len(ids))
        without_row = self._find(ids) < 0
        ids, totals = self._wait(ids[without_row], counts[without_row], self.clock + 1)
        found = self._claim(ids[totals >= self.spec.min_count], initial)
        self._usage.view(self._size)[found, 1] = self.clock + 1

    def write_waiting(self, waiting: Counts) -> None:
        for field, dtype in zip(waiting, (np.int64, np.uint32, np.uint32), strict=True):
            check(field, dtype, len(waiting.ids))
        if len(kernels.distinct(np.ascontiguousarray(waiting.ids))[0]) < len(waiting.ids):
            raise ValueError("an id is waiting twice")
        self._wait(*waiting)

    def waiting_chunk(self, number: int) -> Counts:
        """A copy of one run of waiting ids, which is empty past the end."""
        count = max(1, CHUNK_BYTES // ENTRY_BYTES)
        return self._waiting.run(slice(number * count, (number + 1) * count))

    def waiting(self) -> Iterator[Counts]:
        return runs(self.waiting_chunk)

    def write(self, rows: Rows) -> None:
        self.check_rows(rows)
        found = self._claim(rows.ids, 0.0)
        for column, values in zip(self._rows()[1:], rows[1:], strict=True):
            column[found] = values

    def assign(self, ids: np.ndarray, weights: np.ndarray, initial: Initial = 0.0) -> None:
        check(weights, np.float32, len(ids), self.spec.dim)
        found = self._claim(ids, initial)
        rows = self._rows()
        rows.weights[found], rows.usage[found, 1] = weights, self.clock

    def chunk(self, number: int) -> Rows:
        """A copy of one run of rows, which is empty past the end."""
        count = max(1, CHUNK_BYTES // self._row_bytes(self.slots))
        part = self._rows().take(slice(number * count, (number + 1) * count))
        return Rows(*(field.copy() for field in part))

    def chunks(self) -> Iterator[Rows]:
        return runs(self.chunk)

    def prune(self, min_count: int = 0, max_age: int | None = None) -> None:
        oldest = 0 if max_age is None else max(0, self.clock - max_age + 1)
        rows = self._rows()
        kept = kernels.compact(rows, (rows.usage[:, 0] >= min_count) & (rows.usage[:, 1] >= oldest))
        if kept < self._size:
            self._size = kept
            self._reindex()
        self._waiting.prune(oldest)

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
        n = self._size
        return Rows(self._keys(), self._weights.view(n), self._state.view(n), self._usage.view(n))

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

    def _admitted(self, ids: np.ndarray, grads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.spec.min_count == 1:
            return ids, grads
        known = self.has(ids)
        return ids[known], grads[known]

    def _wait(
        self, ids: np.ndarray, counts: np.ndarray, clock: int | np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The distinct ids, and how often each has now occurred."""
        ids, inverse = kernels.distinct(np.ascontiguousarray(ids))
        self._check_room(self._size, self.slots, len(ids))
        return ids, self._waiting.add(ids, np.bincount(inverse, counts, len(ids)), clock)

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
            if kernels.is_crowded(self._index, self._size):
                self._reindex()
            else:
                kernels.link(self._index, self._keys(), start)
            found[missing] = start + inverse
            if self._waiting.entries:
                self._waiting.discard(new)
        return found

    def _reindex(self) -> None:
        del self._index  # first, so that the old and the new never take memory together
        self._index = kernels.index_of(self._keys())

    def _row_bytes(self, slots: int) -> int:
        return 16 + kernels.INDEX_BYTES + 4 * self.spec.dim * (1 + slots)

    def _bytes(self) -> int:
        return self._size * self._row_bytes(self.slots) + self._waiting.entries * ENTRY_BYTES

    def _check_room(self, rows: int, slots: int, more_waiting: int = 0) -> None:
        waiting = self._waiting.entries + more_waiting
        size = rows * self._row_bytes(slots) + waiting * ENTRY_BYTES
        others = sum([table._bytes() for table in list(_TABLES) if table is not self])
        limit = self.spec.max_bytes or max(0, budget() - others)
        if size > limit or max(rows, waiting) > _MAX_ROWS:
            also = f" and {waiting:,} waiting ids" if waiting else ""
            raise MemoryError(
                f"table {self.spec.name!r} is full: {rows:,} rows of {self._row_bytes(slots)} "
                f"bytes{also} pass its limit of {limit:,} bytes or {_MAX_ROWS:,} rows in one "
                "process. Add servers, drop rare or stale ids with min_count=, max_age= or "
                "prune(), or raise max_bytes."
            )


def runs(chunk: Callable[[int], _Run]) -> Iterator[_Run]:
    """`chunk(0)`, `chunk(1)` and so on, up to the first that is empty."""
    return itertools.takewhile(lambda run: len(run.ids), map(chunk, itertools.count()))


def copy_of(spec: Spec, status: Status, chunks: Iterable[Rows], waiting: Iterable[Counts]) -> Table:
    """A table in this process, from the contents of any."""
    fill(table := Table(spec), status, chunks, waiting)
    return table


def fill(
    table: RowStore, status: Status, chunks: Iterable[Rows], waiting: Iterable[Counts] = ()
) -> None:
    """Give `table` the contents of another."""
    table.clear(status.clock)
    table.restart(status.slots, steps=status.steps)
    for rows in chunks:
        table.write(rows)
    for counts in waiting:
        table.write_waiting(counts)
