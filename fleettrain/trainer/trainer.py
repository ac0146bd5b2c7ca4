"""The Trainer."""

import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import paddle

from fleettrain.callbacks.base import Callback
from fleettrain.callbacks.progress import ProgressBar
from fleettrain.compat.optimizer import scheduler_of
from fleettrain.core import seeding
from fleettrain.core.objective import Objective
from fleettrain.core.recipe import Schedule
from fleettrain.cpu import tuning
from fleettrain.data.adapters.adapt import as_reader
from fleettrain.data.identity import check_ranks
from fleettrain.data.plan import Reader
from fleettrain.distributed.environment import detect_role
from fleettrain.errors import ConfigError, check_counts
from fleettrain.metrics.tracker import MetricTracker
from fleettrain.strategies.options import Strategy
from fleettrain.trainer import defaults, saving
from fleettrain.trainer.device import use_device
from fleettrain.trainer.evaluate import evaluate
from fleettrain.trainer.feed import Feeder
from fleettrain.trainer.fit import Loop
from fleettrain.trainer.learning_rate import LearningRate
from fleettrain.trainer.predict import predict
from fleettrain.trainer.run import Run
from fleettrain.utils.log import say


class Trainer:
    """Trains a dynamic-graph model in the way that the script was launched. See docs/api.md."""

    def __init__(
        self,
        model: paddle.nn.Layer,
        optimizer: paddle.optimizer.Optimizer | None = None,
        *,
        loss: Callable[..., Any] | None = None,
        metrics: Any = None,
        callbacks: Sequence[Callback] = (),
        strategy: Strategy | None = None,
        accumulate: int = 1,
        seed: int = 0,
        compile: bool = False,
        device: str = "auto",
        progress: bool = True,
        lr_interval: Literal["step", "epoch"] = "step",
        lr_monitor: str | None = None,
        labels: str | Sequence[str] | int | None = None,
    ) -> None:
        if not isinstance(model, paddle.nn.Layer) or isinstance(model, paddle.DataParallel):
            raise ConfigError(f"the model must be a plain paddle.nn.Layer, not {type(model)}")
        if lr_interval not in ("step", "epoch"):
            raise ConfigError(f"lr_interval must be 'step' or 'epoch', not {lr_interval!r}")
        check_counts(accumulate=accumulate)
        check_counts(0, seed=seed)
        if optimizer is not None:
            defaults.check_optimizer(optimizer, model)
        if progress and not any(isinstance(callback, ProgressBar) for callback in callbacks):
            callbacks = [*callbacks, ProgressBar()]

        # Every BatchNorm layer says this, and there is nothing for a user to do about it.
        warnings.filterwarnings("ignore", "When training, we now always track global mean")
        role = detect_role()
        objective = Objective(model, loss, compile, labels)
        device = use_device(device, role, objective)
        if device == "cpu":
            tuning.tune()
        self._run = Run(objective, optimizer, strategy, callbacks, role, device, seed, accumulate)
        self.model, self.state = model, self._run.state
        self.rank, self.world_size = role.rank, role.world_size
        self.is_main = role.rank == 0 and role.kind == "worker"
        self._metrics = defaults.default_metrics(objective) if metrics is None else metrics
        self._names = MetricTracker(self._metrics, self.state.group, objective.loss).names
        self._chooses_optimizer = optimizer is None
        self._progress, self._lr_interval, self._lr_monitor = progress, lr_interval, lr_monitor
        self._training_reader: Reader | None = None
        self._connected = False

    @property
    def optimizer(self) -> paddle.optimizer.Optimizer | None:
        """The script's optimizer, or the default one once `fit` has made it."""
        return self.state.optimizer

    def fit(
        self,
        data: Any,
        val_data: Any = None,
        *,
        epochs: int | None = None,
        max_steps: int | None = None,
        batch_size: int = 32,
        global_batch_size: int | None = None,
        shuffle: bool = True,
    ) -> list[dict[str, Any]]:
        """Train, and return one dict per epoch. `epochs` is 1 unless `max_steps` is given."""
        check_counts(0, epochs=epochs, max_steps=max_steps)
        epochs = 1 if epochs is None and max_steps is None else epochs
        with self._session() as run:
            self._training_reader, state = None, self.state
            feeder = self._feeder(data, batch_size, global_batch_size, shuffle)
            self._training_reader = feeder.reader
            validate, state.metric_names = None, list(self._names)
            if val_data is not None:
                validation = self._feeder(val_data, batch_size, global_batch_size)
                validate = partial(evaluate, run, validation, self._metrics)
                state.metric_names += [f"val_{name}" for name in self._names]
            self._prepare(feeder, epochs, max_steps)
            rate = LearningRate(
                state.optimizer, self._lr_interval, self._lr_monitor, state.metric_names
            )
            try:
                with (
                    paddle.enable_grad(),  # or a run under no_grad would silently learn nothing
                    run.in_mode(training=True),
                    run.hooks.around("around_fit"),
                    run.engine.training(),
                ):
                    if self._progress and self.is_main:
                        for line in defaults.summary(run, self._names[1:]):
                            say(line)
                    Loop(run, feeder, validate, self._metrics, rate, epochs, max_steps).fit()
            except BaseException as error:
                state.exception = error
                run.hooks.call("on_exception")
                raise
            run.fit_index += 1
            return state.history

    def evaluate(
        self, data: Any, batch_size: int = 32, *, global_batch_size: int | None = None
    ) -> dict[str, float]:
        """The loss and the metrics over every row, the same on every rank."""
        with self._session() as run:
            feeder = self._feeder(data, batch_size, global_batch_size)
            before = run.results
            run.results = results = evaluate(run, feeder, self._metrics)
            run.hooks.call("on_eval_end")
            run.results = before
            return results

    def predict(
        self, data: Any, batch_size: int = 32, *, global_batch_size: int | None = None
    ) -> Any:
        """The model's output for every row, in input order, on every rank."""
        with self._session() as run:
            return predict(run, self._feeder(data, batch_size, global_batch_size))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights, sparse tables included, to a folder. Call it on every rank."""
        with self._session() as run:
            saving.save(run, path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Read the weights that `save` or a `Checkpoint` wrote. Call it on every rank."""
        with self._session() as run:
            saving.load(run, path)

    def export(self, path: str | os.PathLike[str], **options: Any) -> None:
        """Write a Paddle inference model. Call it on every rank."""
        from fleettrain.export.writer import export

        with self._session() as run, run.trained_weights():
            export(run.state, run.objective, path, **options)

    @contextmanager
    def _session(self) -> Iterator[Run]:
        paddle.set_device(self.state.device)
        if not self._connected:
            self._run.engine.start()
            self._connected = True
        with seeding.generators_kept():
            yield self._run

    def _feeder(
        self, data: Any, batch_size: int, global_batch_size: int | None, shuffle: bool = False
    ) -> Feeder:
        check_counts(batch_size=batch_size, global_batch_size=global_batch_size)
        reader = as_reader(data, self.state.group, keep_batches=global_batch_size is None)
        check_ranks(reader, self.state.group)
        if self._training_reader is not None:
            reader.follow(self._training_reader.vocabulary())
        rows = global_batch_size or (reader.batch_size or batch_size) * self.world_size
        return Feeder(reader, int(rows), shuffle)

    def _prepare(self, feeder: Feeder, epochs: int | None, max_steps: int | None) -> None:
        """Set the state up for a new call of `fit`."""
        run, state = self._run, self.state
        run.begin_fit()
        rows_per_step = feeder.global_batch_size * run.context.accumulate
        rows = feeder.reader.count()
        state.steps_per_epoch = steps = math.ceil(rows / rows_per_step) if rows else None
        limits = [limit for limit in (max_steps, steps and epochs and steps * epochs) if limit]
        # A default schedule spans one call of `fit`, so the next call needs a new one.
        if self._chooses_optimizer and (not state.optimizer or scheduler_of(state.optimizer)):
            schedule = Schedule(rows_per_step, steps, min(limits, default=None))
            state.optimizer = defaults.default_optimizer(self.model, schedule)
        state.settings = {
            "model": type(self.model).__name__,
            "optimizer": type(state.optimizer).__name__,
            "learning_rate": state.optimizer.get_lr(),
            "global_batch_size": feeder.global_batch_size,
            "accumulate": run.context.accumulate,
            "epochs": epochs,
            "max_steps": max_steps,
            "world_size": state.world_size,
            "seed": run.seed,
        }
