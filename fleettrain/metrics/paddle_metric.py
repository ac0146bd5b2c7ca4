"""Metric objects with Paddle's interface, made exact over all ranks."""

import copy
from typing import Any

import numpy as np
import paddle

from fleettrain.compat.tensors import to_numpy
from fleettrain.distributed.group import Group
from fleettrain.utils import tree

_PLAIN = (np.ndarray, np.generic, int, float, str, type(None))


class PaddleMetric:
    """An object with `update`, `accumulate` and `reset`.

    Nothing says how two of them combine, so every rank's copy is updated with every rank's rows.
    """

    def __init__(self, metric: Any, group: Group) -> None:
        self._metric = copy.deepcopy(metric)  # training and validation must not share counts
        self._metric.reset()
        self._group = group
        self._unshared: list[list[Any]] = []
        self._updated = False
        names = metric.name() if hasattr(metric, "name") else type(metric).__name__.lower()
        self.names: list[str] = list(tree.leaves(names))

    def update(self, output: Any, label: Any) -> None:
        values = [*tree.leaves(output), *tree.leaves(label)]
        if hasattr(self._metric, "compute"):
            values = list(tree.leaves(self._metric.compute(*values)))
        self._unshared.append([to_numpy(v) if isinstance(v, paddle.Tensor) else v for v in values])
        if self._group.size == 1:
            self.share()

    def share(self) -> None:
        """On every rank: feed the metric what all ranks have seen, in the order of the rows."""
        ranks, self._unshared = self._group.gather(self._unshared), []
        for index in range(max(map(len, ranks))):
            for passes in ranks:
                if index < len(passes):
                    self._metric.update(*passes[index])
                    self._updated = True

    def state(self) -> dict[str, Any]:
        """The attributes that a checkpoint can hold."""
        return {
            name: copy.deepcopy(value)
            for name, value in vars(self._metric).items()
            if self._updated and all(isinstance(leaf, _PLAIN) for leaf in tree.leaves(value))
        }

    def load(self, state: dict[str, Any]) -> None:
        vars(self._metric).update(state)
        self._updated = bool(state)

    def values(self) -> dict[str, float]:
        if not self._updated:  # `accumulate` may divide by zero
            return dict.fromkeys(self.names, float("nan"))
        values = map(float, tree.leaves(self._metric.accumulate()))
        return dict(zip(self.names, values, strict=True))
