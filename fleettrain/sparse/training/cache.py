"""Training rows locally for a while, and then sending the servers what changed."""

import numpy as np

from fleettrain.sparse.table.protocol import Initial, Rows, SharedRowStore
from fleettrain.sparse.table.table import CHUNK_BYTES, Table, fill


class Cache:
    """Takes a shared table's training. It holds only the rows used since the last exchange."""

    def __init__(self, remote: SharedRowStore, initial: Initial) -> None:
        self._remote, self._initial, self._local = remote, initial, Table(remote.spec)
        self.reset()

    def reset(self) -> None:
        """Start from what the servers hold."""
        self._fetched: list[Rows] = []
        fill(self._local, self._remote.status(), ())

    def holding(self, ids: np.ndarray) -> Table:
        """The local table, once it has the rows of `ids`."""
        if len(missing := ids[~self._local.has(ids)]):
            rows = self._remote.export(missing, self._initial)
            self._local.write(rows)
            self._fetched.append(rows)
        return self._local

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
        self._fetched = []
        self._local.empty()
