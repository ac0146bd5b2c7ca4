"""What the loop asks of a strategy."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import paddle

from fleettrain.callbacks.hooks import Hooks
from fleettrain.compat.optimizer import load_optimizer_state, optimizer_state
from fleettrain.core.loss import StepOutput
from fleettrain.core.objective import Objective
from fleettrain.core.weights import running_statistics, share_weights
from fleettrain.data.plan import Batch
from fleettrain.distributed.collective import join
from fleettrain.distributed.group import Group
from fleettrain.distributed.role import Role
from fleettrain.errors import NonFiniteError

if TYPE_CHECKING:
    from fleettrain.core.state import State

#: Told of each forward pass and its rows, once its backward pass is under way.
Record = Callable[[StepOutput, int], None]


class Agreement(NamedTuple):
    """What the workers know of each other before a step."""

    has_data: bool  # some worker has not reached the end of the epoch
    rows: int  # in the coming step, over all workers
    requests: frozenset[str]


class StepLoss(NamedTuple):
    mean: float
    weight: float


@dataclass
class Context:
    """What an engine may use of a run."""

    state: State
    objective: Objective
    hooks: Hooks
    role: Role
    seed: int
    accumulate: int

    def __getattr__(self, name: str) -> Any:
        return getattr(self.state, name)

    def __setattr__(self, name: str, value: Any) -> None:
        own = name in self.__dataclass_fields__
        object.__setattr__(self if own else self.state, name, value)


class Strategy(ABC):
    """How a step runs. Every worker calls every method, in the same order."""

    state: State
    group = Group()

    def for_job(self, alone: bool, tables: bool) -> Strategy:
        """The strategy that carries this one out. `tables`: the job has tables or servers."""
        return self

    def describe(self) -> str:
        """A few words for the start-up summary."""
        return "data-parallel" if self.group.size > 1 else "one process"

    def start(self) -> None:
        """Join the job."""
        self.connect(self.state, self.state.role)
        self.state.compiled = self.state.objective.compiles

    def connect(self, state: State, role: Role) -> None:
        """Join the job, before the model's first use. A server serves here, and then exits."""
        self.state = state
        self.group = state.group = join(role, state.device)
        share_weights(self.group, state.model.state_dict())

    @contextmanager
    def training(self) -> Iterator[None]:
        """Surrounds `fit`, inside the callbacks' `around_fit` and outside their `on_restore`."""
        yield

    def evaluating(self) -> AbstractContextManager[None]:
        """Surrounds evaluation, prediction, saving and export, inside `fit` or outside it."""
        return nullcontext()

    def agree(self, has_data: bool, rows: int, requests: set[str]) -> Agreement:
        """Combine this worker's view of the coming step with the others'."""
        total, workers, asked = self.group.count(rows, has_data, bool(requests))
        names = self.group.gather(sorted(requests)) if asked else ()
        return Agreement(workers > 0, total, frozenset().union(*names))

    @abstractmethod
    def step(self, batches: list[Batch], rows: int, record: Record) -> StepLoss:
        """Make one update from this worker's `batches`, if any, out of `rows` rows in all."""

    def check_finite(self, loss: float, finite_gradients: bool = True) -> None:
        """The loss is not enough: a ReLU turns NaN into 0, but its layer's gradient keeps it."""
        if math.isfinite(loss) and finite_gradients:
            return
        fault = "the gradients are not finite" if math.isfinite(loss) else f"the loss is {loss}"
        raise NonFiniteError(
            f"{fault} at step {self.state.step + 1} (epoch {self.state.epoch + 1}); "
            "that step was not applied. Lower the learning rate, or look for NaN in the data."
        )

    def on_any_rank(self, flag: bool) -> bool:
        """Whether `flag` holds on any worker that takes this update together with this one."""
        if getattr(self, "mode", "sync") != "sync":
            return flag
        with self.state.hooks.around("around_communication"):
            return self.group.count(flag)[0] > 0

    def gradients(self) -> list[paddle.Tensor]:
        """The step's gradients, for callbacks to read or to change in place."""
        return []

    def synchronize(self) -> None:
        """Make every worker's model whole and equal, before it is evaluated or saved.

        The main worker's running statistics win. Averaging them would make the result depend on
        how often checkpoints are written.
        """
        if self.group.size > 1:
            model = self.state.model
            buffers = {n: t for n, t in model.state_dict().items() if not hasattr(t, "trainable")}
            share_weights(self.group, {**buffers, **running_statistics(model)})

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint needs beside the weights. Only the main worker's result is kept."""
        return optimizer_state(self.state.optimizer, self.state.model)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back a `state_dict`, perhaps another strategy's, once the weights are in place."""
        load_optimizer_state(self.state.optimizer, self.state.model, state_dict)

    def parts(self, with_optimizer: bool) -> Iterator[Any]:
        """On the main worker alone: what is too large for one piece, such as sparse tables."""
        return iter(())

    def load_parts(self, parts: Iterable[Any]) -> None:  # noqa: B027
        """Take back `parts`. The main worker gets them all, and the others none."""
