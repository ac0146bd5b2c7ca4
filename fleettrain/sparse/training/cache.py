"""Training rows locally for a while, and then sending the servers what changed."""

from typing import Any

import numpy as np

from fleettrain.sparse.service.remote import RemoteTable
from fleettrain.sparse.table.rules import Rule
from fleettrain.sparse.table.table import CHUNK_BYTES, Rows, Table


class Cache:
    """Stands in for a remote table. It holds only the rows used since the last exchange."""

    def __init__(self, remote: RemoteTable, initial: float) -> None:
        self.remote, self._initial = remote, initial
        self._local = Table(remote.spec)
        self._fetched: list[Rows] = []
        self.reset()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.remote, name)

    def __len__(self) -> int:
        return len(self.remote)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.remote.__reduce__()

    def reset(self) -> None:
        """Start from what the servers hold."""
        self._fetched = []
        self._local.clear()
        self._local.restart(self.remote.slots, steps=self.remote.steps)

    def read(self, ids: np.ndarray, training: bool = False) -> np.ndarray:
        if not training:
            return self.remote.read(ids)
        self._fetch(ids)
        return self._local.read(ids)

    def update(self, ids: np.ndarray, grads: np.ndarray, rule: Rule) -> None:
        self._fetch(ids)
        self._local.update(ids, grads, rule)

    def exchange(self) -> None:
        """Send the changes, perhaps with the client's next request, and forget the rows."""
        queued = 0
        for before in self._fetched:
            after = self._local.export(before.ids)
            change = before._replace(weights=after.weights - before.weights, state=after.state)
            change = change.take(after.usage[:, 0] > before.usage[:, 0])
            self.remote.send("merge", change, self._local.steps)
            if (queued := queued + sum(field.nbytes for field in change)) > CHUNK_BYTES:
                self.remote.client.flush()
                queued = 0
        self._fetched = []
        self._local.empty()

    def _fetch(self, ids: np.ndarray) -> None:
        if len(missing := ids[~self._local.has(ids)]):
            rows = self.remote.export(missing, self._initial)
            self._local.write(rows)
            self._fetched.append(rows)
