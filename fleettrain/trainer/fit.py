"""The training loop."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fleettrain.core import seeding
from fleettrain.core.loss import StepOutput
from fleettrain.core.state import STOP
from fleettrain.errors import DataError
from fleettrain.metrics.tracker import SHARE_EVERY, MetricTracker
from fleettrain.strategies.engine import Agreement
from fleettrain.trainer.feed import Feed, Feeder
from fleettrain.trainer.learning_rate import LearningRate
from fleettrain.trainer.run import Run
from fleettrain.trainer.statistics import StatisticsGuard


@dataclass
class Loop:
    run: Run
    feeder: Feeder
    validate: Callable[[], dict[str, float]] | None
    metrics: Any
    learning_rate: LearningRate
    epochs: int | None
    max_steps: int | None

    def fit(self) -> None:
        run, state, hooks = self.run, self.run.state, self.run.hooks
        self.new_tracker()
        hooks.call("on_restore")
        state.epochs = None if self.epochs is None else run.first_epoch + self.epochs
        state.stopping = run.superseded
        hooks.call("on_fit_start")
        while not state.stopping and (state.epochs is None or state.epoch < state.epochs):
            run.results = None
            hooks.call("on_epoch_start")
            with self.feeder.feed(run, training=True) as feed:
                whole = self.train(feed)
            if state.epoch_step:
                self.report(whole)
            elif whole:
                raise DataError(f"the training data gave no rows in epoch {state.epoch + 1}")
            if whole:
                state.epoch, state.epoch_step, run.position = state.epoch + 1, 0, 0
                self.new_tracker()
                self.boundary(False, 0)
        state.group.barrier()  # the last boundary was only a `count`
        run.engine.synchronize()
        hooks.call("on_fit_end")

    def train(self, feed: Feed) -> bool:
        """Take steps, and return whether they reached the end of the epoch."""
        run, state, hooks = self.run, self.run.state, self.run.hooks
        statistics = StatisticsGuard(state.model)

        def record(outcome: StepOutput, rows: int) -> None:
            self.tracker.add(outcome, rows)
            feed.read_ahead(run.context.accumulate)

        while True:
            with hooks.around("around_data"):
                passes = feed.take(run.context.accumulate)
            batches = [batch for batch in passes if batch.rows]
            agreed = self.boundary(bool(passes), sum(batch.rows for batch in batches))
            if state.stopping or not agreed.has_data:
                return not agreed.has_data
            state.rows, state.skipped = agreed.rows, False
            seeding.seed_all(seeding.STEP, run.seed, state.step, state.rank)
            hooks.call("on_step_start")
            with statistics:
                state.loss, weight = run.engine.step(batches, agreed.rows, record)
            if math.isfinite(state.loss):  # else a callback has skipped the update
                self.tracker.add_loss(state.loss, weight / state.world_size)
            if not state.skipped:
                self.learning_rate.after_update()
            state.step += 1
            state.epoch_step += 1
            run.position += run.context.accumulate * self.feeder.global_batch_size
            if state.step % SHARE_EVERY == 0:
                self.tracker.share()
            hooks.call("on_step_end")

    def boundary(self, has_data: bool, rows: int) -> Agreement:
        """Agree with the other ranks on what comes next."""
        run, state = self.run, self.run.state
        asked = set(run.requested)
        run.requested -= asked  # a signal handler may add to it meanwhile
        with run.hooks.around("around_communication"):
            agreed = run.engine.agree(has_data, rows, asked)
        state.requests = agreed.requests
        done = self.max_steps is not None and state.step - run.first_step >= self.max_steps
        state.stopping = state.stopping or done or STOP in agreed.requests
        run.hooks.call("on_boundary")
        return agreed

    def report(self, whole: bool) -> None:
        """Validate, and add the epoch to the history."""
        run, state = self.run, self.run.state
        run.results = entry = {"epoch": state.epoch, "step": state.step, **self.tracker.results()}
        if self.validate:
            entry.update({f"val_{name}": value for name, value in self.validate().items()})
            run.hooks.call("on_eval_end")
        state.history.append(entry)
        if whole:
            self.learning_rate.after_epoch(entry)
        run.hooks.call("on_epoch_end")

    def new_tracker(self) -> None:
        self.tracker = self.run.tracker = MetricTracker(
            self.metrics, self.run.state.group, self.run.objective.loss
        )
