"""Progress on the main rank."""

import importlib.util
import sys
import time
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from fleettrain.callbacks.base import Callback
from fleettrain.core.state import State
from fleettrain.utils.log import say

_BAR = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"
_COUNTER = "{desc} step {n_fmt}, {elapsed}{postfix}"


def _format(metrics: Mapping[str, Any]) -> str:
    return ", ".join(f"{k} {v:.4g}" for k, v in metrics.items() if isinstance(v, float))


def _place(state: State) -> str:
    return f"step {state.epoch_step}" + (f"/{total}" if (total := state.steps_per_epoch) else "")


def _kind_of_bar() -> Any:
    """The class that draws a live bar here, or None in a log."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    if not (shell and (hasattr(shell, "kernel") or "IPKernelApp" in shell.config)):
        return tqdm if sys.stderr.isatty() else None
    if importlib.util.find_spec("ipywidgets") is None:
        return tqdm  # a notebook redraws a line of text too
    from tqdm import notebook

    return notebook.tqdm


class ProgressBar(Callback):
    """A bar on a terminal or in Jupyter; in a log file, a plain line every `log_seconds`.

    Each epoch, and each validation within one, leaves a line.
    The Trainer adds one unless it has `progress=False`.
    """

    def __init__(self, log_seconds: float = 30) -> None:
        self.log_seconds = log_seconds
        self._bar: tqdm[Any] | None = None

    def on_epoch_start(self, state: State) -> None:
        self._began = self._shown = self._stepped = time.monotonic()
        self._rows = self._steps = 0
        self._title = f"epoch {state.epoch + 1}" + (f"/{state.epochs}" if state.epochs else "")
        self._ended, self._told = False, state.history[-1]["step"] if state.history else None
        if state.is_main and (bar := _kind_of_bar()):
            self._bar = bar(
                desc=self._title,
                total=state.steps_per_epoch,
                initial=state.epoch_step,
                bar_format=_BAR if state.steps_per_epoch else _COUNTER,
                leave=False,
                dynamic_ncols=True,
                mininterval=0,
                miniters=1,
            )

    def on_step_end(self, state: State) -> None:
        self._rows += state.rows
        self._steps += 1
        self._stepped = now = time.monotonic()
        interval = self.log_seconds if self._bar is None else 0.25
        if now - self._shown < interval or not state.is_main:
            return
        self._shown = now
        text = f"{_format(state.metrics)}, {self._speed()}"
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update(state.epoch_step - self._bar.n)
        elif total := state.steps_per_epoch:
            left = tqdm.format_interval(
                (now - self._began) / self._steps * (total - state.epoch_step)
            )
            say(f"{self._title} {_place(state)}: {text}, {left} left")
        else:
            say(f"{self._title} {_place(state)}: {text}")

    def on_results(self, state: State) -> None:
        self._tell(state, "" if self._ended else f" {_place(state)}")
        pause = time.monotonic() - self._stepped  # validation is no part of the speed
        self._began, self._stepped = self._began + pause, self._stepped + pause

    def on_epoch_end(self, state: State) -> None:
        self._ended = True
        self._close()
        if self._told == state.step:  # else `on_results` follows, with what hooks have logged
            self._tell(state, "")

    def on_fit_end(self, state: State) -> None:
        self._close()

    def on_exception(self, state: State) -> None:
        self._close()

    def _tell(self, state: State, place: str) -> None:
        self._told = state.step
        if state.is_main:
            say(f"{self._title}{place}: {_format(state.metrics)}, {self._speed()}")

    def _speed(self) -> str:
        return f"{self._rows / max(self._stepped - self._began, 1e-9):,.0f} rows/s"

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.n = self._bar.total or self._bar.n  # or a notebook keeps it, in red
            self._bar.close()
            self._bar = None
