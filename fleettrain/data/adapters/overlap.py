"""Whether several readers of a stream have read the same rows, in bounded memory."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

_MAX_KEPT = 4096


class RowSample:
    """Counts the rows whose checksum is small, so that every reader picks the same ones."""

    def __init__(self) -> None:
        self._limit = 2**32
        self._counts: Counter[int] = Counter()

    def add(self, checksums: Iterable[int]) -> None:
        mixed = (checksum * 2654435761 % 2**32 for checksum in checksums)
        self._counts.update(key for key in mixed if key < self._limit)
        while len(self._counts) > _MAX_KEPT:
            self._limit //= 2
            self._counts = Counter({k: n for k, n in self._counts.items() if k < self._limit})

    def table(self) -> np.ndarray:
        """The limit, and then each checksum with its count."""
        return np.array([(self._limit, 0), *sorted(self._counts.items())], np.int64)


def overlap(tables: Sequence[np.ndarray]) -> bool:
    """Whether readers share more rows than the data's own duplicates, or padding, explain.

    Duplicates fall within one share as readily as into two. Rows read twice fall only into two.
    """
    limit = min(table[0, 0] for table in tables)
    keys, counts = np.concatenate([table[table[:, 0] < limit] for table in tables]).T
    totals = np.bincount(np.unique(keys, return_inverse=True)[1], counts)
    own, rows = np.square(counts, dtype=float).sum(), counts.sum()
    across, within = np.square(totals).sum() - own, own - rows
    return bool(across / max(len(tables) - 1, 1) - within > max(2, rows / 50))
