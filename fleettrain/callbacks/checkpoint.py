"""Saving a run as it goes, and resuming it."""

import itertools
import math
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal

import numpy as np

from fleettrain.callbacks.base import Callback, StandIn
from fleettrain.callbacks.early_stopping import EarlyStopping
from fleettrain.callbacks.monitor import direction, validation_loss, watched_value
from fleettrain.callbacks.options import check_positive
from fleettrain.compat.tensors import to_numpy
from fleettrain.core.state import Snapshot, State
from fleettrain.errors import CheckpointError, ConfigError, NonFiniteError, check_counts
from fleettrain.storage.folder import Damaged, Folder, Location
from fleettrain.storage.saves import Contents, read_save
from fleettrain.storage.series import Place, Score, Series
from fleettrain.utils import signals
from fleettrain.utils import tree as trees
from fleettrain.utils.log import say


class Checkpoint(Callback):
    """Saves the run as it goes, and resumes from the newest whole checkpoint when it is run again.

    It saves after each epoch, around each validation, when training stops, and on a signal to end.

    Args:
        dir: a folder or an fsspec URL, for one run.
        every_steps, every_minutes: also save this often.
        keep: how many of the newest to keep, or None for all. The last and the best checkpoint of
            each of the script's calls of `fit` stay too.
        monitor: the metric that picks the best. Left out, that of `EarlyStopping`, or "val_loss".
        mode: whether "min" or "max" is better. Common names need none.
        new_data: "refuse" raises `CheckpointError` if the checkpoint is of other data, another seed
            or other loaded weights. "continue" trains on from it, with all its state.

    Example:
        >>> trainer = Trainer(model, callbacks=[Checkpoint("runs/ctr", new_data="continue")])
        >>> trainer.fit(today)
    """

    def __init__(
        self,
        dir: Location,
        every_steps: int | None = None,
        keep: int | None = 3,
        *,
        every_minutes: float | None = None,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        new_data: Literal["refuse", "continue"] = "refuse",
    ) -> None:
        check_counts(every_steps=every_steps, keep=keep)
        check_positive(every_minutes=every_minutes)
        if new_data not in ("refuse", "continue"):
            raise ConfigError(f"new_data must be 'refuse' or 'continue', not {new_data!r}")
        self.dir, self.keep, self.new_data = dir, keep, new_data
        self.every_steps, self.every_minutes = every_steps, every_minutes
        self.monitor, self.mode = monitor, mode

    @contextmanager
    def around_fit(self, state: State) -> Iterator[None]:
        index = state.callbacks.index(self)
        self._due, self._failed = f"checkpoint {index} is due", f"checkpoint {index} has failed"
        self._is_last = not any(isinstance(c, Checkpoint) for c in state.callbacks[index + 1 :])
        self._writes: list[Future[None]] = []
        self._score: Score | None = None
        with ExitStack() as stack:
            stack.enter_context(signals.deferred(state.request))
            state.on_main(lambda: self._open(stack))
            try:
                yield
            except BaseException:
                # The write under way is of a good step, so it is worth waiting for.
                for error in filter(None, (write.exception() for write in self._writes)):
                    say(f"the last checkpoint was not written either: {error}")
                raise

    def _open(self, stack: ExitStack) -> None:
        self._series = Series(self.dir)
        stack.enter_context(self._series.claimed())
        self._writer = stack.enter_context(ThreadPoolExecutor(1, "fleettrain-checkpoint"))

    def for_static_graph(self, state: State) -> StandIn:
        return StandIn(needs_weights=True)

    def on_restore(self, state: State) -> None:
        newest = state.on_main(lambda: self._newest())
        folder, (tree, parts) = newest or (None, (None, ()))
        restored = state.restore(tree, parts, new_data=self.new_data, earlier=self._read)
        self._resumed = restored and state.is_main and not state.stopping
        if self._resumed:
            say(f"resuming from {folder} (step {state.step}, epoch {state.epoch + 1})")

    def _newest(self) -> tuple[Folder, Contents] | None:
        newest = self._series.newest()
        if newest and "progress" not in newest[1][0]:
            raise CheckpointError(f"{newest[0]} is a saved model: give Checkpoint another folder")
        return newest

    def _read(self, step: int) -> Snapshot | None:
        with suppress(Damaged):
            return Snapshot(*read_save(self._series.at(step)))
        return None

    def _choose_goal(self, state: State) -> tuple[str, str] | None:
        stoppers = [each for each in state.callbacks if isinstance(each, EarlyStopping)]
        watched = {each.monitor: each.mode for each in stoppers}
        if len(watched) > 1 and not self.monitor:
            raise ConfigError(
                f"pass Checkpoint(monitor=) to say which of {', '.join(watched)} picks the best"
            )
        monitor = self.monitor or next(iter(watched), None)
        monitor = monitor or validation_loss(state.metric_names, "Checkpoint(monitor=)")
        if monitor is None:
            return None
        return monitor, direction(monitor, self.mode or watched.get(monitor), state)

    def on_fit_start(self, state: State) -> None:
        self._goal, self._first_step = self._choose_goal(state), state.step
        self._saved, self._saved_at = _reached(state), time.monotonic()
        # Buffers such as attention masks hold infinities on purpose.
        buffers = state.model.state_dict().items() if state.is_main else ()
        weights = dict(state.model.named_parameters())
        self._masks = {n for n, t in buffers if n not in weights and not _finite(to_numpy(t))}

    def on_results(self, state: State) -> None:
        if self._goal and (value := watched_value(self._goal[0], state)) is not None:
            self._score = Score(*self._goal, value)

    def on_boundary(self, state: State) -> None:
        if state.requests:
            self._answer(state)
        if self._is_saved(state):
            return
        if state.stopping or state.validating or _reached(state)[1:] != self._saved[1:]:
            self._save(state)
        elif state.epoch_step == state.steps_per_epoch:
            pass  # the end of the epoch is about to be saved
        elif self.every_steps and state.step % self.every_steps == 0:
            self._save(state)
        elif self.every_minutes and time.monotonic() - self._saved_at > 60 * self.every_minutes:
            self._saved_at = math.inf
            if state.is_main:  # clocks differ, so one decides
                state.request(self._due)

    def _is_saved(self, state: State) -> bool:
        # Without a step or a result of its own, a call must not write over the last one's end.
        idle = state.step == self._first_step and not state.history
        return idle or _reached(state) == self._saved

    def _answer(self, state: State) -> None:
        if self._failed in state.requests:
            state.on_main(self._wait)
        caught = next((number for number in signals.SIGNALS if number.name in state.requests), None)
        if (caught or self._due in state.requests) and not self._is_saved(state):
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
        if self._resumed and state.step == self._first_step:
            say(
                f"fit took no step, as {self._series.folder} holds its end already. To train, give "
                "it more epochs or steps, or use another folder"
            )

    def _save(self, state: State) -> None:
        # Memory holds one step's copy at most, which its two snapshots share.
        if state.step != self._saved[0]:
            state.on_main(self._wait)
        tree, parts = state.snapshot()
        step, score, self._score = state.step, self._score, None

        def report(write: Future[None]) -> None:
            if write.exception():
                state.request(self._failed)

        def start() -> None:
            first = list(itertools.islice(parts, 1))
            rest = itertools.chain(first, parts)
            self._writes.append(self._writer.submit(self._write, step, tree, rest, score))
            if first:  # sparse tables are read live, so training has to wait
                self._wait()
            else:
                self._writes[-1].add_done_callback(report)

        state.on_main(start)
        self._saved, self._saved_at = _reached(state), time.monotonic()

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
        tables = (checked("a sparse table", part) for part in parts)
        self._series.add(step, tree, tables, score, _place(tree))
        if self.keep:
            self._series.prune(step, self.keep)

    def _wait(self) -> None:
        while self._writes:
            self._writes.pop(0).result()


def _reached(state: State) -> tuple[int, int, int]:
    return state.step, state.epoch, len(state.history)


def _place(tree: Any) -> Place:
    calls = [[call["first_step"], call["last_step"]] for call in tree["run"]["finished"] if call]
    progress = tree["progress"]
    return Place(tree["run"]["id"], [*calls, [progress["first_step"], progress["step"]]])


def _finite(value: Any) -> bool:
    floating = isinstance(value, np.ndarray) and value.dtype.kind in "fc"
    return not floating or bool(np.isfinite(value).all())
