"""Stopping when a metric no longer improves."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np

from fleettrain.callbacks.base import Callback, StandIn
from fleettrain.callbacks.monitor import direction, monitored, watched_value
from fleettrain.callbacks.options import check_positive
from fleettrain.core.state import State
from fleettrain.core.weights import get_weights, set_weights
from fleettrain.errors import ConfigError, check_counts
from fleettrain.sparse.training.detect import sparse_layers
from fleettrain.utils.log import say


class EarlyStopping(Callback):
    """Stops after `patience` results in a row that beat the best by no more than `min_delta`.

    There is a result for each epoch, and for each validation within one.

    Args:
        monitor: the metric to watch, such as "val_accuracy".
        patience: the results without improvement to wait for.
        min_delta: the least change that counts as one.
        mode: whether "min" or "max" is better. Common names need none.
        restore_best_weights: end `fit` with the weights of the best result, which are kept in
            memory, and not with the last ones.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 3,
        *,
        min_delta: float = 0.0,
        mode: Literal["min", "max"] | None = None,
        restore_best_weights: bool = False,
    ) -> None:
        check_counts(0, patience=patience)
        check_positive(min_delta=min_delta or None)
        self.monitor, self.patience, self.min_delta, self.mode = monitor, patience, min_delta, mode
        self.restore_best_weights = restore_best_weights
        self.best: float | None = None
        self.waited = 0
        self._weights: dict[str, np.ndarray] | None = None  # of the best result
        self._evaluated: dict[str, np.ndarray] | None = None  # of the one that is coming

    @contextmanager
    def around_fit(self, state: State) -> Iterator[None]:
        if self.restore_best_weights and sparse_layers(state.model):
            raise ConfigError(
                "restore_best_weights keeps a copy in memory, which a sparse table is too large "
                "for. Add a Checkpoint, and call trainer.load('<its folder>/best') after fit."
            )
        yield
        # A call that is passed over has not shown us a result that came after its last checkpoint.
        if self._weights and not self._is_better(state.history[-1].get(self.monitor, math.nan)):
            set_weights(state.model, self._weights)
        self._weights = None

    def for_static_graph(self, state: State) -> StandIn:
        return StandIn(needs_weights=self.restore_best_weights)

    def on_fit_start(self, state: State) -> None:
        if not state.history:  # a new call of `fit`, or new data after a checkpoint
            self.best, self.waited, self._weights = None, 0, None
        self._sign = 1 if direction(self.monitor, self.mode, state) == "max" else -1
        if not state.stopping:
            self._decide(state)  # a run that has stopped stays so when it is resumed

    def on_eval_end(self, state: State) -> None:
        if not (self.restore_best_weights and state.validating):
            return
        known = self.monitor in state.metrics  # a training metric comes only later
        if not known or self._is_better(monitored(self.monitor, state.metrics)):
            self._evaluated = get_weights(state.model)  # which may be another callback's averages

    def on_results(self, state: State) -> None:
        evaluated, self._evaluated = self._evaluated, None
        if (value := watched_value(self.monitor, state)) is None:
            return
        if self._is_better(value):
            self.best, self.waited = value, 0
            if self.restore_best_weights:
                self._weights = evaluated or get_weights(state.model)
        else:
            self.waited += 1
        self._decide(state)

    def _is_better(self, value: float) -> bool:
        better = self.best is None or self._sign * (value - self.best) > self.min_delta
        return better and math.isfinite(value)

    def _decide(self, state: State) -> None:
        if self.waited >= max(self.patience, 1):
            state.stop()
            if state.is_main:
                say(f"stopping early: {self.monitor} has not improved for {self.waited} results")

    def state_dict(self) -> dict[str, Any]:
        progress = {"monitor": self.monitor, "best": self.best, "waited": self.waited}
        return {**progress, "weights": self._weights}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["monitor"] == self.monitor:
            self.best, self.waited = state_dict["best"], state_dict["waited"]
            self._weights = state_dict.get("weights") if self.restore_best_weights else None
