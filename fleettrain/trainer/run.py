"""The parts of a Trainer, and where its training stands."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle

from fleettrain.callbacks.base import Callback
from fleettrain.callbacks.cpu_kernels import CpuKernels
from fleettrain.callbacks.hooks import Hooks
from fleettrain.callbacks.loggers.base import Logger
from fleettrain.core.batch.roles import Roles
from fleettrain.core.objective import Objective
from fleettrain.core.state import STOP, Snapshot, Snapshots, State
from fleettrain.core.weights import share_weights
from fleettrain.distributed.role import Role
from fleettrain.errors import CheckpointError
from fleettrain.metrics.scalars import Scalars
from fleettrain.metrics.tracker import MetricTracker
from fleettrain.strategies.engine import Context
from fleettrain.strategies.options import Strategy
from fleettrain.strategies.resolve import resolve
from fleettrain.trainer.modes import in_mode
from fleettrain.utils.log import say
from fleettrain.utils.patching import patched


class Run:
    """What the loops share. Callbacks see only its `state`, and the engine only its `context`."""

    def __init__(
        self,
        objective: Objective,
        optimizers: Sequence[paddle.optimizer.Optimizer],
        metrics: Any,
        strategy: Strategy | None,
        callbacks: Sequence[Callback],
        role: Role,
        device: str,
        seed: int,
        accumulate: int,
    ) -> None:
        self.objective, self.callbacks, self.seed = objective, list(callbacks), seed
        objective.loss.split = accumulate > 1 or role.world_size > 1
        objective.loss.accumulates = accumulate > 1
        self.state = State(self, objective.model, optimizers, callbacks, role, device)
        # Loggers come last, so that they see what the others log.
        ordered = sorted(callbacks, key=lambda c: isinstance(c, Logger))
        self.hooks = Hooks(CpuKernels.needed(self.state, objective.compiles) + ordered, self.state)
        self.context = Context(self.state, objective, self.hooks, role, seed, accumulate)
        self.engine = resolve(strategy, self.context)
        self._metrics = metrics
        self._matrices: set[str] = set()  # the names of metrics that are no single number
        self.tracker = self.new_tracker()  # of this epoch's training
        self.results: dict[str, Any] | None = None  # while hooks are told of them
        self.log_to: Callable[[str, Any], None] | None = None  # in place of the tracker
        self._logs_together = False
        self.requested: set[str] = set()  # on this rank, since the last boundary
        self.snapshots: Snapshots | None = None  # during `fit`

        self.id = secrets.token_hex(8)  # a resumed run keeps the first one's
        self.position = 0  # the rows of this epoch that its steps have covered
        self._vocabulary: dict[str, Any] = {}
        self.loaded_optimizer: Snapshot | None = None  # from `load`, for the next `fit`
        #: A record of each call of `fit` that has ended, or None where none was made.
        self.finished: list[dict[str, Any] | None] = []
        self.is_replaying = False  # the last call was passed over, for a later one's checkpoint
        self.unreached = False  # the model has weights that the script has not got to yet
        self.learned: list[dict[str, Any]] = []  # the data of earlier calls, in any process
        self.outdated = False  # the last call repeated an earlier day, so its export is not news
        self._known = self._parameter_names()

    @property
    def vocabulary(self) -> dict[str, Any]:
        """Of the training data, such as its class numbers. A pretrained model keeps its own."""
        return getattr(self.state.model, "data_vocabulary", self._vocabulary)

    @vocabulary.setter
    def vocabulary(self, vocabulary: dict[str, Any]) -> None:
        self._vocabulary = vocabulary
        if hasattr(self.state.model, "data_vocabulary"):
            self.state.model.data_vocabulary = vocabulary

    def new_tracker(self, metrics: Any = None, training: bool = True) -> MetricTracker:
        loss = self.objective.loss if training else self.objective.validation_loss
        metrics = self._metrics if metrics is None else metrics
        tracker = MetricTracker(metrics, self.state.group, loss)
        self._matrices.update(tracker.matrices)
        return tracker

    def begin_epoch(self) -> None:
        """Leave the rest of this epoch, if it has begun."""
        self.state.epoch += self.state.epoch_step > 0
        self.state.epoch_step = self.position = 0
        self.tracker = self.new_tracker()

    def share_weights(self, always: bool) -> None:
        """Give every rank the main one's weights, which it may have drawn anew since last time."""
        names = self._parameter_names()
        if always or names != self._known:
            share_weights(self.state.group, dict(self.objective.named_parameters()))
        self._known = names

    def has_lost_layers(self) -> bool:
        return not self._known <= self._parameter_names()

    def _parameter_names(self) -> set[str]:
        return {parameter.name for parameter in self.objective.parameters()}

    @contextmanager
    def trained_weights(self) -> Iterator[None]:
        """The model as it should be evaluated, saved or exported: the same on every rank."""
        if self.unreached:
            raise CheckpointError(
                "the model has the weights of a later call of fit, as the checkpoint at the end of "
                "the last call is gone. Put that back, or let the script skip this line."
            )
        self.engine.synchronize()
        with (
            self.engine.evaluating(),
            self.hooks.around("around_eval"),
            in_mode(self.objective, self.state, training=False),
            paddle.no_grad(),
        ):
            yield

    def take_requests(self) -> set[str]:
        asked = set(self.requested)
        self.requested -= asked  # a signal handler may add to it meanwhile
        return asked

    def show_requests(self, requests: frozenset[str]) -> None:
        """Complete a boundary, with what all ranks have asked for."""
        self.state.requests = requests
        self.state.stopping |= STOP in requests
        self.hooks.call("on_boundary")

    def tell_results(self, hook: str, prefix: str = "") -> None:
        """On every rank: call a hook that sees `results`, and add to those what it logs."""
        entry, scalars = self.results or {}, Scalars(self.tracker.names)

        def log(name: str, value: Any) -> None:
            scalars.log(name if str(name).startswith(prefix) else f"{prefix}{name}", value)
            scalars.settle()
            entry.update(scalars.values())  # for the hooks that follow

        with patched(self, "log_to", log):
            self.hooks.call(hook)
        entry.update(Scalars.of(self.state.group.gather(scalars.state())).values())
        if hook == "on_results":  # the history keeps to numbers, and checkpoints stay small
            for name in [name for name in entry if any(m in name for m in self._matrices)]:
                if isinstance(entry[name], np.ndarray):
                    del entry[name]

    def log(self, name: str, value: Any) -> None:
        if self.log_to:
            self.log_to(name, value)
        elif self.state.training:
            self.tracker.scalars.log(name, value)

    def compare_loggers(self) -> None:
        """On every rank. Loggers may meet only if all ranks have them, and step together."""
        own = [each.every_steps for each in self.callbacks if isinstance(each, Logger)]
        alike = all(other == own for other in self.state.group.gather(own))
        self._logs_together = alike and self.engine.in_lockstep

    def latest_scalars(self) -> dict[str, tuple[int, float]]:
        own, group = self.tracker.scalars.state(), self.state.group
        shared = self._logs_together and group.count(bool(own))[0]
        return Scalars.of(group.gather(own) if shared else [own]).latest()

    def say(self, message: str) -> None:
        if self.state.is_main:
            say(message)

    def metrics(self) -> dict[str, Any]:
        return self.tracker.values() if self.results is None else self.results

    def on_any_rank(self, flag: bool) -> bool:
        return self.engine.on_any_rank(flag)

    def gradients(self) -> list[paddle.Tensor]:
        return self.engine.gradients()

    def gradients_are_finite(self) -> bool:
        return self.engine.gradients_are_finite()

    def roles(self, batch: Any) -> Roles:
        return self.objective.fields.to_change(batch)
