"""The tables of one server, and the operations in which its workers wait for each other."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from fleettrain.sparse.service.membership import Membership
from fleettrain.sparse.service.step_clock import StepClock
from fleettrain.sparse.table import kernels
from fleettrain.sparse.table.protocol import Spec
from fleettrain.sparse.table.rules import Rule
from fleettrain.sparse.table.table import Table, check

Gradient = tuple[np.ndarray, np.ndarray]


@dataclass
class _Round:
    """One synchronous update of one table."""

    staged: dict[int, Gradient] = field(default_factory=dict)
    counts: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    merged: Gradient | None = None
    committed: set[int] = field(default_factory=set)


class Shard:
    """Operations run one at a time, under the membership's lock. `rank` is the caller's."""

    def __init__(self, membership: Membership) -> None:
        self._membership, self._workers = membership, len(membership.members)
        self._tables: dict[str, Table] = {}
        self._rounds: dict[str, _Round] = {}
        self._drops: Counter[str] = Counter()
        self._offers: dict[int, str | None] = {}
        self._steps = StepClock(membership)

    def table(self, rank: int, key: str) -> Table:
        """The table, once every update that this worker committed has been applied."""
        self._membership.wait(lambda: rank not in self._rounds[key].committed)
        return self._tables[key]

    def meet(self, rank: int, address: str | None) -> str | None:
        """Wait for all workers, and pass worker 0's address on to them."""
        self._offers[rank] = address
        self._membership.changed.notify_all()
        self._membership.wait(lambda: len(self._offers) == self._workers)
        return self._offers[0]

    def agree(
        self, rank: int, boundary: int, has_data: bool, requests: list[str]
    ) -> tuple[bool, list[str]]:
        """See `StepClock.agree`."""
        return self._steps.agree(boundary, has_data, set(requests))

    def reschedule(self, rank: int) -> None:
        """Count the boundaries from the start again."""
        self._steps = StepClock(self._membership)

    def open(self, rank: int, key: str, spec: Spec) -> None:
        """Make the table `key`, or change its spec."""
        if key not in self._tables:
            self._tables[key], self._rounds[key] = Table(spec), _Round()
        self.table(rank, key).configure(spec)

    def drop(self, rank: int, key: str) -> None:
        """The table goes once no worker has a use for it."""
        self._drops[key] += 1
        if self._drops[key] == self._workers:
            del self._tables[key], self._rounds[key], self._drops[key]

    def stage(self, rank: int, key: str, ids: np.ndarray, grads: np.ndarray) -> None:
        """Take this worker's part of a synchronous update."""
        check(ids, np.int64, len(ids))
        check(grads, np.float32, len(ids), self.table(rank, key).spec.dim)
        round_ = self._rounds[key]
        round_.staged[rank] = ids, grads
        if len(round_.staged) == self._workers:
            # In the order of ranks and not of arrival, so that a run can be repeated bit for bit.
            round_.merged = kernels.merge([round_.staged[r] for r in range(self._workers)])
            self._membership.changed.notify_all()

    def stage_counts(self, rank: int, key: str, ids: np.ndarray, counts: np.ndarray) -> None:
        """Take how often this worker has seen each id, for the update that it stages next."""
        check(ids, np.int64, len(ids))
        check(counts, np.uint32, len(ids))
        self.table(rank, key)  # which waits for the round before
        self._rounds[key].counts.append((ids, counts))

    def norm(self, rank: int, key: str) -> float:
        """The squared norm of this shard's gradient, once every worker has staged its part."""
        round_ = self._staged(rank, key)
        self._membership.wait(lambda: round_.merged is not None)
        assert round_.merged is not None
        return kernels.squared_norm(round_.merged[1])

    def commit(self, rank: int, key: str, rule: Rule | None) -> None:
        """The last worker to commit applies the update or, without a rule, discards it."""
        round_ = self._staged(rank, key)
        round_.committed.add(rank)
        if len(round_.committed) == self._workers:
            self._rounds[key] = _Round()
            self._membership.changed.notify_all()
            if rule and round_.merged is not None:
                for ids, counts in round_.counts:
                    self._tables[key].count(ids, counts, rule.initial)
                self._tables[key].update(*round_.merged, rule)

    def _staged(self, rank: int, key: str) -> _Round:
        if rank not in self._rounds[key].staged:
            raise ValueError("no gradient was staged")
        return self._rounds[key]
