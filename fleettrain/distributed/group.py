"""The workers of a job, as they exchange small host-side values."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any


class Group:
    """A group of one, and the interface of larger ones.

    Every worker must make the same calls in the same order, or all raise `ConfigError`. A call
    waits as long as the others are alive, and raises `PeerError` when one is not. Values are trees
    of arrays and plain values.
    """

    rank = 0
    size = 1
    one_host = True  # whether all workers share this host

    def sum(self, values: Sequence[float]) -> list[float]:
        """Add up each value over the workers, in float64."""
        return list(values)

    def count(self, number: int, *flags: bool) -> list[int]:
        """A quicker `sum`, for a whole number and some flags.

        The number's total times `(size + 1) ** (len(flags) + 1)` must stay below 2**56.
        This must not be a job's last call: worker 0 may exit before another has its answer.
        """
        return [number, *map(int, flags)]

    def expect_sum(self, length: int) -> None:
        """Straight after a call of the group: an `expected_sum` is likely to be the next one."""

    def expected_sum(self, values: Sequence[float]) -> list[float]:
        """`sum`, which needs no meeting if it was expected and every worker comes promptly."""
        return self.sum(values)

    def gather(self, value: Any) -> list[Any]:
        """Every worker's value, in rank order."""
        return [value]

    def broadcast(self, value: Any, source: int = 0) -> Any:
        """The value of worker `source`."""
        return value

    def with_rows(self, task: Any, rows: int, value: Any) -> tuple[list[int], Any]:
        """Carry out a `rows.RowExchange` with the workers that have rows in this micro-batch.

        One that has none has gone on to its next call of the group, and takes part from there.
        """
        return [rows], [value] if task.kind == "values" else value

    def note_rows(self, busy: bool) -> None:
        """This worker begins its rows of a micro-batch, or is done with them."""

    def barrier(self) -> None:
        """Wait until every worker is here."""
        self.sum([0.0])

    def call(self, name: str) -> AbstractContextManager[None]:
        """Surround one of the Trainer's methods, such as "fit", which every worker must call."""
        return nullcontext()

    def leave(self) -> None:
        """Tell the others that this worker will make no more calls. Exiting does so too."""

    def watched(self) -> AbstractContextManager[None]:
        """Mark code that may block on the other workers, so that a dead one cannot hang it."""
        return nullcontext()
