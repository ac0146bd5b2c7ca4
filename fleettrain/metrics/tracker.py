"""The loss and the metrics of one epoch or one evaluation."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import paddle

from fleettrain.compat.reading import fetched
from fleettrain.compat.tensors import view
from fleettrain.core.loss import Loss, StepOutput
from fleettrain.core.loss.labels import as_column
from fleettrain.distributed.group import Group
from fleettrain.errors import ConfigError, DataError
from fleettrain.metrics.base import BuiltIn
from fleettrain.metrics.classes import OfClasses
from fleettrain.metrics.clicks import GroupAuc
from fleettrain.metrics.function import BatchMean, FunctionMetric, name_of
from fleettrain.metrics.losses import LossTotal
from fleettrain.metrics.naming import built_in, named
from fleettrain.metrics.paddle_metric import PaddleMetric, on_host
from fleettrain.metrics.pairs import Pair, key_at, pairs_for
from fleettrain.metrics.scalars import Scalars, clash
from fleettrain.utils import tree

#: Steps between the exchanges that metric objects need.
SHARE_EVERY = 50

_HELD_VALUES = 1 << 20
_HELD_BATCHES = 256
_LARGE = 1 << 16  # the values of an output that is worth reducing where it lies


class MetricTracker:
    """Holds outputs on the device and reads many at once, so that a step never waits for it.

    Args:
        metrics: what the Trainer's `metrics=` takes.
        group: the ranks, each of which has a tracker.
        loss: shows how to read the outputs, and whether the loss is a sum.
    """

    def __init__(self, metrics: Any, group: Group, loss: Loss) -> None:
        self._group, self._loss, self._total = group, loss, LossTotal()
        self._built_in: dict[str, tuple[BuiltIn, int | None]] = {}  # each with its turn
        self._functions: dict[str, FunctionMetric] = {}
        self._objects: list[PaddleMetric] = []
        for entry in named(metrics):
            self._include(*entry)
        # By the name of the metric and then of the result, as several outputs give several.
        self._counted = {name: {name: metric} for name, (metric, _) in self._built_in.items()}
        self._pairs: dict[str, dict[str, Pair]] | None = None
        self._needed: set[int] = set()
        self._batches: list[tuple[Any, Any, Any, int]] = []  # output, label, weights, rows
        # Updates of one metric each, with the tensors that they wait for.
        self._updates: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        self._by_groups = any(isinstance(m, GroupAuc) for m, _ in self._built_in.values())
        self._held = _HELD_VALUES  # the first batch is read at once, so that a mistake shows early
        self.scalars = Scalars(() if loss.optional_output else self.names)
        # Whether any micro-batch has given the metrics an output, and whether any has not.
        self._fed = self._passed_over = False

    def _include(self, name: str | None, shared: bool, turn: int | None, metric: Any) -> None:
        taken = self.names
        if found := built_in(metric):
            for own, each in found:
                full = own if name is None else f"{name}_{own}" if shared or found[1:] else name
                self._built_in[full] = each, turn
                self._claim(full, taken)
        elif hasattr(metric, "accumulate") and not isinstance(metric, type):
            if shared:
                name = f"{name}_{PaddleMetric(metric, None, turn, self._group).names[0]}"
            self._objects.append(PaddleMetric(metric, name, turn, self._group))
            for full in self._objects[-1].names:
                self._claim(full, taken)
        elif isinstance(metric, BatchMean) or (callable(metric) and not isinstance(metric, type)):
            full = f"{name}_{name_of(metric)}" if shared else name or name_of(metric)
            self._functions[full] = FunctionMetric(full, metric)
            self._claim(full, taken)
        else:
            raise ConfigError(
                f"a metric is a name, a function or an instance of a metric's class, not {metric!r}"
            )

    @staticmethod
    def _claim(name: str, taken: list[str]) -> None:
        if name in taken:
            raise ConfigError(f"two metrics are called {name!r}; name them in a dict")
        taken.append(name)

    @property
    def names(self) -> list[str]:
        """The names of the results that are known before any data."""
        objects = (name for metric in self._objects for name in metric.names)
        return ["loss", *self._built_in, *self._functions, *objects]

    @property
    def matrices(self) -> list[str]:
        """The names of the results that are arrays."""
        return [name for name, (m, _) in self._built_in.items() if m.is_array]

    def add_loss(self, loss: Any, weight: Any) -> None:
        """Count a mean over `weight`. A loss that is no single mean is counted by `add`."""
        self._total.add(LossTotal.MEAN, loss, weight)
        if len(self._total.unread) > _HELD_BATCHES:
            self._read()

    def add(self, outcome: StepOutput, rows: int, batch: Any = None) -> None:
        """Count one micro-batch of this rank. `batch` is for metrics that read a field of it."""
        if outcome.scalars or self.scalars.pending:
            weight = rows if outcome.weight is None else outcome.weight
            self.scalars.add(outcome.scalars, weight, outcome.counts)
        training = paddle.is_grad_enabled()
        if self._loss.summed:
            self._total.add(LossTotal.SUM, outcome.loss.detach(), None if training else 1)
        elif not training:
            self._total.add(LossTotal.PARTS, len(outcome.parts or ()), 1)
            for place, part in enumerate(outcome.parts or (), LossTotal.PARTS + 1):
                self._total.add(place, *part)
        if not (self._built_in or self._functions or self._objects):
            return
        output, label, weights = outcome.output, outcome.label, outcome.sample_weight
        if output is None and self._loss.optional_output:
            self._passed_over = True
            return
        if self._pairs is None:
            self._begin(outcome)
        if self._objects:
            with paddle.no_grad():
                for metric in self._objects:
                    metric.update(output, label, weights, self._loss)
        if not (self._built_in or self._functions):
            return
        if self._functions:
            label = as_column(label, output)
        if isinstance(output, paddle.Tensor):
            output = output.detach()
            size = math.prod(output.shape)  # `size` is slow
        else:
            places = itertools.count()
            output = tree.map_leaves(lambda leaf: self._hold(leaf, next(places)), output)
            size = sum(math.prod(getattr(leaf, "shape", ())) for leaf in tree.leaves(output))
        if self._by_groups:
            self._add_groups(output, label, weights, batch)
        if size > _LARGE and not self._functions:
            self._add_large(output, label, weights)
        else:
            self._held += size
            self._batches.append((output, label, weights, rows))
        if self._held > _HELD_VALUES:
            self._read()

    def _counters(self, by_groups: bool) -> Iterator[tuple[Any, Pair]]:
        for name, pairs in (self._pairs or {}).items():
            if isinstance(self._built_in[name][0], GroupAuc) == by_groups:
                yield from ((self._counter(name, result), pair) for result, pair in pairs.items())

    def _add_groups(self, output: Any, label: Any, weights: Any, batch: Any) -> None:
        for counter, pair in self._counters(by_groups=True):
            update = partial(counter.update, shown=self._loss.scores(pair.output))
            fields = _leaf(output, pair.output), _leaf(label, pair.label), weights
            self._put_off(update, *fields, counter.groups_in(batch))

    def _add_large(self, output: Any, label: Any, weights: Any) -> None:
        """Count a batch without copying its output to the host, where the metrics allow."""
        for counter, pair in self._counters(by_groups=False):
            own, labels = _leaf(output, pair.output), _leaf(label, pair.label)
            shown = self._loss.scores(pair.output)
            tensors = isinstance(own, paddle.Tensor) and isinstance(labels, paddle.Tensor)
            if tensors and own.place.is_cpu_place():  # numpy is the quicker there
                counter.update(view(own), on_host(labels), on_host(weights), shown)
                continue
            with paddle.no_grad():
                found = (
                    tensors
                    and isinstance(counter, OfClasses)
                    and counter.reduced(own, labels, shown)
                )
            if found:
                update = partial(counter.update_reduced, classes=found[2], shown=shown)
                self._put_off(update, *found[:2], weights)
            else:
                self._put_off(partial(counter.update, shown=shown), own, labels, weights)

    def _put_off(self, update: Callable[..., None], *fields: Any) -> None:
        self._held += math.prod(getattr(fields[0], "shape", ()))
        self._updates.append((update, fields))

    def _hold(self, leaf: Any, place: int) -> Any:
        if not (self._functions or place in self._needed):
            return None
        return leaf.detach() if isinstance(leaf, paddle.Tensor) else leaf

    def _begin(self, outcome: StepOutput) -> None:
        """Check the first batch, and find which output and label each built-in metric reads."""
        if outcome.output is None or (outcome.label is None and self._built_in):
            raise ConfigError("for metrics, training_step must also return 'output' and 'label'")
        if self._built_in and not list(tree.leaves(outcome.label)):
            raise ConfigError("the batch has no labels for the metrics to read. Pass metrics=[]")
        others: dict[str, FunctionMetric | PaddleMetric] = {m.names[0]: m for m in self._objects}
        others.update(self._functions)
        for name, other in others.items():
            if outcome.sample_weight is not None and not other.takes_weights:
                raise ConfigError(
                    f"the batch has a sample_weight, but the metric {name!r} cannot take it. Give "
                    "the function, or the object's update(), an argument named sample_weight"
                )
        self._pairs = {
            name: pairs_for(name, metric.output, turn, outcome.output, outcome.label)
            for name, (metric, turn) in self._built_in.items()
        }
        self._fed = True
        self._needed = {pair.output for pairs in self._pairs.values() for pair in pairs.values()}

    def _counter(self, name: str, result: str) -> BuiltIn:
        if result not in self._counted[name]:
            self._counted[name][result] = self._built_in[name][0].fresh()
        return self._counted[name][result]

    def _read(self) -> None:
        self._total.read()
        held, self._batches = self._batches, []
        updates, self._updates = self._updates, []
        if held or updates:
            self._held = 0
            held, updates = fetched((held, updates))
        for update, fields in updates:
            update(*(field if field is None else np.asarray(on_host(field)) for field in fields))
        if not held:
            return
        batches = [tuple(_on_host(field) for field in batch[:3]) for batch in held]
        for function in self._functions.values():
            function.add(batches, [batch[3] for batch in held])
        for counter, pair in self._counters(by_groups=False):
            for arrays in _joined(batches, pair):
                try:
                    counter.update(*arrays, self._loss.scores(pair.output))
                except DataError as error:
                    if not isinstance(output := batches[0][0], Mapping):
                        raise
                    raise DataError(
                        f"for the output {key_at(output, pair.output)!r}: {error}. To give each "
                        "output its own metrics, pass a dict by their keys as metrics="
                    ) from None

    def share(self) -> None:
        """Call on every rank now and then, to keep the memory of metric objects flat."""
        for metric in self._objects:
            metric.share()

    def values(self) -> dict[str, float]:
        """The running values on this rank."""
        self._read()
        functions = {name: metric.running() for name, metric in self._functions.items()}
        return self._values(functions, running=True)

    def results(self) -> dict[str, float]:
        """On every rank: the values over all ranks' rows."""
        whole = MetricTracker((), Group(), self._loss)
        whole._built_in, whole._objects = self._built_in, self._objects
        whole._counted = {name: {name: m.fresh()} for name, (m, _) in self._built_in.items()}
        whole._functions = {name: metric.fresh() for name, metric in self._functions.items()}
        states = self._group.gather(({**self.state(), "objects": []}, self._pairs is not None))
        for state, _ in states:
            whole._merge(state)
        values = {}
        if self._functions and (
            whole._fed or not whole._passed_over
        ):  # on one rank, and one that has seen the structure of a batch
            source = next((rank for rank, (_, has_rows) in enumerate(states) if has_rows), 0)
            if self._group.rank == source:
                values = {name: metric.value() for name, metric in whole._functions.items()}
            values = self._group.broadcast(values, source)
        return whole._values(values)

    def _values(self, of_functions: dict[str, float], running: bool = False) -> dict[str, float]:
        loss, scalars = {"loss": self._total.value()}, self.scalars.values()
        if self._passed_over and not self._fed:
            return {**loss, **scalars}
        values: dict[str, Any] = {}
        for counters in self._counted.values():
            values.update({n: c.running() if running else c.value() for n, c in counters.items()})
        values.update(of_functions)
        for metric in self._objects:
            values.update(metric.values())
        for name in scalars.keys() & values.keys():
            raise clash(name)
        return {**loss, **values, **scalars}

    def state(self) -> dict[str, Any]:
        """On every rank: its counts so far."""
        self._read()
        self.share()
        counts: dict[str, Any] = {"loss": self._total.state()}
        counts.update({name: metric.state() for name, metric in self._functions.items()})
        counts.update({name: each[name].state() for name, each in self._counted.items()})
        further = {
            name: {result: metric.state() for result, metric in each.items() if result != name}
            for name, each in self._counted.items()
        }
        objects = [metric.state() for metric in self._objects]
        return {
            "counts": counts,
            "further": further,
            "objects": objects,
            "scalars": self.scalars.state(),
            "outputs": [self._fed, self._passed_over],
        }

    def _merge(self, state: dict[str, Any]) -> None:
        counts = state["counts"]
        self._total.merge(counts["loss"])
        self.scalars.merge(state.get("scalars", {}))
        fed, passed_over = state.get("outputs", (True, False))
        self._fed, self._passed_over = self._fed or fed, self._passed_over or passed_over
        for name in self._functions.keys() & counts.keys():
            self._functions[name].merge(counts[name])
        for name in self._counted.keys() & counts.keys():
            for result, own in {
                name: counts[name],
                **state.get("further", {}).get(name, {}),
            }.items():
                self._counter(name, result).merge(own)

    def load(self, states: list[dict[str, Any]]) -> None:
        """Carry on from the states of all ranks of a run, whatever its size."""
        for state in states[self._group.rank :: self._group.size]:
            self._merge(state)
        for metric, state in zip(self._objects, states[0]["objects"], strict=False):
            metric.load(state)


def _on_host(field: Any) -> Any:
    return on_host(field) if isinstance(field, paddle.Tensor) else tree.map_leaves(on_host, field)


def _joined(batches: list[Any], pair: Pair) -> list[tuple[Any, Any, Any]]:
    """One pair's output, label and weights, as one batch if the shapes allow."""
    found = [
        (_leaf(output, pair.output), _leaf(label, pair.label), weights)
        for output, label, weights in batches
    ]
    shapes = {(output.shape[1:], label.shape[1:]) for output, label, _ in found}
    if len(shapes) > 1 or len(found) == 1 or found[0][2] is not None:
        return found
    outputs, labels, _ = zip(*found, strict=True)
    return [(np.concatenate(outputs), np.concatenate(labels), None)]


def _leaf(value: Any, place: int) -> Any:
    leaf = value if type(value) is np.ndarray else list(tree.leaves(value))[place]
    return leaf if isinstance(leaf, paddle.Tensor) else np.asarray(leaf)
