"""Finding a learning rate by raising it until the loss gives way (Smith, 2017)."""

import math
import os
from collections.abc import Sequence

import numpy as np

from fleettrain.callbacks.base import Callback
from fleettrain.core.state import State
from fleettrain.errors import ConfigError

_MEMORY = 0.9  # of the moving average that evens out the batches
_DIVERGED = 3  # times the first loss's size, above the least
_ROWS, _COLUMNS = 10, 60


class FoundRate(float):
    """The suggested learning rate, which an optimizer takes as it is.

    Attributes:
        rates, losses: the curve that it was read from. The losses are a moving average.
    """

    rates: list[float]
    losses: list[float]

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the curve into a picture, whose format follows from `path`, as in "lr.png"."""
        from matplotlib.figure import Figure

        figure = Figure(layout="tight")
        axes = figure.subplots(subplot_kw={"xlabel": "learning rate", "ylabel": "loss"})
        axes.semilogx(self.rates, self.losses)
        axes.axvline(self, color="gray", linestyle="--", label=f"suggested: {self:.2g}")
        axes.legend()
        figure.savefig(path)

    def chart(self) -> str:
        """The curve as text."""
        places = np.log(self.rates)
        columns = np.linspace(places[0], places[-1], _COLUMNS)
        losses = np.interp(columns, places, self.losses)
        low, high = losses.min(), losses.max()
        rows = np.rint((high - losses) / (high - low) * (_ROWS - 1))
        blank = np.where(np.arange(_COLUMNS) == np.abs(columns - math.log(self)).argmin(), "|", " ")
        labels = {0: f"{high:.4g}", _ROWS - 1: f"{low:.4g}"}
        lines = [
            f"{labels.get(row, ''):>9} {''.join(np.where(rows == row, '*', blank))}".rstrip()
            for row in range(_ROWS)
        ]
        axis = f"{'':9} {self.rates[0]:<{_COLUMNS // 2}.2g}{self.rates[-1]:>{_COLUMNS // 2}.2g}"
        return "\n".join([f"loss by learning rate; suggested: {self:.2g}", *lines, axis])


class Sweep(Callback):
    """Gives each step the next of `rates`, and stops once the loss has diverged."""

    def __init__(self, rates: Sequence[float]) -> None:
        self._rates, self._average = rates, 0.0
        self.losses: list[float] = []

    def on_step_start(self, state: State) -> None:
        state.optimizer.set_lr(float(self._rates[state.step]))

    def on_step_end(self, state: State) -> None:
        self._average = _MEMORY * self._average + (1 - _MEMORY) * state.loss
        self.losses.append(self._average / (1 - _MEMORY**state.step))
        if self.losses[-1] > min(self.losses) + _DIVERGED * abs(self.losses[0]):
            state.stop()

    def result(self) -> FoundRate:
        """A tenth of the rate with the least loss, as training at that one is about to fail."""
        start = min(len(self.losses) // 5, 10)  # until then, the average is of too few batches
        best = start + int(np.argmin(self.losses[start:])) if self.losses else 0
        if best == start:
            raise ConfigError(
                "the loss did not fall at any rate. Give find_lr a lower min_lr, more steps or "
                "larger batches, or check the data."
            )
        found = FoundRate(self._rates[best] / 10)
        found.rates, found.losses = [*map(float, self._rates[: len(self.losses)])], self.losses
        return found
