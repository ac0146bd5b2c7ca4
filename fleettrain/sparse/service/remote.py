"""A table whose rows are spread over servers."""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from fleettrain.sparse.service.client import Client
from fleettrain.sparse.table import kernels
from fleettrain.sparse.table.rules import Rule
from fleettrain.sparse.table.table import Rows, Spec, copy_of


class RemoteTable:
    """It has the methods of `Table`. Updates are queued until the client's next request."""

    def __init__(self, client: Client, key: str, spec: Spec) -> None:
        self.client, self.key = client, key
        # The garbage collector may run in the middle of a request, so it only leaves a note.
        weakref.finalize(self, client.unused.append, key)
        while client.unused:
            client.ask(dict.fromkeys(range(client.size), ("drop", client.unused.pop())))
        self.configure(spec)

    def __len__(self) -> int:
        return sum(rows for rows, *_ in self._everywhere("status"))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model takes its rows along."""
        return copy_of, (self.spec, self.slots, self.steps, self.clock, list(self.chunks()))

    @property
    def slots(self) -> int:
        return self._everywhere("status")[0][1]

    @property
    def steps(self) -> int:
        return max(steps for _, _, steps, _ in self._everywhere("status"))

    @property
    def clock(self) -> int:
        return max(clock for *_, clock in self._everywhere("status"))

    def checksum(self) -> int:
        return sum(self._everywhere("checksum")) % 2**64

    def configure(self, spec: Spec) -> None:
        self._everywhere("open", spec)
        self.spec = spec

    def clear(self, clock: int = 0) -> None:
        self._everywhere("clear", clock)

    def restart(self, slots: int, initial: float = 0.0, steps: int = 0) -> None:
        self._everywhere("restart", slots, initial, steps)

    def prune(self, min_count: int = 0, max_age: int | None = None) -> None:
        self._everywhere("prune", min_count, max_age)

    def read(self, ids: np.ndarray, training: bool = False) -> np.ndarray:
        order, answers = self._fetch("read", ids, training)
        return _in_order(order, answers)

    def export(self, ids: np.ndarray, initial: float = 0.0) -> Rows:
        order, answers = self._fetch("export", ids, initial)
        return Rows(*(_in_order(order, field) for field in zip(*answers, strict=True)))

    def write(self, rows: Rows) -> None:
        self.send("write", rows)
        self.client.flush()

    def assign(self, ids: np.ndarray, weights: np.ndarray, initial: float = 0.0) -> None:
        self.send("assign", (ids, weights), initial)
        self.client.flush()

    def chunks(self) -> Iterator[Rows]:
        for server in range(self.client.size):
            for number in itertools.count():
                rows = Rows(*self.client.ask({server: ("chunk", self.key, number)})[0])
                if not len(rows.ids):
                    break
                yield rows

    def update(self, ids: np.ndarray, grads: np.ndarray, rule: Rule) -> None:
        self.send("update", (ids, grads), rule)

    def staged_norm(self) -> float:
        return sum(self._everywhere("norm"))

    def commit(self, rule: Rule | None) -> None:
        for server in range(self.client.size):
            self.client.post(server, "commit", self.key, rule)

    def send(self, name: str, arrays: tuple[np.ndarray, ...], *arguments: Any) -> None:
        """Queue an operation for every server, with its rows of `arrays`, the first being ids."""
        for server, part in enumerate(self._parts(arrays[0])):
            rows = (array if part is None else array.take(part, 0) for array in arrays)
            self.client.post(server, name, self.key, *rows, *arguments)

    def _parts(self, ids: np.ndarray) -> list[Any]:
        if self.client.size == 1:
            return [None]
        owners = kernels.shard_of(np.ascontiguousarray(ids), self.client.size)
        return [np.flatnonzero(owners == server) for server in range(self.client.size)]

    def _fetch(self, name: str, ids: np.ndarray, argument: Any) -> tuple[list[Any], list[Any]]:
        parts = self._parts(ids)
        asked = [ids if part is None else ids[part] for part in parts]
        operations = {i: (name, self.key, own, argument) for i, own in enumerate(asked)}
        return parts, self.client.ask(operations)

    def _everywhere(self, name: str, *arguments: Any) -> list[Any]:
        return self.client.ask(dict.fromkeys(range(self.client.size), (name, self.key, *arguments)))


def _in_order(parts: list[Any], answers: Any) -> np.ndarray:
    if len(answers) == 1:
        return answers[0]
    whole = np.empty((sum(map(len, parts)), *answers[0].shape[1:]), answers[0].dtype)
    for part, answer in zip(parts, answers, strict=True):
        whole[part] = answer
    return whole
