"""All that surrounds the loop in a call of `fit`."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle

from fleettrain.compat.optimizers.rate import settings_of
from fleettrain.compat.optimizers.state import scheduler_of
from fleettrain.core.recipe import Schedule
from fleettrain.errors import ConfigError
from fleettrain.trainer.call import FitCall, loaded_weights
from fleettrain.trainer.feed import Feeder
from fleettrain.trainer.fit.defaults import DefaultOptimizers, checked_optimizers
from fleettrain.trainer.fit.learning_rate import LearningRate
from fleettrain.trainer.fit.loop import Loop
from fleettrain.trainer.fit.summary import summary
from fleettrain.trainer.modes import in_mode
from fleettrain.trainer.persistence.resume import Resumer
from fleettrain.trainer.run import Run
from fleettrain.trainer.validation import Evaluation
from fleettrain.utils.log import say


class Fitter:
    """Carries a run from one call of `fit` to the next."""

    def __init__(
        self, run: Run, lr_interval: str | None, lr_monitor: str | None, progress: bool
    ) -> None:
        self._run, self._lr_interval, self._lr_monitor = run, lr_interval, lr_monitor
        self._talks = progress and run.state.is_main
        self._default = None if run.state.optimizers else DefaultOptimizers(run.objective)
        self._last: FitCall | None = None  # if it stopped within an epoch

    def fit(
        self, call: FitCall, validation: list[Evaluation], val_every_steps: int | None
    ) -> list[dict[str, Any]]:
        run, state = self._run, self._run.state
        for each in validation:
            each.check_has_rows(run)
        self._reset(call, validation)
        self._prepare_optimizer(call)
        resumer = Resumer(run, call)
        rate = LearningRate(state, self._lr_interval, self._lr_monitor, call.epochs)
        with self._training(call, resumer):
            for line in summary(run) if self._talks else ():
                say(line)
            resumer.take_loaded_optimizer()
            run.hooks.call("on_restore")
            self._settle_vocabulary(call.feeder, validation)
            describe = self._describe if self._talks else None
            Loop(run, call, validation, val_every_steps, rate, self._check_model, describe).fit()
            resumer.check_trained()
        run.finished.append(resumer.finished())
        run.is_replaying = resumer.passed_over
        if self._last:
            call.identify()  # now, as its files may be gone by the next call
        return state.history

    def count_turns(self, rows: int) -> None:
        """Tell a `training_step` that takes turns how many there are, also before any `fit`."""
        objective, optimizers = self._run.objective, self._run.state.optimizers
        if objective.turns and optimizers:
            objective.turns.expect(len(optimizers))
        elif objective.turns and not (objective.turns.losses or objective.has_validation_step):
            # Only make_optimizer knows. Those of `fit` need its schedule, so these serve once.
            made = DefaultOptimizers(objective).begin_fit(Schedule(rows, 1, 1))
            objective.turns.expect(len(made))

    def _default_in_use(self) -> DefaultOptimizers | None:
        """The default optimizers, unless the script has its own, or a hook has replaced them."""
        default = self._default
        return default if default and self._run.state.optimizers == default.optimizers else None

    def _reset(self, call: FitCall, validation: list[Evaluation]) -> None:
        """Forget what belonged to the last call, except the place in the same data."""
        run, state = self._run, self._run.state
        if not (self._last and call.goes_on_from(self._last)):
            run.begin_epoch()
        run.tracker, run.results, run.requested = run.new_tracker(), None, set()
        call.first_step, call.first_epoch = state.step, state.epoch
        state.history, state.requests, state.exception = [], frozenset(), None
        state.stopping = state.validating = False
        names = [*run.tracker.names, *(name for each in validation for name in each.names(run))]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ConfigError(f"two results are called {twice[0]!r}: rename a validation set")
        state.metric_names = names
        if run.has_lost_layers():  # as for another task, whose classes are its own
            run.vocabulary = {}

    def _prepare_optimizer(self, call: FitCall) -> None:
        run, state, feeder = self._run, self._run.state, call.feeder
        rows, rows_per_step = (
            feeder.reader.count(),
            feeder.global_batch_size * run.context.accumulate,
        )
        state.steps_per_epoch = steps = math.ceil(rows / rows_per_step) if rows else None
        if self._default:
            whole = steps and call.epochs and steps * call.epochs - run.position // rows_per_step
            total = min(filter(None, (call.max_steps, whole)), default=None)
            state.optimizers = self._default.begin_fit(Schedule(rows_per_step, steps, total))
        else:
            checked_optimizers(state.optimizers, state.model)
        call.own_schedule = bool(self._default) and any(map(scheduler_of, state.optimizers))
        rates = {f"learning_rate_{i}": each.get_lr() for i, each in enumerate(state.optimizers)}
        state.settings = {
            "model": type(state.model).__name__,
            "optimizer": ", ".join(type(optimizer).__name__ for optimizer in state.optimizers),
            **(rates if len(rates) > 1 else {"learning_rate": state.optimizer.get_lr()}),
            "global_batch_size": feeder.global_batch_size,
            "accumulate": run.context.accumulate,
            "epochs": call.epochs,
            "max_steps": call.max_steps,
            "world_size": state.world_size,
            "seed": run.seed,
        }

    @contextmanager
    def _training(self, call: FitCall, resumer: Resumer) -> Iterator[None]:
        run, state = self._run, self._run.state
        call.loaded = loaded_weights(state.model)
        if run.hooks.has("on_restore"):
            call.identify()  # before the loop reads the data
        try:
            with (
                paddle.enable_grad(),  # or a run under no_grad would silently learn nothing
                in_mode(run.objective, state, training=True),
                run.hooks.around("around_fit"),
                ExitStack() as stack,
            ):
                if default := self._default_in_use():
                    default.take_up()
                    stack.enter_context(default.rates_applied())
                run.share_weights(always=bool(run.finished))
                interval = {"lr_interval": self._lr_interval or "step"}
                call.optimizers = [settings_of(each) | interval for each in state.optimizers]
                self.count_turns(call.feeder.global_batch_size)
                with run.engine.training():
                    run.snapshots = resumer
                    yield
        except BaseException as error:
            state.exception = error
            run.hooks.call("on_exception")
            raise
        finally:
            run.snapshots, self._last = None, call if state.epoch_step else None

    def _settle_vocabulary(self, feeder: Feeder, validation: list[Evaluation]) -> None:
        """Keep the class numbers that the model has learned, unless it is given another task."""
        run = self._run
        feeder.reader.follow_in_training(run.vocabulary)
        run.vocabulary = feeder.reader.vocabulary()
        for each in validation:
            each.feeder.reader.follow(run.vocabulary)

    def _check_model(self) -> None:
        if default := self._default_in_use():
            default.check()

    def _describe(self, batch: Any) -> None:
        if line := self._run.objective.fields.describe(batch):
            say(line)
