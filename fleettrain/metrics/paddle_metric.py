"""Metric objects with Paddle's interface, made exact over all ranks."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle

from fleettrain.compat.tensors import to_numpy
from fleettrain.core.loss import Loss
from fleettrain.core.loss.arguments import parameters
from fleettrain.distributed.group import Group
from fleettrain.errors import ConfigError
from fleettrain.metrics.base import by_class, probabilities
from fleettrain.metrics.pairs import in_order_of, pairs_for
from fleettrain.utils import tree

_PLAIN = (np.ndarray, np.generic, int, float, str, type(None))
_ON_PROBABILITIES = (paddle.metric.Precision, paddle.metric.Recall, paddle.metric.Auc)


class PaddleMetric:
    """An object with `update`, `accumulate` and `reset`.

    Nothing says how two of them combine, so every rank's copy is updated with every rank's rows.
    """

    def __init__(self, metric: Any, name: str | None, turn: int | None, group: Group) -> None:
        self._metric = copy.deepcopy(metric)  # training and validation must not share counts
        self._metric.reset()
        self._group = group
        self._unshared: list[Any] = []
        self._updated = False
        names = metric.name() if hasattr(metric, "name") else type(metric).__name__.lower()
        self._own_names: list[str] = list(tree.leaves(names))
        self._name, self._turn = name, turn
        self.names = self._named(self._own_names)
        compute = getattr(type(metric), "compute", paddle.metric.Metric.compute)
        self._computes = compute is not paddle.metric.Metric.compute
        self._weighs_in_compute = self._computes and "sample_weight" in parameters(compute)
        self._weighs_in_update = "sample_weight" in parameters(metric.update)
        self.takes_weights = self._weighs_in_compute or self._weighs_in_update
        self._is_stock = not self._computes and any(
            type(metric).update is kind.update for kind in _ON_PROBABILITIES
        )

    def _named(self, own: list[str]) -> list[str]:
        """A name from the script's dict replaces a single name, and precedes each of several."""
        if self._name is None:
            return own
        return [self._name] if len(own) == 1 else [f"{self._name}_{each}" for each in own]

    def update(self, output: Any, label: Any, sample_weight: Any, loss: Loss) -> None:
        """Take a batch as `paddle.Model` gives it: all outputs, and then all labels."""
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        if self._is_stock:
            values = self._probabilities(output, label, loss)
        else:
            values = [*tree.leaves(output), *tree.leaves(in_order_of(output, label))]
        if self._computes:
            computed = self._metric.compute(*values, **(weights if self._weighs_in_compute else {}))
            values = list(tree.leaves(computed))
        arguments = values, weights if self._weighs_in_update else {}
        self._unshared.append(tree.map_leaves(on_host, arguments))
        if self._group.size == 1:
            self.share()

    def _probabilities(self, output: Any, label: Any, loss: Loss) -> list[Any]:
        """What Paddle's own classes read: one probability for each label, or both for `Auc`."""
        pair = next(iter(pairs_for(self.names[0], None, self._turn, output, label).values()))
        scores = loss.scores(pair.output)
        output = on_host(list(tree.leaves(output))[pair.output])
        label = on_host(list(tree.leaves(label))[pair.label])
        if output.size == label.size and not scores.exclusive:
            output = output.reshape(-1, 1)
        else:
            output, label = by_class(output, label, scores.axis)
        if output.shape[-1] > 2:
            raise ConfigError(
                f"{type(self._metric).__name__} is for two classes, but the output has "
                f"{output.shape[-1]}. Pass a function that calls scikit-learn's metric instead"
            )
        chance, label = (
            probabilities(output, scores.logits, scores.exclusive)[..., -1],
            label.ravel(),
        )
        kept = (label >= 0) & (label != scores.ignore_index)
        chance, label = chance.ravel()[kept], label[kept]
        is_auc = isinstance(self._metric, paddle.metric.Auc)
        return [np.stack([1 - chance, chance], 1) if is_auc else chance, label]

    def share(self) -> None:
        """On every rank: feed the metric what all ranks have seen, in the order of the rows."""
        ranks, self._unshared = self._group.gather(self._unshared), []
        for index in range(max(map(len, ranks))):
            for batches in ranks:
                if index < len(batches):
                    args, kwargs = batches[index]
                    self._metric.update(*args, **kwargs)
                    self._updated = True

    def state(self) -> dict[str, Any]:
        """The attributes that a checkpoint can hold."""
        return {
            name: copy.deepcopy(value)
            for name, value in vars(self._metric).items()
            if self._updated and all(isinstance(leaf, _PLAIN) for leaf in tree.leaves(value))
        }

    def load(self, state: dict[str, Any]) -> None:
        """Take back `state`."""
        vars(self._metric).update(state)
        self._updated = bool(state)

    def values(self) -> dict[str, float]:
        """What `accumulate` gives: a dict by its keys, and a list in the order of the names."""
        if not self._updated:  # `accumulate` may divide by zero
            return dict.fromkeys(self.names, float("nan"))
        found, own = self._metric.accumulate(), self._own_names
        if isinstance(found, Mapping):
            own = own if set(own) == set(found) else list(found)
            found = [found[name] for name in own]
        values = [float(value) for leaf in tree.leaves(found) for value in np.ravel(on_host(leaf))]
        if len(values) != len(own):
            raise ConfigError(
                f"{type(self._metric).__name__}.accumulate() gave {len(values)} values for the "
                f"names {own}. Give as many names from name(), or return a dict of numbers"
            )
        return dict(zip(self._named(own), values, strict=True))


def on_host(leaf: Any) -> Any:
    """A tensor as an array, and anything else as it is."""
    return to_numpy(leaf) if isinstance(leaf, paddle.Tensor) else leaf
