"""Saving a run as it goes, and resuming it."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from fleettrain.callbacks.base import Callback, StandIn
from fleettrain.callbacks.options import check_positive, direction
from fleettrain.compat.tensors import to_numpy
from fleettrain.errors import NonFiniteError, check_counts
from fleettrain.storage.folder import Location
from fleettrain.storage.series import Score, Series
from fleettrain.utils import signals
from fleettrain.utils import tree as trees
from fleettrain.utils.log import say

if TYPE_CHECKING:
    from fleettrain.core.state import State


class Checkpoint(Callback):
    """Resumes from the newest whole checkpoint in `dir`, a folder or an fsspec URL.

    It saves after each epoch, every `every_steps` or `every_minutes`, when training stops, and on
    SIGTERM or Ctrl-C. It keeps the last `keep` (all, for None) and the best by `monitor`, which is
    `val_loss` by default if there is validation data.
    """

    def __init__(
        self,
        dir: Location,
        every_steps: int | None = None,
        keep: int | None = 3,
        *,
        every_minutes: float | None = None,
        monitor: str | None = None,
        mode: str | None = None,
    ) -> None:
        check_counts(every_steps=every_steps, keep=keep)
        check_positive(every_minutes=every_minutes)
        self.dir, self.keep = dir, keep
        self.every_steps, self.every_minutes = every_steps, every_minutes
        self.monitor, self.mode = monitor, mode

    @contextmanager
    def around_fit(self, state: State) -> Iterator[None]:
        index = state.callbacks.index(self)
        self._due, self._failed = f"checkpoint {index} is due", f"checkpoint {index} has failed"
        self._is_last = not any(isinstance(c, Checkpoint) for c in state.callbacks[index + 1 :])
        self._writing: Future[None] | None = None
        self._score: Score | None = None
        with ExitStack() as stack:
            stack.enter_context(signals.deferred(state.request))
            state.on_main(lambda: self._open(stack))
            try:
                yield
            except BaseException:
                # The write under way is of a good step, so it is worth waiting for.
                if self._writing and (error := self._writing.exception()):
                    say(f"the last checkpoint was not written either: {error}")
                raise

    def _open(self, stack: ExitStack) -> None:
        self._series = Series(self.dir)
        stack.enter_context(self._series.claimed())
        self._writer = stack.enter_context(ThreadPoolExecutor(1, "fleettrain-checkpoint"))

    def for_static_graph(self, state: State) -> StandIn:
        return StandIn(needs_weights=True)

    def on_restore(self, state: State) -> None:
        newest = state.on_main(lambda: self._series.newest())
        folder, (tree, parts) = newest or (None, (None, ()))
        if state.restore(tree, parts) and state.is_main:
            if state._runtime.superseded:
                say(f"skipping this call of fit: {folder} is from a later one")
            else:
                say(f"resuming from {folder} (step {state.step}, epoch {state.epoch + 1})")

    def on_fit_start(self, state: State) -> None:
        names = state.metric_names
        monitor = self.monitor or ("val_loss" if "val_loss" in names else None)
        self._goal = (monitor, direction(monitor, self.mode, names)) if monitor else None
        self._saved, self._saved_at = (state.step, state.epoch), time.monotonic()
        # Buffers such as attention masks hold infinities on purpose.
        buffers = state.model.state_dict().items() if state.is_main else ()
        weights = dict(state.model.named_parameters())
        self._masks = {n for n, t in buffers if n not in weights and not _finite(to_numpy(t))}

    def on_epoch_end(self, state: State) -> None:
        if self._goal:
            self._score = Score(*self._goal, float(state.metrics[self._goal[0]]))

    def on_boundary(self, state: State) -> None:
        if state.requests:
            self._answer(state)
        if (state.step, state.epoch) == self._saved:
            return
        if state.stopping or state.epoch != self._saved[1]:
            self._save(state)
        elif state.epoch_step == state.steps_per_epoch:
            pass  # the end of the epoch is about to be saved
        elif self.every_steps and state.step % self.every_steps == 0:
            self._save(state)
        elif self.every_minutes and time.monotonic() - self._saved_at > 60 * self.every_minutes:
            self._saved_at = math.inf
            if state.is_main:  # clocks differ, so one decides
                state.request(self._due)

    def _answer(self, state: State) -> None:
        if self._failed in state.requests:
            state.on_main(self._wait)
        caught = next((number for number in signals.SIGNALS if number.name in state.requests), None)
        if (caught or self._due in state.requests) and (state.step, state.epoch) != self._saved:
            self._save(state)
        if caught:
            state.on_main(self._wait)
            if state.is_main:
                say(f"{caught.name}: stopping at step {state.step}; run again to resume")
            if self._is_last:
                signals.leave(caught)

    def on_fit_end(self, state: State) -> None:
        def finish() -> None:
            self._wait()
            if self._score and state.step in self._series.steps():
                # Stopping within an epoch, the run is saved before it is validated.
                self._series.rate(state.step, self._score)

        state.on_main(finish)

    def _save(self, state: State) -> None:
        state.on_main(self._wait)  # so that there is one copy in memory at most
        tree, parts = state.snapshot()
        step, score, self._score = state.step, self._score, None

        def report(write: Future[None]) -> None:
            if write.exception():
                state.request(self._failed)

        def start() -> None:
            first = list(itertools.islice(parts, 1))
            rest = itertools.chain(first, parts)
            self._writing = self._writer.submit(self._write, step, tree, rest, score)
            if first:  # sparse tables are read live, so training has to wait
                self._wait()
            else:
                self._writing.add_done_callback(report)

        state.on_main(start)
        self._saved, self._saved_at = (state.step, state.epoch), time.monotonic()

    def _write(self, step: int, tree: Any, parts: Iterator[Any], score: Score | None) -> None:
        def checked(name: str, weights: Any) -> Any:
            if not all(map(_finite, trees.leaves(weights))):
                raise NonFiniteError(
                    f"{name} holds NaN or infinity after step {step}, so no checkpoint was "
                    "written; earlier ones are kept. Lower the learning rate, or clip gradients."
                )
            return weights

        for name, array in [*tree["model"].items(), *tree.get("training_model", {}).items()]:
            if name not in self._masks:
                checked(name, array)
        self._series.add(step, tree, (checked("a sparse table", part) for part in parts), score)
        if self.keep:
            self._series.prune(step, self.keep)

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()


def _finite(value: Any) -> bool:
    floating = isinstance(value, np.ndarray) and value.dtype.kind in "fc"
    return not floating or bool(np.isfinite(value).all())
