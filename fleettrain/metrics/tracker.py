"""The loss and the metrics of one pass over the data."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle

from fleettrain.compat.tensors import to_numpy
from fleettrain.core.loss import Loss, StepOutput
from fleettrain.distributed.group import Group
from fleettrain.errors import ConfigError, suggest
from fleettrain.metrics.builtin import Auc, Mean, TopK
from fleettrain.metrics.paddle_metric import PaddleMetric
from fleettrain.utils import tree

#: Steps between the exchanges that metric objects need.
SHARE_EVERY = 50

_BUILT_IN: dict[str, Callable[[], TopK | Auc]] = {
    "accuracy": lambda: TopK(1),
    "top5": lambda: TopK(5),
    "auc": Auc,
}
_HELD_VALUES = 1 << 20
_HELD_PASSES = 256


def _first(value: Any) -> Any:
    return value if isinstance(value, paddle.Tensor) else next(tree.leaves(value))


class MetricTracker:
    """Holds outputs on the device and reads many at once, so that a step never waits for it."""

    def __init__(self, metrics: Any, group: Group, loss: Loss) -> None:
        self._group = group
        self._counted: dict[str, Any] = {"loss": Mean()}
        self._on_host: list[TopK | Auc] = []
        self._functions: dict[str, Callable[..., Any]] = {}
        self._objects: list[PaddleMetric] = []
        self._means: list[tuple[str, Any, Any]] = []  # name, value, weight
        self._pairs: list[tuple[paddle.Tensor, paddle.Tensor]] = []
        self._held = _HELD_VALUES  # the first pass is read at once, so that a mistake shows early
        if isinstance(metrics, Mapping):
            named = list(metrics.items())
        else:
            named = [
                (None, m) for m in (metrics if isinstance(metrics, list | tuple) else [metrics])
            ]
        for name, metric in named:
            self._include(name, metric)

    def _include(self, name: str | None, metric: Any) -> None:
        if isinstance(metric, str):
            if metric not in _BUILT_IN:
                raise ConfigError(f"unknown metric {metric!r}. {suggest(metric, _BUILT_IN)}")
            self._count(name or metric, _BUILT_IN[metric]())
        elif type(metric) is paddle.metric.Accuracy:
            for own_name, k in zip(metric.name(), metric.topk, strict=True):
                self._count(name or own_name, TopK(k))
        elif type(metric) is paddle.metric.Auc:
            self._count(name or metric.name(), Auc())
        elif hasattr(metric, "accumulate"):
            self._objects.append(PaddleMetric(metric, self._group))
        elif callable(metric):
            name = name or getattr(metric, "__name__", type(metric).__name__.lower())
            self._count(name, Mean())
            self._functions[name] = metric
        else:
            raise ConfigError(f"a metric is a name, a paddle.metric or a function, not {metric!r}")

    def _count(self, name: str, metric: Mean | TopK | Auc) -> None:
        if name in self._counted:
            raise ConfigError(f"two metrics are called {name!r}; name them in a dict")
        self._counted[name] = metric
        if isinstance(metric, TopK | Auc):
            self._on_host.append(metric)

    @property
    def names(self) -> list[str]:
        return [*self._counted, *(name for metric in self._objects for name in metric.names)]

    def add_loss(self, loss: Any, weight: Any) -> None:
        self._means.append(("loss", loss, weight))
        if len(self._means) > _HELD_PASSES:
            self._read()

    def add(self, outcome: StepOutput, rows: int) -> None:
        """Count one forward pass in the metrics."""
        if not (self._on_host or self._functions or self._objects):
            return
        if outcome.output is None:
            raise ConfigError("for metrics, training_step must also return 'output' and 'label'")
        if self._functions or self._objects:
            weight = rows if outcome.weight is None else outcome.weight
            with paddle.no_grad():
                for name, function in self._functions.items():
                    self._means.append((name, function(outcome.output, outcome.label), weight))
                for metric in self._objects:
                    metric.update(outcome.output, outcome.label)
        if self._on_host:
            output, label = _first(outcome.output), _first(outcome.label)
            self._pairs.append((output.detach(), label))
            self._held += math.prod(output.shape)  # `size` is slow
            if self._held > _HELD_VALUES:
                self._read()

    def _read(self) -> None:
        for name, value, weight in self._means:
            if weight := float(weight):
                number = value.item() if isinstance(value, paddle.Tensor) else float(value)
                self._counted[name].merge((number * weight, weight))
        pairs = [(to_numpy(output), to_numpy(label)) for output, label in self._pairs]
        if len({(output.shape[1:], label.shape[1:]) for output, label in pairs}) == 1:
            outputs, labels = zip(*pairs, strict=True)
            pairs = [(np.concatenate(outputs), np.concatenate(labels))]
        for metric in self._on_host:
            for output, label in pairs:
                metric.update(output, label)
        self._means, self._pairs, self._held = [], [], 0

    def share(self) -> None:
        """Call on every rank now and then, to keep the memory of metric objects flat."""
        for metric in self._objects:
            metric.share()

    def values(self) -> dict[str, float]:
        """The running values on this rank."""
        self._read()
        return self._values(self._counted)

    def results(self) -> dict[str, float]:
        """On every rank: the values over all ranks' rows."""
        states = self._group.gather(self.state()["counts"])
        totals = {name: type(metric)() for name, metric in self._counted.items()}
        for state in states:
            for name, metric in totals.items():
                metric.merge(state[name])
        return self._values(totals)

    def _values(self, counted: Mapping[str, Any]) -> dict[str, float]:
        values = {name: metric.value() for name, metric in counted.items()}
        for metric in self._objects:
            values.update(metric.values())
        return values

    def state(self) -> dict[str, Any]:
        """On every rank: its counts so far."""
        self._read()
        self.share()
        return {
            "counts": {name: metric.state() for name, metric in self._counted.items()},
            "objects": [metric.state() for metric in self._objects],
        }

    def load(self, states: list[dict[str, Any]]) -> None:
        """Carry on from the states of all ranks of a run, whatever its size."""
        for state in states[self._group.rank :: self._group.size]:
            for name in self._counted.keys() & state["counts"].keys():
                self._counted[name].merge(state["counts"][name])
        for metric, state in zip(self._objects, states[0]["objects"], strict=False):
            metric.load(state)
