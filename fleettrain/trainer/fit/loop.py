"""The training loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fleettrain.core import seeding
from fleettrain.core.loss import StepOutput
from fleettrain.data.plan import Batch
from fleettrain.errors import DataError
from fleettrain.metrics.tracker import SHARE_EVERY
from fleettrain.strategies.engine import Agreement
from fleettrain.trainer.call import FitCall
from fleettrain.trainer.evaluate import evaluate
from fleettrain.trainer.feed import Feed
from fleettrain.trainer.fit.batch_hook import replaced
from fleettrain.trainer.fit.learning_rate import LearningRate
from fleettrain.trainer.fit.statistics import StatisticsGuard
from fleettrain.trainer.run import Run
from fleettrain.trainer.validation import Evaluation


@dataclass
class Loop:
    run: Run
    call: FitCall
    validation: list[Evaluation]
    val_every_steps: int | None
    learning_rate: LearningRate
    check_model: Callable[[], None]  # that hooks have given it nothing that would go untrained
    on_first_batch: Callable[[Any], None] | None

    def fit(self) -> None:
        run, call, state, hooks = self.run, self.call, self.run.state, self.run.hooks
        state.epochs = None if call.epochs is None else call.first_epoch + call.epochs
        run.compare_loggers()
        hooks.call("on_fit_start")
        while not state.stopping and (state.epochs is None or state.epoch < state.epochs):
            run.results = None
            hooks.call("on_epoch_start")
            self.check_model()
            with call.feeder.feed(run, training=True) as feed:
                whole = self.train(feed)
            if self.has_trained():
                self.end_epoch(whole)
            elif whole and not state.epoch_step:
                raise DataError(
                    f"the training data gave no rows in epoch {state.epoch + 1}. "
                    "Check its path and any filter; a stream must start anew each epoch"
                )
            if whole:
                run.begin_epoch()
                self.boundary(False, 0)
        state.group.barrier()  # the last boundary was only a `count`
        run.engine.synchronize()
        hooks.call("on_fit_end")

    def train(self, feed: Feed) -> bool:
        """Take steps, and return whether they reached the end of the epoch."""
        run, state, hooks = self.run, self.run.state, self.run.hooks
        accumulate, statistics = run.context.accumulate, StatisticsGuard(state.model)

        def record(output: StepOutput, batch: Batch) -> None:
            run.tracker.add(output, batch.rows, batch.data)
            feed.read_ahead(accumulate)

        while True:
            with hooks.around("around_data"):
                taken = feed.take(accumulate)
            batches = [batch for batch in taken if batch.rows]
            rows = sum(batch.rows for batch in batches)
            agreed = self.boundary(bool(taken), rows)
            if state.validating and agreed.has_data and not state.stopping:
                self.learning_rate.after_results(self.add_results())
                run.tell_results("on_results")
                run.results = None
                agreed = self.boundary(bool(taken), rows)  # to save the score, or to stop
            if state.stopping or not agreed.has_data:
                return not agreed.has_data
            if self.on_first_batch and batches:
                self.on_first_batch(batches[0].data)
                self.on_first_batch = None
            state.rows, state.skipped = agreed.rows, False
            seeding.seed_all(seeding.STEP, run.seed, state.step, state.rank)
            hooks.call("on_step_start")
            run.tracker.scalars.begin_step(state.step + 1, state.rows)
            if hooks.has("on_batch"):
                batches = replaced(run, batches)
            with statistics:
                state.loss, weight = run.engine.step(batches, agreed.rows, record)
            if math.isfinite(state.loss):  # else a callback has skipped the update
                run.tracker.add_loss(state.loss, weight / state.world_size)
            if not state.skipped:
                self.learning_rate.after_update(state.epoch_step, run.engine.skipped_turns)
            state.step += 1
            state.epoch_step += 1
            run.position += accumulate * self.call.feeder.global_batch_size
            if state.step % SHARE_EVERY == 0:
                run.tracker.share()
            hooks.call("on_step_end")
            run.tracker.scalars.settle()

    def boundary(self, has_data: bool, rows: int) -> Agreement:
        """Agree with the other ranks on what comes next."""
        run, state, limit = self.run, self.run.state, self.call.max_steps
        asked = run.take_requests()
        with run.hooks.around("around_communication"):
            agreed = run.engine.agree(has_data, rows, asked)
        state.stopping |= limit is not None and state.step - self.call.first_step >= limit
        every = self.val_every_steps
        due = self.validation and (not agreed.has_data or (every and state.step % every == 0))
        state.validating = bool(due) and self.has_trained() and not self.has_results()
        run.show_requests(agreed.requests)
        return agreed

    def has_trained(self) -> bool:
        """Whether this call of `fit` has taken steps in this epoch."""
        return self.run.state.epoch_step > 0 and self.run.state.step > self.call.first_step

    def has_results(self) -> bool:
        """Whether the history has an entry for the present weights."""
        state = self.run.state
        return bool(state.history) and state.history[-1]["step"] == state.step

    def add_results(self) -> dict[str, Any]:
        """Validate, and add an entry to the history."""
        run, state = self.run, self.run.state
        run.results = entry = {"epoch": state.epoch, "step": state.step, **run.tracker.results()}
        if self.validation:
            state.validating = True
            evaluate(run, self.validation, entry, validating=True)
            state.validating = False
        state.history.append(entry)
        return entry

    def end_epoch(self, whole: bool) -> None:
        run, is_new = self.run, not self.has_results()
        run.results = self.add_results() if is_new else run.state.history[-1]
        if whole and is_new:
            self.learning_rate.after_results(run.results)
        if whole:
            self.learning_rate.after_epoch()
        run.tell_results("on_epoch_end")
        if is_new:
            run.tell_results("on_results")
