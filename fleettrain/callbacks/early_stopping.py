"""Stopping when a metric no longer improves."""

import math
from typing import Any, Literal

from fleettrain.callbacks.base import Callback
from fleettrain.callbacks.options import check_positive, direction
from fleettrain.core.state import State
from fleettrain.errors import check_counts
from fleettrain.utils.log import say


class EarlyStopping(Callback):
    """Stops after `patience` epochs in a row that beat the best by no more than `min_delta`.

    The model keeps its last weights; a `Checkpoint` has the best.

    Args:
        monitor: the metric to watch, such as "val_accuracy".
        patience: the epochs without improvement to wait for.
        min_delta: the least change that counts as one.
        mode: whether "min" or "max" is better. Common names need none.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 3,
        *,
        min_delta: float = 0.0,
        mode: Literal["min", "max"] | None = None,
    ) -> None:
        check_counts(0, patience=patience)
        check_positive(min_delta=min_delta or None)
        self.monitor, self.patience, self.min_delta, self.mode = monitor, patience, min_delta, mode
        self.best: float | None = None
        self.waited = 0

    def on_fit_start(self, state: State) -> None:
        if not state.history:  # a new call of `fit`, or new data after a checkpoint
            self.best, self.waited = None, 0
        self._sign = 1 if direction(self.monitor, self.mode, state.metric_names) == "max" else -1
        if not state.stopping:
            self._decide(state)  # a run that has stopped stays so when it is resumed

    def on_epoch_end(self, state: State) -> None:
        value = float(state.metrics[self.monitor])
        better = self.best is None or self._sign * (value - self.best) > self.min_delta
        if better and math.isfinite(value):
            self.best, self.waited = value, 0
        else:
            self.waited += 1
        self._decide(state)

    def _decide(self, state: State) -> None:
        if self.waited >= max(self.patience, 1):
            state.stop()
            if state.is_main:
                say(f"stopping early: {self.monitor} has not improved for {self.waited} epochs")

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor, "best": self.best, "waited": self.waited}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["monitor"] == self.monitor:
            self.best, self.waited = state_dict["best"], state_dict["waited"]
