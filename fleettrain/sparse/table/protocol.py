"""What can be done to a table, wherever its rows are."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from fleettrain.sparse.table.distribution import Distribution
from fleettrain.sparse.table.rules import Rule

#: The optimizer state of a new row: one number for all its values, or a whole row of state.
Initial = float | np.ndarray


class Spec(NamedTuple):
    """What a table is, apart from its rows."""

    dim: int
    name: str = "embedding"
    seed: int = 0
    init_scale: float = 0.0
    max_bytes: int | None = None  # in each process that holds a part of the table
    distribution: Distribution | None = None  # of first values, in place of `init_scale`
    min_count: int = 1  # the occurrences after which an id gets a row
    max_age: int | None = None  # the updates after which an unused id is dropped


class Rows(NamedTuple):
    """Some rows of a table, with all that it keeps about them."""

    ids: np.ndarray  # int64 [n]
    weights: np.ndarray  # float32 [n, dim]
    state: np.ndarray  # float32 [n, k * dim]: the optimizer's k values for each weight
    usage: np.ndarray  # uint32 [n, 2]: how many updates touched the row, and the clock at the last

    def take(self, which: Any) -> "Rows":
        """The rows that `which` indexes."""
        return Rows(*(field[which] for field in self))


class Counts(NamedTuple):
    """Some ids that are waiting for a row."""

    ids: np.ndarray  # int64 [n]
    counts: np.ndarray  # uint32 [n]: how often each has occurred
    seen: np.ndarray  # uint32 [n]: the clock at the last time


class Status(NamedTuple):
    """A table's counts."""

    rows: int
    slots: int  # the values that the optimizer keeps for each weight
    steps: int  # the updates by the present optimizer, for Adam's bias correction
    clock: int  # all updates ever, by which rows age
    waiting: int = 0  # the ids that have occurred, but fewer than `min_count` times


class RowStore(Protocol):
    """A growing table of rows, found by 64-bit id. `Table` holds them; others pass the calls on."""

    spec: Spec

    def __len__(self) -> int:
        return self.status().rows

    def status(self) -> Status:
        """The counts, over all shards."""

    def configure(self, spec: Spec) -> None:
        """Change anything in the spec but `dim`."""

    def clear(self, clock: int = 0) -> None:
        """Drop every row and the optimizer's state, and set the clock."""

    def restart(self, slots: int, initial: Initial = 0.0, steps: int = 0) -> None:
        """Begin with a new optimizer, which keeps `slots` values for each weight."""

    def read(self, ids: np.ndarray, training: bool = False) -> np.ndarray:
        """The weights of `ids`. An id without a row gives zeros, or in training its first value.

        With a `min_count` it gives zeros in training too.
        """

    def export(self, ids: np.ndarray, initial: Initial = 0.0) -> Rows:
        """The rows of `ids`, as training would find them."""

    def update(self, ids: np.ndarray, grads: np.ndarray, rule: Rule) -> None:
        """Take one optimizer step. The ids are distinct. Those that are waiting are left out."""

    def count(self, ids: np.ndarray, counts: np.ndarray, initial: Initial = 0.0) -> None:
        """Before an update: add occurrences, and give a row to each id that reaches `min_count`."""

    def waiting(self) -> Iterator[Counts]:
        """Copies of the counts of all ids without a row, in runs that fit a message."""

    def write_waiting(self, waiting: Counts) -> None:
        """Take back a run of `waiting`."""

    def write(self, rows: Rows) -> None:
        """Add or replace whole rows."""

    def assign(self, ids: np.ndarray, weights: np.ndarray, initial: Initial = 0.0) -> None:
        """Set weights, and keep whatever optimizer state the rows have."""

    def chunks(self) -> Iterator[Rows]:
        """Copies of all rows, in runs that fit a message."""

    def prune(self, min_count: int = 0, max_age: int | None = None) -> None:
        """Drop rows with fewer than `min_count` updates, or with none in the last `max_age`.

        Ids that have not occurred in the last `max_age` stop waiting.
        """

    def checksum(self) -> int:
        """Of the ids and weights, in any order and on any number of shards."""


class SharedRowStore(RowStore, Protocol):
    """A table that several workers update. Updates are queued until the next request.

    So is a method that ends in `_later`. It returns a function that gives the answer, and that
    sends everything queued, for all tables, if no request has done so yet.
    """

    def read_later(self, ids: np.ndarray, training: bool) -> Callable[[], np.ndarray]:
        """`read`."""

    def export_later(self, ids: np.ndarray, initial: Initial) -> Callable[[], Rows]:
        """`export`."""

    def has_later(self, ids: np.ndarray) -> Callable[[], np.ndarray]:
        """Whether each id has a row."""

    def stage_counts(self, ids: np.ndarray, counts: np.ndarray) -> None:
        """`count`, as a part of the synchronous update that is staged next."""

    def stage(self, ids: np.ndarray, grads: np.ndarray) -> None:
        """Send this worker's part of a synchronous update."""

    def staged_norm_later(self) -> Callable[[], float]:
        """The squared norm of the whole gradient, once every worker has staged its part."""

    def commit(self, rule: Rule | None) -> None:
        """The last worker to commit applies the staged update or, without a rule, discards it."""

    def compensate(
        self, ids: np.ndarray, grads: np.ndarray, seen: np.ndarray, rule: Rule, strength: float
    ) -> None:
        """`update`, corrected for how the weights moved since they were `seen` (DC-ASGD)."""

    def merge(self, change: Rows, steps: int) -> None:
        """Add what a worker learned alone up to `steps`: changes, with the usage that it saw."""

    def by_shard(self, ids: np.ndarray) -> np.ndarray:
        """`ids` in the order in which their rows go to the shards without being copied."""

    def flush(self) -> None:
        """Send what is queued."""
