"""The Trainer."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias

import paddle
from numpy.typing import ArrayLike
from paddle.io import DataLoader, Dataset
from paddle.static import InputSpec

from fleettrain.callbacks.base import Callback
from fleettrain.callbacks.progress import ProgressBar
from fleettrain.core import seeding
from fleettrain.core.objective import Objective
from fleettrain.core.ragged import Ragged
from fleettrain.cpu import tuning
from fleettrain.data.adapters.adapt import as_reader
from fleettrain.data.identity import check_ranks
from fleettrain.data.plan import Reader
from fleettrain.distributed.environment import detect_role
from fleettrain.distributed.joining import expect, first_call
from fleettrain.errors import ConfigError, DataError, check_counts
from fleettrain.strategies.options import Strategy
from fleettrain.trainer import defaults, saving
from fleettrain.trainer.device import use_device
from fleettrain.trainer.evaluate import evaluate
from fleettrain.trainer.feed import Feeder
from fleettrain.trainer.fitter import Fitter
from fleettrain.trainer.predict import predict
from fleettrain.trainer.run import Run

Field: TypeAlias = ArrayLike | Ragged | Mapping[str, ArrayLike]
Data: TypeAlias = Reader | Dataset | DataLoader | Sequence[Field] | Mapping[str, Field] | ArrayLike
Metric: TypeAlias = str | paddle.metric.Metric | Callable[..., object]


class Trainer:
    """Trains a dynamic-graph model in the way that the script was launched.

    The same script runs as one process, as many ranks or against parameter servers. In a job, call
    every method on every rank, with the same data.

    Args:
        model: any layer. It holds the trained weights afterwards, on every worker.
        optimizer: left out, the one from the model's `make_optimizer(schedule)`, or Adam.
        loss: `(output, label)` to the batch's loss. Left out, the model's `training_step` or
            `loss`, or cross-entropy.
        metrics: names such as "accuracy", functions or metric objects, in a list or named in a
            dict. Left out, the model's `metrics`, or accuracy with the default loss.
        labels: which fields of a batch are labels: a key, a list of keys, or how many fields end a
            tuple. Needed only where `forward` and the usual names leave doubt.
        callbacks: called in this order, on every rank.
        strategy: options from `fleettrain.strategies`. Left out, the launch decides.
        accumulate: the batches in one update, which is that of one big batch.
        seed: decides the order of rows, augmentation, dropout and new rows of sparse tables.
        compile: run the model through `paddle.jit.to_static`.
        device: "auto", "cpu", "gpu", or any name that `paddle.set_device` takes.
        progress: print a summary, and a bar on a terminal or plain lines in a log.
        lr_interval: step the scheduler after each "step" or each "epoch". Left out it is "step",
            and a schedule that is evidently written for epochs is refused.
        lr_monitor: what `ReduceOnPlateau` watches. Left out, "val_loss", or "loss" without
            validation.

    Attributes:
        model, rank, world_size, is_main: the model, and this process's place in the job.
        state: what callbacks see.

    Example:
        >>> trainer = Trainer(model, callbacks=[Checkpoint("runs/first")])
        >>> history = trainer.fit((x, y), (val_x, val_y), epochs=5)
        >>> scores = trainer.predict(new_x)
    """

    def __init__(
        self,
        model: paddle.nn.Layer,
        optimizer: paddle.optimizer.Optimizer | None = None,
        *,
        loss: Callable[..., paddle.Tensor | Mapping[str, object]] | None = None,
        metrics: Metric | Sequence[Metric] | Mapping[str, Metric] | None = None,
        labels: str | Sequence[str] | int | None = None,
        callbacks: Sequence[Callback] = (),
        strategy: Strategy | None = None,
        accumulate: int = 1,
        seed: int = 0,
        compile: bool = False,
        device: str = "auto",
        progress: bool = True,
        lr_interval: Literal["step", "epoch"] | None = None,
        lr_monitor: str | None = None,
    ) -> None:
        if not isinstance(model, paddle.nn.Layer) or isinstance(model, paddle.DataParallel):
            raise ConfigError(f"the model must be a plain paddle.nn.Layer, not {type(model)}")
        if lr_interval not in (None, "step", "epoch"):
            raise ConfigError(f"lr_interval must be 'step' or 'epoch', not {lr_interval!r}")
        check_counts(accumulate=accumulate)
        check_counts(0, seed=seed)
        if optimizer is not None:
            defaults.check_optimizer(optimizer, model)
        if progress and not any(isinstance(callback, ProgressBar) for callback in callbacks):
            callbacks = [*callbacks, ProgressBar()]

        # Every BatchNorm layer says this, and there is nothing for a user to do about it.
        warnings.filterwarnings("ignore", "When training, we now always track global mean")
        expect(role := detect_role())
        objective = Objective(model, loss, compile, labels)
        device = use_device(device, role, objective)
        if device == "cpu":
            tuning.tune()
        metrics = defaults.default_metrics(objective) if metrics is None else metrics
        self._run = Run(
            objective, optimizer, metrics, strategy, callbacks, role, device, seed, accumulate
        )
        self._fitter = Fitter(self._run, lr_interval, lr_monitor, progress)
        self.model, self.state = model, self._run.state
        self.rank, self.world_size = role.rank, role.world_size
        self.is_main = role.rank == 0 and role.kind == "worker"
        self._needs_labels = not objective.has_step and labels is None
        self._started = False

    @property
    def optimizer(self) -> paddle.optimizer.Optimizer | None:
        """The script's optimizer, or the default one once `fit` has made it."""
        return self.state.optimizer

    def fit(
        self,
        data: Data,
        val_data: Data | None = None,
        *,
        epochs: int | None = None,
        max_steps: int | None = None,
        batch_size: int = 32,
        global_batch_size: int | None = None,
        shuffle: bool = True,
    ) -> list[dict[str, float]]:
        """Train until `epochs` or `max_steps`, whichever comes first; for one epoch without either.

        A further call trains on from where this one ended: on the same data, within the epoch.

        Args:
            data: a tuple or dict of arrays, a `Dataset`, `IterableDataset` or `DataLoader`, or a
                reader from `fleettrain.data`. Give every rank all of it.
            val_data: the same, to evaluate after each epoch.
            epochs: counted from the start of this call, across resumes.
            max_steps: optimizer updates, counted in the same way.
            batch_size: rows for each process. A `DataLoader` has its own.
            global_batch_size: rows over all processes, in place of `batch_size`. The result is then
                the same at any world size.
            shuffle: whether each epoch has its own order. A `DataLoader` or a stream has its own.

        Returns:
            For each epoch, a dict of "epoch", "step", "loss", the metrics, and those with "val_".

        Example:
            >>> history = trainer.fit(ImageFolder("train"), ImageFolder("val"), epochs=10)
            >>> history[-1]["val_accuracy"]
        """
        check_counts(0, epochs=epochs, max_steps=max_steps)
        epochs = 1 if epochs is None and max_steps is None else epochs
        with self._call("fit"):
            sizes = batch_size, global_batch_size
            feeder = self._feeder(data, *sizes, shuffle)
            validation = None if val_data is None else self._feeder(val_data, *sizes)
            return self._fitter.fit(feeder, validation, epochs, max_steps)

    def evaluate(
        self, data: Data, batch_size: int = 32, *, global_batch_size: int | None = None
    ) -> dict[str, float]:
        """The loss and the metrics over every row of `data`, the same on every rank.

        The arguments are those of `fit`. The batch size changes the speed, and not the result.
        """
        with self._call("evaluate") as run:
            feeder = self._feeder(data, batch_size, global_batch_size)
            feeder.reader.follow(run.vocabulary)
            return evaluate(run, feeder)

    def predict(
        self, data: Data, batch_size: int = 32, *, global_batch_size: int | None = None
    ) -> Any:
        """The model's output for every row of `data`, in its order, on every rank.

        The arguments are those of `fit`, and the data may lack its labels. The result is laid out
        as `forward`'s: a tensor becomes a numpy array, and what is no array a list, one item a row.
        """
        with self._call("predict") as run:
            feeder = self._feeder(data, batch_size, global_batch_size, ordered=True)
            feeder.reader.follow(run.vocabulary)
            return predict(run, feeder)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights, the sparse tables, the fields' roles and the class names.

        `path` is a folder or an fsspec URL: a new or empty one, or an earlier save to replace.
        """
        with self._call("save") as run:
            saving.save(run, path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Read a model, whatever launch wrote it. The optimizer is left as it is.

        `path` is a folder from `save`, a `Checkpoint`'s folder for its newest checkpoint, one of
        the "step-" folders in that, or the name "best" within it.
        """
        with self._call("load") as run:
            saving.load(run, path)

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        input_spec: InputSpec | Sequence[InputSpec] | Mapping[str, InputSpec] | None = None,
    ) -> None:
        """Write a Paddle inference model, which runs without fleettrain or the model's code.

        Args:
            path: the start of the files' names, as in `paddle.jit.save`. One that ends in ".onnx"
                gives an ONNX file.
            input_spec: the inputs' shapes and types, laid out like a batch without its labels.
                Left out, those of the data that the model has seen.
        """
        from fleettrain.export.writer import export

        with self._call("export") as run, run.trained_weights():
            export(run.state, run.objective, path, input_spec=input_spec, vocabulary=run.vocabulary)

    @contextmanager
    def _call(self, name: str) -> Iterator[Run]:
        paddle.set_device(self.state.device)
        if not self._started:
            with first_call(name):
                self._run.engine.start()
            self._started = True
        with self.state.group.call(name), seeding.generators_kept():
            if name != "fit":
                self._run.share_weights(always=False)
            yield self._run

    def _feeder(
        self,
        data: Data,
        batch_size: int,
        global_batch_size: int | None,
        shuffle: bool = False,
        ordered: bool = False,
    ) -> Feeder:
        check_counts(batch_size=batch_size, global_batch_size=global_batch_size)
        reader = as_reader(
            data, self.state.group, keep_batches=global_batch_size is None, ordered=ordered
        )
        if reader.labelled is False and self._needs_labels and not ordered:
            raise DataError(
                f"this {type(reader).__name__} has no labels, so it serves only for predict. Give "
                "it labels, or give the model a training_step that needs none."
            )
        check_ranks(reader, self.state.group)
        rows = global_batch_size or (reader.batch_size or batch_size) * self.world_size
        return Feeder(reader, int(rows), shuffle)
