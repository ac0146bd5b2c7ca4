"""A step in which each optimizer takes its turn."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import paddle

from fleettrain.compat.optimizers.state import parameters_of
from fleettrain.core.loss import StepOutput
from fleettrain.core.state import State
from fleettrain.core.turns import Turns
from fleettrain.data.plan import Batch
from fleettrain.strategies.engine import Record, StepLoss


def take_turns(
    state: State,
    turns: Turns,
    parameters: list[paddle.Tensor],
    take: Callable[[int, Record], StepLoss],
    record: Record,
) -> tuple[float, list[int]]:
    """Let `take` make each update. Returns the sum of the losses, and the skipped turns."""

    def report(turn: int, outcome: StepOutput, batch: Batch) -> None:
        record(turns.reported(outcome, turn, batch.rows), batch)

    total, skipped, skips_all = 0.0, [], state.skipped
    try:
        for turn, optimizer in enumerate(state.optimizers):
            state.optimizer_index, state.skipped = turn, skips_all
            with _frozen_but(parameters, parameters_of(optimizer)):
                value, weight = take(turn, partial(report, turn))
            total += value / weight if weight and turns.losses[turn].summed else value
            skipped += [turn] * state.skipped
    finally:
        state.optimizer_index = None
    state.skipped = len(skipped) == len(state.optimizers)
    return total, skipped


@contextmanager
def _frozen_but(parameters: list[paddle.Tensor], own: list[paddle.Tensor]) -> Iterator[None]:
    """No gradient is computed, or exchanged, for what the optimizer would not move."""
    kept = set(map(id, own))
    frozen = [p for p in parameters if id(p) not in kept and not p.stop_gradient]
    try:
        for parameter in frozen:
            parameter.stop_gradient = True
        yield
    finally:
        for parameter in frozen:
            parameter.stop_gradient = False
