"""What a server does for its workers. Every public method is an operation that they may call."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fleettrain.sparse.service import wire
from fleettrain.sparse.service.membership import Roster
from fleettrain.sparse.service.step_clock import StepClock
from fleettrain.sparse.table import kernels
from fleettrain.sparse.table.distribution import Distribution
from fleettrain.sparse.table.rules import Rule
from fleettrain.sparse.table.table import Rows, Spec, Table, check

Gradient = tuple[np.ndarray, np.ndarray]


@dataclass
class _Round:
    """One synchronous update of one table."""

    staged: dict[int, Gradient] = field(default_factory=dict)
    merged: Gradient | None = None
    committed: set[int] = field(default_factory=set)


def _rule(fields: Any) -> Rule:
    kind, *numbers = fields
    return Rule(str(kind), *map(float, numbers))


class Shard:
    """Operations run one at a time, under the roster's lock. Each starts with the caller's rank."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._tables: dict[str, Table] = {}
        self._rounds: dict[str, _Round] = {}
        self._drops: Counter[str] = Counter()
        self._offers: dict[int, str | None] = {}
        self._schedule = StepClock(roster)

    def meet(self, rank: int, address: str | None) -> str | None:
        """Wait for all workers, and pass worker 0's address on to them."""
        self._offers[rank] = address
        self._roster.changed.notify_all()
        self._roster.wait(lambda: len(self._offers) == len(self._roster.seats))
        return self._offers[0]

    def agree(self, rank: int, boundary: int, has_data: bool, requests: list[str]) -> Any:
        return self._schedule.agree(int(boundary), bool(has_data), set(map(str, requests)))

    def reschedule(self, rank: int) -> None:
        self._schedule = StepClock(self._roster)

    def open(self, rank: int, key: str, fields: Any) -> None:
        dim, name, seed, scale, limit, drawn = fields
        limit = None if limit is None else int(limit)
        drawn = None if drawn is None else Distribution(*map(float, drawn))
        spec = Spec(int(dim), str(name), int(seed), float(scale), limit, drawn)
        if key not in self._tables:
            self._tables[key], self._rounds[key] = Table(spec), _Round()
        self._table(rank, key).configure(spec)

    def drop(self, rank: int, key: str) -> None:
        """The table goes once no worker has a use for it."""
        self._drops[key] += 1
        if self._drops[key] == len(self._roster.seats):
            del self._tables[key], self._rounds[key], self._drops[key]

    def status(self, rank: int, key: str) -> tuple[int, int, int, int]:
        table = self._table(rank, key)
        return len(table), table.slots, table.steps, table.clock

    def checksum(self, rank: int, key: str) -> int:
        return self._table(rank, key).checksum()

    def clear(self, rank: int, key: str, clock: int) -> None:
        self._table(rank, key).clear(int(clock))

    def restart(self, rank: int, key: str, slots: int, initial: float, steps: int) -> None:
        self._table(rank, key).restart(int(slots), float(initial), int(steps))

    def read(self, rank: int, key: str, ids: np.ndarray, training: bool) -> np.ndarray:
        table = self._table(rank, key)
        wire.check_size(4 * len(ids) * table.spec.dim)
        return table.read(ids, bool(training))

    def export(self, rank: int, key: str, ids: np.ndarray, initial: float) -> Rows:
        table = self._table(rank, key)
        wire.check_size(4 * len(ids) * table.spec.dim * (1 + table.slots))
        return table.export(ids, float(initial))

    def chunk(self, rank: int, key: str, number: int) -> Rows:
        return self._table(rank, key).chunk(int(number))

    def write(self, rank: int, key: str, *rows: np.ndarray) -> None:
        self._table(rank, key).write(Rows(*rows))

    def assign(
        self, rank: int, key: str, ids: np.ndarray, values: np.ndarray, state: float
    ) -> None:
        self._table(rank, key).assign(ids, values, float(state))

    def prune(self, rank: int, key: str, min_count: int, max_age: int | None) -> None:
        self._table(rank, key).prune(int(min_count), None if max_age is None else int(max_age))

    def stage(self, rank: int, key: str, ids: np.ndarray, grads: np.ndarray) -> None:
        """Hand in this worker's part of a synchronous update."""
        check(ids, np.int64, len(ids))
        check(grads, np.float32, len(ids), self._table(rank, key).spec.dim)
        round_, workers = self._rounds[key], len(self._roster.seats)
        round_.staged[rank] = ids, grads
        if len(round_.staged) == workers:
            # In the order of ranks and not of arrival, so that a run can be repeated bit for bit.
            round_.merged = kernels.merge([round_.staged[r] for r in range(workers)])
            self._roster.changed.notify_all()

    def norm(self, rank: int, key: str) -> float:
        """The squared norm of this shard's gradient, once every worker has staged its part."""
        round_ = self._staged(rank, key)
        self._roster.wait(lambda: round_.merged is not None)
        assert round_.merged is not None
        return kernels.squared_norm(round_.merged[1])

    def commit(self, rank: int, key: str, fields: Any) -> None:
        """The last worker to commit applies the update or, without a rule, discards it."""
        rule, round_ = fields and _rule(fields), self._staged(rank, key)
        round_.committed.add(rank)
        if len(round_.committed) == len(self._roster.seats):
            self._rounds[key] = _Round()
            self._roster.changed.notify_all()
            if rule and round_.merged is not None:
                self._tables[key].update(*round_.merged, rule)

    def update(self, rank: int, key: str, ids: np.ndarray, grads: np.ndarray, fields: Any) -> None:
        """Apply one worker's gradient at once."""
        self._table(rank, key).update(ids, grads, _rule(fields))

    def compensate(
        self, rank: int, key: str, ids: np.ndarray, grads: np.ndarray, seen: np.ndarray, *rest: Any
    ) -> None:
        """`update`, corrected for how the weights moved since the worker read them (DC-ASGD)."""
        (fields, strength), table = rest, self._table(rank, key)
        rule = _rule(fields)
        for array in (grads, seen):
            check(array, np.float32, len(ids), table.spec.dim)
        grads = grads * rule.scale
        grads += float(strength) * grads * grads * (table.read(ids, True) - seen)
        table.update(ids, grads, rule._replace(scale=1.0))

    def merge(self, rank: int, key: str, *arguments: Any) -> None:
        """Add what a worker learned alone. Its rows hold changes, and the usage that it last saw.

        A change is divided by the number of workers that changed the row meanwhile. So a common
        row moves by their average, and a rare one by the whole change.
        """
        *fields, steps = arguments
        table, change = self._table(rank, key), Rows(*fields)
        table.check_rows(change)
        rows = table.export(change.ids)
        others = (rows.usage[:, :1].astype(np.int64) - change.usage[:, :1]).clip(0)
        rows.weights[:] += change.weights / (1 + others).astype(np.float32)
        rows.usage[:, 0] += 1
        ahead = max(0, int(np.uint32(int(steps))) - table.steps)
        rows.usage[:, 1] = table.clock + ahead
        table.write(rows._replace(state=change.state))
        table.steps, table.clock = table.steps + ahead, table.clock + ahead

    def _table(self, rank: int, key: str) -> Table:
        """The table, once every update that this worker committed has been applied."""
        self._roster.wait(lambda: rank not in self._rounds[key].committed)
        return self._tables[key]

    def _staged(self, rank: int, key: str) -> _Round:
        if rank not in self._rounds[key].staged:
            raise ValueError("no gradient was staged")
        return self._rounds[key]
