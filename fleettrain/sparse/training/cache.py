"""Training rows locally for a while, and then sending the servers what changed."""

from collections.abc import Callable

import numpy as np

from fleettrain.sparse.table.protocol import Initial, Rows, SharedRowStore
from fleettrain.sparse.table.table import CHUNK_BYTES, Table, fill


class Cache:
    """Takes a shared table's training. It holds only the rows used since the last exchange."""

    def __init__(self, remote: SharedRowStore, initial: Initial) -> None:
        self._remote, self._initial = remote, initial
        self._local = Table(remote.spec._replace(max_age=None))  # the servers evict
        self.reset()

    def reset(self) -> None:
        """Start from what the servers hold."""
        self._fetched: list[Rows] = []
        self._waiting = np.empty(0, np.int64)  # ids for which the servers had no row
        fill(self._local, self._remote.status(), ())

    def holding(self, ids: np.ndarray) -> Table:
        """The local table, once it has the rows of `ids`."""
        self.fetch(ids)()
        return self._local

    def missing(self, ids: np.ndarray) -> np.ndarray:
        """Those of `ids` that the servers must be asked for."""
        ids = ids[~self._local.has(ids)]
        return ids[~np.isin(ids, self._waiting)] if len(self._waiting) and len(ids) else ids

    def fetch(self, ids: np.ndarray) -> Callable[[], None]:
        """Queue a request for the rows of distinct ids. Calling the result takes them in."""
        if not len(missing := self.missing(ids)):
            return lambda: None
        has = self._remote.has_later(missing) if self._remote.spec.min_count > 1 else None
        export = self._remote.export_later(missing, self._initial)

        def receive() -> None:
            rows = export()
            if has:
                admitted = has()
                self._waiting = np.append(self._waiting, missing[~admitted])
                rows = rows.take(admitted)
            self._local.write(rows)
            self._fetched.append(rows)

        return receive

    def exchange(self) -> None:
        """Send the changes, perhaps with the client's next request, and forget the rows."""
        queued = 0
        for before in self._fetched:
            after = self._local.export(before.ids)
            change = before._replace(weights=after.weights - before.weights, state=after.state)
            change = change.take(after.usage[:, 0] > before.usage[:, 0])
            self._remote.merge(change, self._local.steps)
            if (queued := queued + sum(field.nbytes for field in change)) > CHUNK_BYTES:
                self._remote.flush()
                queued = 0
        self._fetched, self._waiting = [], self._waiting[:0]
        self._local.empty()
