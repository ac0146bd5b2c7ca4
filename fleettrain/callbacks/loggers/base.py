"""What to log, and when."""

import importlib.util
import numbers
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fleettrain.callbacks.base import Callback
from fleettrain.core.state import State
from fleettrain.errors import ConfigError, check_counts
from fleettrain.utils.redact import redact


class Logger(Callback, ABC):
    """The base of the loggers. A subclass needs only `write`, which the main rank alone calls.

    Args:
        every_steps: the steps between two points of `train/` and `speed/`. None for no such points.
        hparams: logged beside the run's own hyperparameters, with secrets hidden.

    Example:
        class Printer(Logger):
            def write(self, values, step):
                print(step, values)
    """

    def __init__(
        self, every_steps: int | None = 10, *, hparams: Mapping[str, Any] | None = None
    ) -> None:
        check_counts(every_steps=every_steps)
        self.every_steps, self.hparams = every_steps, dict(hparams or {})
        self._is_open = False
        self._mark: dict[str, Any] = {}

    def open(self, state: State, mark: Mapping[str, Any]) -> None:
        """Begin a call of `fit`. Go on from `mark`, which is empty for a new run."""

    @abstractmethod
    def write(self, values: Mapping[str, float], step: int) -> None:
        """Add one point to each of some curves, which have tags such as "train/loss"."""

    def mark(self) -> dict[str, Any]:
        """Flush, and return plain values that tell `open` where the log ends now."""
        return {}

    def close(self, error: BaseException | None) -> None:
        """End a call of `fit`, which `error` is about to leave if there is one."""

    def write_results(self, state: State) -> None:
        """Log a new entry of the history. By default, its numbers as "epoch/" curves."""
        values = {
            f"epoch/{name}": float(value)
            for name, value in state.metrics.items()
            if name not in ("epoch", "step") and isinstance(value, numbers.Real)
        }
        self.write(values, state.step)

    def settings(self, state: State) -> dict[str, Any]:
        """The hyperparameters as numbers and text, without secrets."""
        return {
            str(name): value if _is_number(value) else redact(str(value), str(name))
            for name, value in {**state.settings, **self.hparams}.items()
            if value is not None
        }

    @contextmanager
    def around_fit(self, state: State) -> Iterator[None]:
        if state.step == 0:
            self._mark = {}
        error = None
        try:
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            if self._is_open:
                self._is_open = False
                try:
                    self._mark = self.mark()
                finally:
                    self.close(error)

    def on_fit_start(self, state: State) -> None:
        if state.is_main and not state.stopping:  # a call that is passed over has its curves
            self.open(state, self._mark)
            self._is_open = True

    def on_epoch_start(self, state: State) -> None:
        self._restart_clock()

    @contextmanager
    def around_data(self, state: State) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._waited += time.perf_counter() - began

    def on_step_start(self, state: State) -> None:
        if self._is_due(state.step + 1):  # by the step's end, the scheduler has moved on
            several = len(optimizers := state.optimizers) > 1
            self._rates = {
                "train/learning_rate" + f"_{place}" * several: optimizer.get_lr()
                for place, optimizer in enumerate(optimizers)
            }

    def on_step_end(self, state: State) -> None:
        self._rows += state.rows
        self._steps += 1
        if not self._is_due(state.step):
            return
        # A scalar that this step lacks is logged at the last one that had it, if that is new.
        since = max(state.step - (self.every_steps or 0), min(state.step - 1, 1))
        points: dict[int, dict[str, float]] = {state.step: {}}
        for name, (step, value) in state.latest_scalars().items():
            if step > since:
                points.setdefault(step, {})[f"train/{name}"] = value
        if self._is_open:
            points[state.step] = {
                "train/loss": state.loss,
                **self._rates,
                "speed/rows_per_second": self._rows / (time.perf_counter() - self._began),
                "speed/data_wait_ms": 1000 * self._waited / self._steps,
                **points[state.step],
            }
            for step in sorted(points):
                self.write(points[step], step)
        self._restart_clock()

    def on_results(self, state: State) -> None:
        if self._is_open:
            self.write_results(state)
        self._restart_clock()  # validation is no part of the speed

    def state_dict(self) -> dict[str, Any]:
        return self.mark() if self._is_open else self._mark

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._mark = state_dict

    def _is_due(self, step: int) -> bool:
        return self.every_steps is not None and (step % self.every_steps == 0 or step == 1)

    def _restart_clock(self) -> None:
        self._began, self._waited, self._rows, self._steps = time.perf_counter(), 0.0, 0, 0


def require(library: str) -> None:
    """Refuse a logger whose library is missing, without the time that importing it takes."""
    if importlib.util.find_spec(library) is None:
        raise ConfigError(f"this logger needs {library}: pip install 'fleettrain[{library}]'")


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (type(value) is int and abs(value) < 2**63)
