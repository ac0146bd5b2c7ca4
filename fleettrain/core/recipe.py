"""What a model learns about the run when it builds its own optimizer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """The argument of a model's `make_optimizer(schedule)`.

    Attributes:
        rows_per_step: the rows of one update, over all ranks and accumulated batches.
        steps_per_epoch, total_steps: the updates in an epoch and in this call of `fit`. Each is
            None where it is unknown, as for a stream.
    """

    rows_per_step: int
    steps_per_epoch: int | None
    total_steps: int | None
