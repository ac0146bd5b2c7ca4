"""A table whose rows are spread over servers."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from fleettrain.sparse.service.client import Client
from fleettrain.sparse.service.operations import on_shard, on_table
from fleettrain.sparse.service.shard import Shard
from fleettrain.sparse.service.wire import Operation
from fleettrain.sparse.table import kernels, staleness
from fleettrain.sparse.table.protocol import Counts, Initial, Rows, SharedRowStore, Spec, Status
from fleettrain.sparse.table.rules import Rule
from fleettrain.sparse.table.table import Table, copy_of, runs


class RemoteTable(SharedRowStore):
    """It only routes: each id goes to the shard that owns it, where a `Table` does the work."""

    def __init__(self, client: Client, key: str, spec: Spec) -> None:
        self.client, self.key = client, key
        # The garbage collector may run in the middle of a request, so it only leaves a note.
        weakref.finalize(self, client.unused.append, key)
        while client.unused:
            self._everywhere(on_shard(Shard.drop, client.unused.pop()))
        self.configure(spec)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model takes its rows along."""
        return copy_of, (self.spec, self.status(), list(self.chunks()), list(self.waiting()))

    def status(self) -> Status:
        parts = self._everywhere(on_table(self.key, Table.status))
        rows, slots, steps, clock, waiting = zip(*parts, strict=True)
        return Status(sum(rows), max(slots), max(steps), max(clock), sum(waiting))

    def checksum(self) -> int:
        return sum(self._everywhere(on_table(self.key, Table.checksum))) % 2**64

    def configure(self, spec: Spec) -> None:
        self._everywhere(on_shard(Shard.open, self.key, spec))
        self.spec = spec

    def clear(self, clock: int = 0) -> None:
        self._everywhere(on_table(self.key, Table.clear, clock))

    def restart(self, slots: int, initial: Initial = 0.0, steps: int = 0) -> None:
        self._everywhere(on_table(self.key, Table.restart, slots, initial, steps))

    def prune(self, min_count: int = 0, max_age: int | None = None) -> None:
        self._everywhere(on_table(self.key, Table.prune, min_count, max_age))

    def read(self, ids: np.ndarray, training: bool = False) -> np.ndarray:
        return self.read_later(ids, training)()

    def read_later(self, ids: np.ndarray, training: bool) -> Callable[[], np.ndarray]:
        parts, answers = self._later(ids, on_table(self.key, Table.read, ids, training))
        return lambda: _in_order(parts, answers())

    def has_later(self, ids: np.ndarray) -> Callable[[], np.ndarray]:
        parts, answers = self._later(ids, on_table(self.key, Table.has, ids))
        return lambda: _in_order(parts, answers())

    def export(self, ids: np.ndarray, initial: Initial = 0.0) -> Rows:
        return self.export_later(ids, initial)()

    def export_later(self, ids: np.ndarray, initial: Initial) -> Callable[[], Rows]:
        parts, answers = self._later(ids, on_table(self.key, Table.export, ids, initial))
        return lambda: Rows(*(_in_order(parts, field) for field in zip(*answers(), strict=True)))

    def write(self, rows: Rows) -> None:
        self._ask(rows.ids, on_table(self.key, Table.write, rows))

    def assign(self, ids: np.ndarray, weights: np.ndarray, initial: Initial = 0.0) -> None:
        self._ask(ids, on_table(self.key, Table.assign, ids, weights, initial))

    def chunks(self) -> Iterator[Rows]:
        for server in range(self.client.size):
            yield from runs(partial(self._chunk, server))

    def waiting(self) -> Iterator[Counts]:
        for server in range(self.client.size):
            yield from runs(partial(self._waiting_chunk, server))

    def write_waiting(self, waiting: Counts) -> None:
        self._ask(waiting.ids, on_table(self.key, Table.write_waiting, waiting))

    def count(self, ids: np.ndarray, counts: np.ndarray, initial: Initial = 0.0) -> None:
        self._post(ids, on_table(self.key, Table.count, ids, counts, initial))

    def update(self, ids: np.ndarray, grads: np.ndarray, rule: Rule) -> None:
        self._post(ids, on_table(self.key, Table.update, ids, grads, rule))

    def compensate(
        self, ids: np.ndarray, grads: np.ndarray, seen: np.ndarray, rule: Rule, strength: float
    ) -> None:
        self._post(ids, on_table(self.key, staleness.compensate, ids, grads, seen, rule, strength))

    def merge(self, change: Rows, steps: int) -> None:
        self._post(change.ids, on_table(self.key, staleness.merge, change, steps))

    def stage(self, ids: np.ndarray, grads: np.ndarray) -> None:
        self._post(ids, on_shard(Shard.stage, self.key, ids, grads))

    def stage_counts(self, ids: np.ndarray, counts: np.ndarray) -> None:
        self._post(ids, on_shard(Shard.stage_counts, self.key, ids, counts))

    def staged_norm_later(self) -> Callable[[], float]:
        answers = self.client.ask_later(self._to_all(on_shard(Shard.norm, self.key)))
        return lambda: sum(answers())

    def commit(self, rule: Rule | None) -> None:
        self.client.post(self._to_all(on_shard(Shard.commit, self.key, rule)))

    def by_shard(self, ids: np.ndarray) -> np.ndarray:
        return ids[np.argsort(kernels.shard_of(ids, self.client.size), kind="stable")]

    def flush(self) -> None:
        self.client.flush()

    def _chunk(self, server: int, number: int) -> Rows:
        return Rows(*self.client.ask({server: on_table(self.key, Table.chunk, number)})[0])

    def _waiting_chunk(self, server: int, number: int) -> Counts:
        operation = on_table(self.key, Table.waiting_chunk, number)
        return Counts(*self.client.ask({server: operation})[0])

    def _to_all(self, operation: Operation) -> dict[int, Operation]:
        return dict.fromkeys(range(self.client.size), operation)

    def _everywhere(self, operation: Operation) -> list[Any]:
        return self.client.ask(self._to_all(operation))

    def _post(self, ids: np.ndarray, operation: Operation) -> None:
        self.client.post(self._split(ids, operation)[1])

    def _ask(self, ids: np.ndarray, operation: Operation) -> None:
        self.client.ask(self._split(ids, operation)[1])

    def _later(
        self, ids: np.ndarray, operation: Operation
    ) -> tuple[list[Any], Callable[[], list[Any]]]:
        parts, operations = self._split(ids, operation)
        return parts, self.client.ask_later(operations)

    def _split(self, ids: np.ndarray, whole: Operation) -> tuple[list[Any], dict[int, Operation]]:
        """The places in `ids` that each server owns, and the operation with only those rows."""
        if self.client.size == 1:
            return [], {0: whole}
        owners = kernels.shard_of(np.ascontiguousarray(ids), self.client.size)
        parts: list[Any]
        if (owners[1:] >= owners[:-1]).all():
            ends = np.searchsorted(owners, np.arange(self.client.size + 1))
            parts = [slice(*pair) for pair in itertools.pairwise(ends)]
        else:
            parts = [np.flatnonzero(owners == server) for server in range(self.client.size)]
        return parts, {i: _cut(whole, part) for i, part in enumerate(parts)}


def _cut(fields: tuple[Any, ...], part: np.ndarray | slice) -> tuple[Any, ...]:
    cut = list(fields)
    for index, each in enumerate(fields):
        if isinstance(each, np.ndarray):
            cut[index] = each[part] if isinstance(part, slice) else each.take(part, 0)
        elif isinstance(each, (Rows, Counts)):
            cut[index] = _cut(each, part)
    return tuple(cut)


def _in_order(parts: list[Any], answers: Sequence[np.ndarray]) -> np.ndarray:
    if len(answers) == 1:
        return answers[0]
    whole = np.empty((sum(map(len, answers)), *answers[0].shape[1:]), answers[0].dtype)
    for part, answer in zip(parts, answers, strict=True):
        whole[part] = answer
    return whole
