"""The parts of a Trainer, and where its training stands."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import paddle

from fleettrain.callbacks.base import Callback
from fleettrain.callbacks.hooks import Hooks
from fleettrain.core.objective import Objective
from fleettrain.core.state import Snapshot, State
from fleettrain.distributed.role import Role
from fleettrain.metrics.tracker import MetricTracker
from fleettrain.strategies.engine import Context
from fleettrain.strategies.options import Strategy
from fleettrain.strategies.resolve import resolve
from fleettrain.trainer import snapshot


class Run:
    """What the loops share. Callbacks see only its `state`, and the engine only its `context`."""

    def __init__(
        self,
        objective: Objective,
        optimizer: paddle.optimizer.Optimizer | None,
        strategy: Strategy | None,
        callbacks: Sequence[Callback],
        role: Role,
        device: str,
        seed: int,
        accumulate: int,
    ) -> None:
        self.objective, self.seed = objective, seed
        self.state = State(self, objective.model, optimizer, callbacks, role, device)
        self.hooks = Hooks(callbacks, self.state)
        self.context = Context(self.state, objective, self.hooks, role, seed, accumulate)
        self.engine = resolve(strategy, self.context)
        self.requested: set[str] = set()  # on this rank, since the last boundary
        self.tracker: MetricTracker | None = None
        self.results: dict[str, Any] | None = None
        self.position = self.fit_index = self.first_step = self.first_epoch = 0
        self.superseded = False

    def begin_fit(self) -> None:
        """Forget what belonged to the last call of `fit`."""
        state = self.state
        state.epoch += state.epoch_step > 0  # it stopped in the middle of an epoch
        state.epoch_step = self.position = 0
        self.first_step, self.first_epoch, state.history = state.step, state.epoch, []
        state.requests, self.requested = frozenset(), set()
        state.stopping = self.superseded = False
        state.exception = self.results = None

    @contextmanager
    def in_mode(self, training: bool) -> Iterator[None]:
        """Set training or evaluation mode, and put each sublayer back as it was afterwards."""
        layer, was_training = self.objective, self.state.training
        before = [(sublayer, sublayer.training) for sublayer in layer.sublayers(include_self=True)]
        layer.train() if training else layer.eval()
        self.state.training = training
        try:
            yield
        finally:
            self.state.training = was_training
            layer.train() if before[0][1] else layer.eval()
            for sublayer, was in before:
                vars(sublayer)["training"] = was

    @contextmanager
    def trained_weights(self) -> Iterator[None]:
        """The model as it should be evaluated, saved or exported: the same on every rank."""
        self.engine.synchronize()
        with (
            self.engine.evaluating(),
            self.hooks.around("around_eval"),
            self.in_mode(training=False),
            paddle.no_grad(),
        ):
            yield

    def metrics(self) -> dict[str, Any]:
        if self.results is not None:
            return self.results
        return self.tracker.values() if self.tracker else {}

    def gradients(self) -> list[paddle.Tensor]:
        return self.engine.gradients()

    def on_any_rank(self, flag: bool) -> bool:
        return self.engine.on_any_rank(flag)

    def snapshot(self) -> Snapshot:
        return snapshot.take(self)

    def restore(self, tree: Any, parts: Iterable[Any]) -> bool:
        return snapshot.restore(self, tree, parts)
