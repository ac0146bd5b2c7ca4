"""What the loop asks of the engine that carries out a strategy."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import paddle

from fleettrain.callbacks.hooks import Hooks
from fleettrain.compat.optimizers.state import load_optimizer_state, optimizer_state
from fleettrain.compat.tensors import all_finite
from fleettrain.core.loss import StepOutput
from fleettrain.core.objective import Objective
from fleettrain.core.state import State
from fleettrain.data.plan import Batch
from fleettrain.distributed.collective import join
from fleettrain.distributed.group import Group
from fleettrain.distributed.role import Role
from fleettrain.errors import NonFiniteError
from fleettrain.strategies.replicas import share_all, share_buffers

#: Told of each micro-batch and its rows, once its backward pass is under way.
Record = Callable[[StepOutput, Batch], None]


class Agreement(NamedTuple):
    """What the workers know of each other before a step."""

    has_data: bool  # some worker has not reached the end of the epoch
    rows: int  # in the coming step, over all workers
    requests: frozenset[str]

    @classmethod
    def among(cls, group: Group, has_data: bool, rows: int, requests: set[str]) -> "Agreement":
        """Wait for the workers of `group`, and combine their views."""
        total, workers, asked = group.count(rows, has_data, bool(requests))
        names = group.gather(sorted(requests)) if asked else ()
        return cls(workers > 0, total, frozenset().union(*names))


class StepLoss(NamedTuple):
    """The loss of a step, and the rows or labels that it is over."""

    value: float
    weight: float


class Totals(NamedTuple):
    """Sums over micro-batches. Those of several workers add up, field by field."""

    loss: float = 0.0  # each mean times its weight, or each sum as it is
    weight: float = 0.0
    rows: float = 0.0
    summed: float = 0.0  # how many of the losses are sums; a worker without rows cannot know

    def plus(self, loss: float, weight: float, rows: int, summed: bool) -> "Totals":
        """With one more micro-batch. A mean over nothing, which may be NaN, is left out."""
        if weight == 0:
            return self
        loss = self.loss + (loss if summed else loss * weight)
        return Totals(loss, self.weight + weight, self.rows + rows, self.summed + summed)


@dataclass(slots=True)
class Context:
    """What an engine may use of a run. `start` may change `accumulate` and `role`."""

    state: State
    objective: Objective
    hooks: Hooks
    role: Role
    seed: int
    accumulate: int


class Engine(ABC):
    """How a step runs. Every worker calls every method, in the same order."""

    #: Ends the sentence "all_gather cannot run", if the workers do not take their steps together.
    apart: str | None = None

    def __init__(self, context: Context) -> None:
        self.context, self.state = context, context.state
        # A step's total weight is known too late to divide by, so its gradients are scaled by
        # this estimate from the step before, and corrected only if that was wrong.
        self._weight_per_row = 1.0
        #: The places of the optimizers that did not move in their turn of the last step.
        self.skipped_turns: list[int] = []

    @abstractmethod
    def describe(self) -> str:
        """A few words for the start-up summary."""

    def start(self) -> None:
        """Join the job, before the model's first use. A server serves here, and then exits."""
        state = self.state
        state.group = self.context.objective.group = join(self.context.role, state.device)
        state.compiled = self.context.objective.compiles
        share_all(state.group, self.context.objective)

    @abstractmethod
    def training(self) -> AbstractContextManager[None]:
        """Surrounds `fit`, inside the callbacks' `around_fit` and outside their `on_restore`."""

    def evaluating(self) -> AbstractContextManager[None]:
        """Surrounds evaluation, prediction, saving and export, inside `fit` or outside it."""
        return nullcontext()

    def prefetch(self, batch: Any) -> None:  # noqa: B027
        """The model is about to get `batch`: fetch the rows that it needs from servers."""

    def agree(self, has_data: bool, rows: int, requests: set[str]) -> Agreement:
        """Combine this worker's view of the coming step with the others'."""
        return Agreement.among(self.state.group, has_data, rows, requests)

    @abstractmethod
    def step(self, batches: list[Batch], rows: int, record: Record) -> StepLoss:
        """Make one update from this worker's `batches`, if any, out of `rows` rows in all."""

    def _step_loss(self, totals: Totals) -> StepLoss:
        """The loss that `totals` make. They also tell what to expect of the next step."""
        if totals.summed:
            self.context.objective.loss_of(self.state.optimizer_index).summed = True
            return StepLoss(totals.loss, totals.weight)
        if not totals.weight:
            return StepLoss(0.0, 0.0)
        self._weight_per_row = totals.weight / totals.rows
        return StepLoss(totals.loss / totals.weight, totals.weight)

    def check_finite(self, loss: float, finite_gradients: bool = True) -> None:
        """The loss is not enough: a ReLU turns NaN into 0, but its layer's gradient keeps it."""
        if math.isfinite(loss) and finite_gradients:
            return
        fault = "the gradients are not finite" if math.isfinite(loss) else f"the loss is {loss}"
        turn = self.state.optimizer_index
        update = "that step" if turn is None else f"the update of optimizer {turn}"
        raise NonFiniteError(
            f"{fault} at step {self.state.step + 1} (epoch {self.state.epoch + 1}); "
            f"{update} was not applied. Lower the learning rate, or look for NaN in the data."
        )

    @property
    def in_lockstep(self) -> bool:
        """Whether all workers take each step at once, so that a meeting holds none up."""
        return True

    def on_any_rank(self, flag: bool) -> bool:
        """Whether `flag` holds on any worker that takes this update together with this one."""
        with self.context.hooks.around("around_communication"):
            return self.state.group.count(flag)[0] > 0

    def gradients(self) -> list[paddle.Tensor]:
        """The step's gradients, for callbacks to read or to change in place."""
        return []

    def gradients_are_finite(self) -> bool:
        """Whether the gradients of all workers that share this update are finite."""
        return all_finite(self.gradients())

    def synchronize(self) -> None:
        """Make every worker's model whole and equal, before it is evaluated or saved.

        The main worker's buffers and running statistics win. Averaging them would make the result
        depend on how often checkpoints are written.
        """
        share_buffers(self.state.group, self.context.objective)

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint needs beside the weights. Only the main worker's result is kept."""
        return {**self._optimizer_state(), "weight_per_row": self._weight_per_row}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back a `state_dict`, perhaps another strategy's, once the weights are in place."""
        self._weight_per_row = state_dict.get("weight_per_row", 1.0)
        self._load_optimizer_state(state_dict)

    def _optimizer_state(self) -> dict[str, Any]:
        return optimizer_state(self.state.optimizer, self.state.model)

    def _load_optimizer_state(self, state_dict: dict[str, Any]) -> None:
        load_optimizer_state(self.state.optimizer, self.state.model, state_dict)

    def parts(self, with_optimizer: bool) -> Iterator[Any]:
        """On the main worker alone: what is too large for one piece, such as sparse tables."""
        return iter(())

    def load_parts(self, parts: Iterable[Any]) -> None:  # noqa: B027
        """Take back `parts`. The main worker gets them all, and the others none."""
