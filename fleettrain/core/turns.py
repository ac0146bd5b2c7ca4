"""The losses of a `training_step(batch, optimizer_index)`, one for each optimizer."""

from collections.abc import Sequence
from typing import Any

from fleettrain.core.loss import Loss, StepOutput
from fleettrain.errors import ConfigError


class Turns:
    """Each turn has a `Loss`, and the history's loss is the sum of theirs.

    Args:
        whole: stands for that sum, and tells the metrics how to read the output.
    """

    def __init__(self, whole: Loss) -> None:
        self._whole, self._needs_output = whole, not whole.optional_output
        whole.optional_output = True
        self.losses: list[Loss] = []
        self._has_output: dict[int, bool] = {}

    def expect(self, count: int) -> None:
        """There are `count` optimizers."""
        if count != len(self.losses):
            self.losses, self._has_output = [Loss(None, "training_step") for _ in range(count)], {}
            for loss in self.losses:
                loss.split, loss.accumulates = self._whole.split, self._whole.accumulates
                loss.may_pass = True

    def check_output(self, outcome: StepOutput, turn: int) -> None:
        """For a run with metrics, which read the output of one turn."""
        if outcome.loss is None:
            return
        self._has_output[turn] = outcome.output is not None
        found = sum(self._has_output.values())
        all_seen = len(self._has_output) == len(self.losses)
        if found > 1 or (self._needs_output and all_seen and not found):
            raise ConfigError(
                "for metrics, training_step must return 'output' and 'label' in exactly one "
                f"optimizer's turn, not in {found}"
            )
        if outcome.output is not None:
            self._whole.take_scores(self.losses[turn])

    def reported(self, outcome: StepOutput, turn: int, rows: int) -> StepOutput:
        """`outcome` as the metrics get it: with its loss as a scalar, and a sum as one per row."""
        loss = outcome.loss.detach()
        loss = loss / rows if self.losses[turn].summed else loss
        return outcome._replace(loss=loss, scalars={f"loss_{turn}": loss, **outcome.scalars})

    def evaluated(self, outcomes: Sequence[StepOutput], rows: int) -> list[StepOutput]:
        """The outcomes of one batch in each turn, with `parts` that add up to the whole loss."""
        found: list[StepOutput] = []
        parts: list[Any] = []
        for turn, outcome in enumerate(outcomes):
            if outcome.loss is None:
                parts.append((0.0, rows))
                continue
            found.append(outcome := self.reported(outcome, turn, rows))
            weight = rows if outcome.weight is None else outcome.weight
            parts += outcome.parts or [(outcome.loss, weight)]
        return [outcome._replace(parts=parts) for outcome in found]
