"""What a model learns about the run when it builds its own optimizer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """The argument of a model's `make_optimizer(schedule)`."""

    rows_per_step: int  # over all ranks and accumulated batches
    steps_per_epoch: int | None  # None for a stream of unknown length
    total_steps: int | None
