"""Reading the Trainer's `metrics=`."""

from collections.abc import Iterator, Mapping
from typing import Any

import paddle

from fleettrain.compat.metrics import auc_settings
from fleettrain.errors import ConfigError, suggest
from fleettrain.metrics.accuracy import Accuracy
from fleettrain.metrics.auc import Auc
from fleettrain.metrics.base import BuiltIn
from fleettrain.metrics.clicks import Calibration, GroupAuc
from fleettrain.metrics.confusion import F1, ConfusionMatrix, Dice, MeanIoU, Precision, Recall
from fleettrain.metrics.log_loss import LogLoss
from fleettrain.metrics.regression import Mae, Rmse

_BUILT_IN = {
    metric.name: metric
    for metric in (
        *(Accuracy(), Accuracy(5), F1(), Precision(), Recall(), MeanIoU(), ConfusionMatrix()),
        *(Dice(), Auc(), GroupAuc(), Calibration(), LogLoss(), Mae(), Rmse()),
    )
}


def _listed(metrics: Any) -> list[Any]:
    return list(metrics) if isinstance(metrics, list | tuple) else [metrics]


def built_in(metric: Any) -> list[tuple[str, BuiltIn]]:
    """The built-in metrics that `metric` stands for, with their own names."""
    if isinstance(metric, str) and metric.startswith("gauc:"):
        metric = GroupAuc(metric.removeprefix("gauc:"))
    if isinstance(metric, str):
        if metric == "entity_f1":
            raise ConfigError("entity_f1 needs the tags: pass fleettrain.metrics.EntityF1(classes)")
        if metric not in _BUILT_IN:
            raise ConfigError(f"unknown metric {metric!r}. {suggest(metric, _BUILT_IN)}")
        metric = _BUILT_IN[metric]
    if type(metric) is paddle.metric.Accuracy:
        return [(name, Accuracy(k)) for name, k in zip(metric.name(), metric.topk, strict=True)]
    if type(metric) is paddle.metric.Auc:
        return [(metric.name(), Auc(*auc_settings(metric)))]
    return [(metric.name, metric.fresh())] if isinstance(metric, BuiltIn) else []


def named(metrics: Any) -> Iterator[tuple[str | None, bool, int | None, Any]]:
    """Each metric, with its name from a dict, whether others share that, and its turn."""
    if not isinstance(metrics, Mapping):
        yield from ((None, False, None, metric) for metric in _listed(metrics))
        return
    kinds = [repr(_kind(metric)) for metric in metrics.values()]
    for index, (name, each) in enumerate(metrics.items()):
        # The same metric under several names can only be meant for several outputs.
        turn = kinds[:index].count(kinds[index]) if kinds.count(kinds[index]) > 1 else None
        yield from ((name, isinstance(each, list | tuple), turn, m) for m in _listed(each))


def _kind(metrics: Any) -> list[Any]:
    return [
        m if isinstance(m, str) else (type(m), getattr(m, "__dict__", None) or m)
        for m in _listed(metrics)
    ]
