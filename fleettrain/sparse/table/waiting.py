"""The ids that have not yet occurred often enough to get a row."""

import numpy as np

from fleettrain.sparse.table import kernels
from fleettrain.sparse.table.memory import Column
from fleettrain.sparse.table.protocol import Counts

MAX_COUNT = 2**16 - 1
ENTRY_BYTES = 14 + kernels.INDEX_BYTES  # at most


class Waiting:
    """Exact counts: a sketch would admit other ids on another number of shards.

    An id that leaves keeps its entry, with a count of zero, until there are many such.
    """

    def __init__(self) -> None:
        self.entries = self._left = 0
        self._columns = Column(1, np.int64), Column(1, np.uint16), Column(1, np.uint32)
        self._index = kernels.new_index(0)

    def __len__(self) -> int:
        return self.entries - self._left

    def add(self, ids: np.ndarray, counts: np.ndarray, clock: int | np.ndarray) -> np.ndarray:
        """Count more occurrences of distinct ids, seen at `clock`. Returns their totals."""
        found = kernels.find(self._index, self._view().ids, ids)
        new, start = np.flatnonzero(found < 0), self.entries
        self.entries, self._left = start + len(new), self._left + len(new)
        found[new] = np.arange(start, self.entries)
        own = self._view()
        own.ids[start:], own.counts[start:] = ids[new], 0
        if kernels.is_crowded(self._index, self.entries):
            self._reindex()
        else:
            kernels.link(self._index, own.ids, start)
        before = own.counts[found]
        totals = np.minimum(before + counts.astype(np.int64), MAX_COUNT)
        self._left -= int(np.count_nonzero(totals) - np.count_nonzero(before))
        own.counts[found], own.seen[found] = totals, clock
        return totals

    def discard(self, ids: np.ndarray) -> None:
        """Forget those of some distinct ids that are waiting."""
        own = self._view()
        found = kernels.find(self._index, own.ids, ids)
        found = found[found >= 0]
        self._left += int(np.count_nonzero(own.counts[found]))
        own.counts[found] = 0
        if self._left > 1024 + self.entries // 4:
            self.prune()

    def prune(self, oldest: int = 0) -> None:
        """Forget the ids that were last seen before `oldest`, and free the unused entries."""
        own = self._view()
        kept = kernels.compact(own, (own.counts > 0) & (own.seen >= oldest))
        if kept < self.entries:
            self.entries, self._left = kept, 0
            self._reindex()

    def run(self, which: slice) -> Counts:
        """A copy of some of the waiting ids."""
        if self._left:
            self.prune()
        ids, counts, seen = (field[which] for field in self._view())
        return Counts(ids.copy(), counts.astype(np.uint32), seen.copy())

    def _view(self) -> Counts:
        return Counts(*(column.view(self.entries).reshape(-1) for column in self._columns))

    def _reindex(self) -> None:
        del self._index  # first, so that the old and the new never take memory together
        self._index = kernels.index_of(self._view().ids)
