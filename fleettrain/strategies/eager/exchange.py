"""How the workers of a dynamic-graph step share what they learn."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import paddle

from fleettrain.data.plan import Batch
from fleettrain.strategies.eager.update import Update
from fleettrain.strategies.engine import Agreement, Context, StepLoss, Totals

_NOTHING = nullcontext()


class Exchange:
    """No exchange, as in one process, and the interface of the others, in the order of a step."""

    #: Whether all workers take each update at once, and so skip it or fail together.
    in_lockstep = True
    #: As `Engine.apart`.
    apart: str | None = None
    #: Whether the gradients of the workers are added up.
    adds_gradients = False
    #: The factor on every loss, and so on a gradient before it is exchanged.
    scale: float = 1
    #: A further factor on a loss that is a sum over this worker's rows.
    sum_scale: float = 1
    #: How many values the first `Group.expected_sum` of a step has, if there is one.
    first_sum = 0

    def __init__(self, context: Context) -> None:
        self.context, self.state = context, context.state

    def describe(self) -> str:
        """A few words for the summary."""
        return "one process"

    def training(
        self, parameters: list[paddle.Tensor], updates: Sequence[Update]
    ) -> AbstractContextManager[None]:
        """Surrounds `fit`, with its dense `parameters` and what updates them."""
        return _NOTHING

    def agree(self, has_data: bool, rows: int, requests: set[str]) -> Agreement:
        """As `Engine.agree`."""
        agreed = Agreement.among(self.state.group, has_data, rows, requests)
        if self.first_sum and agreed.has_data and not agreed.requests:
            self.state.group.expect_sum(self.first_sum)
        return agreed

    def begin_step(self, batches: list[Batch], rows: int) -> int:
        """Return how many of the step's `rows` go into this worker's gradients."""
        return rows

    def differentiating(self) -> AbstractContextManager[None]:
        """Surrounds the micro-batches and `reduce`."""
        return _NOTHING

    def backward(self, loss: paddle.Tensor) -> None:
        """Add the gradients of one micro-batch."""
        with self.context.hooks.around("around_backward"):
            loss.backward()

    @property
    def gradients_are_complete(self) -> bool:
        """After the last `backward`: whether `reduce` will leave the gradients as they are."""
        return not self.adds_gradients

    def reduce(self, totals: Totals) -> Totals:
        """Complete the gradients, and sum `totals` over the workers that share them."""
        return totals

    def report(self, totals: Totals) -> Totals:
        """From what `reduce` gave to the totals that make the step's loss."""
        return totals

    def begin_update(self) -> bool:
        """In a step that is not skipped: return whether this worker has anything to apply."""
        return True

    def end_step(self, loss: StepLoss) -> StepLoss:
        """Finish a step, skipped or not, and return its loss."""
        return loss

    def synchronize(self) -> None:
        """Make the workers' trained weights equal."""

    def begin_evaluation(self) -> None:
        """The weights of the last `synchronize` are put to use, and not only checkpointed."""

    def saved(self, optimizer: dict[str, Any]) -> dict[str, Any]:
        """The engine's `state_dict`, from this worker's `optimizer` state."""
        return optimizer

    def restored(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Undo `saved`."""
        return state_dict

    def parts_loaded(self) -> None:
        """Weights and tables have been replaced."""
