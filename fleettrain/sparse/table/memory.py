"""Memory that grows in place, and how much of it the tables may take."""

import functools
import mmap
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

_SHARE = 0.8
_HUGE_PAGE = 2 << 20  # rows are read at random, which small pages make much slower
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def budget() -> int:
    """The bytes that all tables of a process may take: most of the host's or container's."""
    texts = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.exists()]
    limits = [int(text) for text in texts if text.isdigit()]
    return int(_SHARE * min([psutil.virtual_memory().total, *limits]))


class Column:
    """A matrix that gains rows without being copied.

    The kernel moves its pages to a larger mapping, and backs spare rows only once they are written.
    A view must be dropped before the column grows.
    """

    def __init__(self, width: int, dtype: type) -> None:
        self.width, self.dtype = width, dtype
        self.row_bytes = width * np.dtype(dtype).itemsize
        self._memory = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        self._last: np.ndarray | None = None  # the last view, since making one takes a while

    def view(self, rows: int) -> np.ndarray:
        """The first `rows` rows, after growing to hold them."""
        if self._last is not None and len(self._last) == rows:
            return self._last
        self._last = None
        if rows * self.row_bytes > len(self._memory):
            size = rows * self.row_bytes * 5 // 4
            self._memory.resize(size + (-size % _HUGE_PAGE if size > _HUGE_PAGE else 0))
            with suppress(OSError):  # a kernel may be built without huge pages
                self._memory.madvise(mmap.MADV_HUGEPAGE)
        flat: np.ndarray = np.frombuffer(self._memory, self.dtype, rows * self.width)
        self._last = flat.reshape(rows, self.width)
        return self._last
