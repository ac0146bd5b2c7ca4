"""The Trainer."""

import copy
import os
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal

import numpy as np
import paddle
from paddle.static import InputSpec

from fleettrain.callbacks.amp import AMP
from fleettrain.callbacks.base import Callback
from fleettrain.callbacks.progress import ProgressBar
from fleettrain.callbacks.recompute import Recompute
from fleettrain.compat.optimizers.state import fresh_copy
from fleettrain.core import seeding
from fleettrain.core.objective import Objective
from fleettrain.core.recipe import Schedule
from fleettrain.core.weights import weights_kept
from fleettrain.cpu import tuning
from fleettrain.data.adapters.adapt import as_reader
from fleettrain.data.identity import check_ranks
from fleettrain.distributed.environment import detect_role
from fleettrain.distributed.joining import expect, first_call
from fleettrain.errors import ConfigError, DataError, NonFiniteError, check_counts
from fleettrain.sparse.training.detect import sparse_layers
from fleettrain.strategies.options import Strategy
from fleettrain.trainer.call import FitCall
from fleettrain.trainer.device import use_device
from fleettrain.trainer.evaluate import evaluate
from fleettrain.trainer.feed import Feeder
from fleettrain.trainer.fit import defaults
from fleettrain.trainer.fit.find_lr import FoundRate, Sweep
from fleettrain.trainer.fit.fitter import Fitter
from fleettrain.trainer.persistence import saving
from fleettrain.trainer.predict.loop import predict, predict_batches
from fleettrain.trainer.run import Run
from fleettrain.trainer.types import Data, LossFunction, Metrics, Optimizers
from fleettrain.trainer.validation import Evaluation, Validation, sets_of


class Trainer:
    """Trains a dynamic-graph model in the way that the script was launched.

    The same script runs as one process, as many ranks or against parameter servers. In a job, call
    every method on every rank, with the same data.

    Args:
        model: any layer. It holds the trained weights afterwards, on every worker.
        optimizer: left out, what the model's `make_optimizer(schedule)` returns, or Adam; these
            take up layers that are added or unfrozen between calls of `fit`. Those in a list take
            turns in `training_step(batch, optimizer_index)`, or else share one loss.
        loss: `(output, label)` to the batch's loss, or a list or a dict with one for each output.
            Left out, the model's `training_step` or `loss`, what `forward` returns given
            `labels=`, or cross-entropy for integer labels and two or more output columns.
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
        lr_monitor: what `ReduceOnPlateau` watches, after each epoch and each validation. Left
            out, "val_loss", or "loss" without validation.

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
        optimizer: Optimizers | None = None,
        *,
        loss: LossFunction | Sequence[LossFunction] | Mapping[str, LossFunction] | None = None,
        metrics: Metrics | None = None,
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
            raise ConfigError(
                f"the model must be a plain paddle.nn.Layer, not {type(model)}. "
                "Pass the layer itself, without a wrapper"
            )
        if lr_interval not in (None, "step", "epoch"):
            raise ConfigError(f"lr_interval must be 'step' or 'epoch', not {lr_interval!r}")
        check_counts(accumulate=accumulate)
        check_counts(0, seed=seed)
        optimizers = [] if optimizer is None else defaults.checked_optimizers(optimizer, model)
        if progress and not any(isinstance(callback, ProgressBar) for callback in callbacks):
            callbacks = [*callbacks, ProgressBar()]

        # Every BatchNorm layer says this, and there is nothing for a user to do about it.
        warnings.filterwarnings("ignore", "When training, we now always track global mean")
        expect(role := detect_role())
        objective = Objective(model, loss, compile, labels)
        device = use_device(device, role, objective)
        if device == "cpu":
            tuning.tune()
        metrics = getattr(model, "metrics", None) if metrics is None else metrics
        objective.has_metrics = bool(metrics)
        metrics = defaults.default_metrics(objective) if metrics is None else metrics
        self._run = Run(
            objective, optimizers, metrics, strategy, callbacks, role, device, seed, accumulate
        )
        self._fitter = Fitter(self._run, lr_interval, lr_monitor, progress)
        self.model, self.state = model, self._run.state
        self.rank, self.world_size = role.rank, role.world_size
        self.is_main = role.rank == 0 and role.kind == "worker"
        self._needs_labels = not objective.has_step and labels is None
        self._started = False
        self._progress = progress
        self._like = partial(
            Trainer,
            model,
            loss=loss,
            metrics=[],
            labels=labels,
            accumulate=accumulate,
            seed=seed,
            device=device,
            progress=False,
        )

    @property
    def optimizer(self) -> paddle.optimizer.Optimizer | None:
        """The script's optimizer, or the default one once `fit` has made it."""
        return self.state.optimizer

    @property
    def optimizers(self) -> list[paddle.optimizer.Optimizer]:
        """All optimizers, in order. `optimizer` is an error if there are several."""
        return self.state.optimizers

    def fit(
        self,
        data: Data,
        val_data: Data | Validation | Sequence[Validation] | None = None,
        *,
        epochs: int | None = None,
        max_steps: int | None = None,
        batch_size: int = 32,
        global_batch_size: int | None = None,
        shuffle: bool = True,
        val_every_steps: int | None = None,
    ) -> list[dict[str, float]]:
        """Train until `epochs` or `max_steps`, whichever comes first; for one epoch without either.

        A step is one optimizer update. Given only `max_steps`, it runs as many epochs as that
        takes. An epoch that is cut short is still validated, and has an entry in the history.

        A further call trains on from where this one ended: on the same data, within the epoch. So
        `fit(epochs=1)` twice equals `fit(epochs=2)`, but a model's default schedule starts again.

        It puts the model in training mode, except for the sublayers that the script has put in
        eval mode; a model that is wholly in eval mode is trained as a whole. Afterwards the modes,
        and Python's, numpy's and Paddle's global generators, are as they were.

        Args:
            data: a tuple or dict of arrays, a list of rows, a `Dataset` or `IterableDataset` of
                Paddle or Hugging Face, a `DataLoader`, anything with `__len__` and `__getitem__`,
                or a reader from `fleettrain.data`. Give every rank all of it.
            val_data: the same, to evaluate after each epoch; or a list of named `Validation` sets.
            epochs: counted from the start of this call, across resumes.
            max_steps: optimizer updates, counted in the same way.
            batch_size: rows for each process. A `DataLoader` has its own.
            global_batch_size: rows over all processes, in place of `batch_size`. The result is then
                the same at any world size.
            shuffle: whether each epoch has its own order. A `DataLoader` or a stream has its own.
            val_every_steps: also validate after this many steps.

        Returns:
            For each epoch and each validation within one, a dict of "epoch", "step", "loss",
            the metrics, and those with "val_". "epoch" counts from 0, and the log's from 1.

        Example:
            >>> history = trainer.fit(ImageFolder("train"), ImageFolder("val"), epochs=10)
            >>> history[-1]["val_accuracy"]
        """
        check_counts(0, epochs=epochs, max_steps=max_steps)
        epochs = 1 if epochs is None and max_steps is None else epochs
        check_counts(val_every_steps=val_every_steps)
        if val_every_steps and val_data is None:
            raise ConfigError("val_every_steps needs val_data. Pass that too, or leave it out")
        with self._call("fit") as run:
            sizes = batch_size, global_batch_size
            feeder = self._feeder(data, *sizes, shuffle, training=True)
            validation = [
                Evaluation(self._feeder(own, *sizes), metrics, prefix)
                for own, metrics, prefix in sets_of(val_data)
            ]
            call = FitCall(feeder, self.state.group, epochs, max_steps, run.seed)
            return self._fitter.fit(call, validation, val_every_steps)

    def evaluate(
        self, data: Data, batch_size: int = 32, *, global_batch_size: int | None = None
    ) -> dict[str, float]:
        """The loss and the metrics over every row of `data`, the same on every rank.

        The arguments are those of `fit`. The batch size changes the speed, and not the result.
        """
        with self._call("evaluate") as run:
            feeder = self._feeder(data, batch_size, global_batch_size)
            feeder.reader.follow(run.vocabulary)
            self._fitter.count_turns(feeder.global_batch_size)
            results: dict[str, float] = {}
            evaluate(run, [Evaluation(feeder)], results)
            return results

    def predict(
        self,
        data: Data,
        batch_size: int = 32,
        *,
        global_batch_size: int | None = None,
        to: str | os.PathLike[str] | None = None,
        keep: Sequence[str | int] = (),
    ) -> Any:
        """The model's output for every row of `data`, in its order, on every rank.

        The result is laid out as `forward`'s: a tensor becomes a numpy array, and what is no array
        a list, one item a row.

        Args:
            data, batch_size, global_batch_size: as for `fit`. The data may lack its labels.
            to: a ".parquet" or ".csv" file, local or an fsspec URL. The main rank writes the result
                there as it comes, beside the rows' ids or paths, and None is returned.
            keep: further fields to write to that file, by key or by place in a tuple.

        Example:
            >>> trainer.predict(ImageFolder("new"), to="scores.parquet")
        """
        if keep and to is None:
            raise ConfigError("keep= names fields to write to a file, so it needs to=")
        with self._call("predict") as run:
            feeder = self._predicting(data, batch_size, global_batch_size)
            if to is None:
                return predict(run, feeder)
            from fleettrain.trainer.predict.file import predict_to

            return predict_to(run, feeder, to, [keep] if isinstance(keep, str) else keep)

    def predict_batches(
        self, data: Data, batch_size: int = 32, *, global_batch_size: int | None = None
    ) -> Generator[Any, None, None]:
        """`predict` in flat memory: yields the result for one batch of all ranks at a time.

        The arguments are those of `predict`. Between two items the model's mode, gradients and the
        global generators are the script's own. In a job, take as many items on every rank.

        Example:
            >>> for embeddings in trainer.predict_batches(documents, 256):
            ...     index.add(embeddings)
        """
        call = partial(self._call, "predict_batches")
        with call():
            feeder = self._predicting(data, batch_size, global_batch_size)
        return predict_batches(call, feeder)

    def _predicting(self, data: Data, batch_size: int, global_batch_size: int | None) -> Feeder:
        feeder = self._feeder(data, batch_size, global_batch_size, ordered=True)
        feeder.reader.follow(self._run.vocabulary)
        return feeder

    def find_lr(
        self,
        data: Data,
        *,
        min_lr: float = 1e-6,
        max_lr: float = 10.0,
        steps: int = 100,
        batch_size: int = 32,
        global_batch_size: int | None = None,
    ) -> FoundRate:
        """Suggest a learning rate, from a short run at rising rates, and print its curve.

        The model, the optimizer and the callbacks are left as they were.

        Args:
            data, batch_size, global_batch_size: as for `fit`.
            min_lr, max_lr, steps: the first and the last rate, and how many to try.

        Example:
            >>> rate = Trainer(model).find_lr(data)
            >>> rate.plot("lr.png")
            >>> Trainer(model, Adam(rate, parameters=model.parameters())).fit(data)
        """
        check_counts(2, steps=steps)
        if not 0 < min_lr < max_lr:
            raise ConfigError(f"find_lr needs 0 < min_lr < max_lr, not {min_lr} and {max_lr}")
        if sparse_layers(self.model):
            raise ConfigError(
                "find_lr cannot put a sparse table back as it was, for it keeps no copy of one. "
                "Compare short calls of fit on new models instead."
            )
        sweep = Sweep(np.geomspace(min_lr, max_lr, steps).tolist())
        with self._call("find_lr") as run, weights_kept(run.objective):
            rows = global_batch_size or batch_size * self.world_size
            own, *others = self.optimizers or defaults.DefaultOptimizers(run.objective).begin_fit(
                Schedule(rows * run.context.accumulate, None, steps)
            )
            if others:
                raise ConfigError(
                    "find_lr finds the rate of one optimizer, and this Trainer has "
                    f"{len(others) + 1}. Give a new Trainer just the one whose rate you want."
                )
            # Those that the model may need to fit into memory; others would log, save or stop.
            kept = [copy.copy(c) for c in run.callbacks if isinstance(c, AMP | Recompute)]
            trial = self._like(fresh_copy(own), callbacks=[*kept, sweep])
            with suppress(NonFiniteError):
                trial.fit(
                    data,
                    max_steps=steps,
                    batch_size=batch_size,
                    global_batch_size=global_batch_size,
                )
            self.state.group.barrier()
        found = sweep.result()
        if self._progress:
            run.say(found.chart())
        return found

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights, the sparse tables, the fields' roles and the class names.

        `path` is a folder or an fsspec URL: a new or empty one, or an earlier save to replace.
        It loads under any launch.
        """
        with self._call("save") as run:
            saving.save(run, path)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a `Bert` as a local folder that Transformers and `Bert.from_pretrained` load."""
        with self._call("save_pretrained") as run:
            saving.save_pretrained(run, folder)

    def load(
        self, path: str | os.PathLike[str], strict: bool = True, optimizer: bool = False
    ) -> None:
        """Read a model, whatever launch wrote it.

        Args:
            path: a folder from `save`, a `Checkpoint`'s folder for its newest checkpoint, one of
                the "step-" folders in that, the name "best" within it, or a .safetensors file.
            strict: False loads the weights and tables that fit, and says which did not, as for a
                new head or a new table.
            optimizer: take a checkpoint's optimizer state too, for the next `fit`.
        """
        from fleettrain.trainer.persistence.loading import load

        with self._call("load") as run:
            load(run, path, strict, optimizer)

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        input_spec: InputSpec | Sequence[InputSpec] | Mapping[str, InputSpec] | None = None,
        since: str | os.PathLike[str] | None = None,
    ) -> None:
        """Write a Paddle inference model, which runs without fleettrain or the model's code.

        Args:
            path: the start of the files' names, as in `paddle.jit.save`, local or an fsspec URL.
                One that ends in ".onnx" gives an ONNX file.
            input_spec: the inputs' shapes and types, laid out like a batch without its labels.
                Left out, those of the data that the model has seen.
            since: the path of an earlier export. This one is then an increment to it, which holds
                of the tables only the rows that changed or left. See `fleettrain.serving`.
        """
        from fleettrain.export.writer import export

        with self._call("export") as run, run.trained_weights():
            export(run.state, run.objective, path, input_spec, run.vocabulary, since, run.outdated)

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
        training: bool = False,
    ) -> Feeder:
        if np.ndim(batch_size):
            raise ConfigError("give the inputs and the labels as one tuple, as in evaluate((x, y))")
        check_counts(batch_size=batch_size, global_batch_size=global_batch_size)
        inputs = min(self._run.objective.fields.forward.capacity, 256)
        reader = as_reader(data, self.state.group, global_batch_size is None, ordered, inputs)
        in_step = ordered or (self._run.objective.has_validation_step and not training)
        if reader.labelled is False and self._needs_labels and not in_step:
            raise DataError(
                f"this {type(reader).__name__} has no labels, so it serves only for predict. Give "
                "it labels, or give the model a training_step that needs none."
            )
        check_ranks(reader, self.state.group)
        rows = global_batch_size or (reader.batch_size or batch_size) * self.world_size
        return Feeder(reader, int(rows), shuffle)
