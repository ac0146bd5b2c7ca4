"""The cross-entropy of the labels, whatever the loss that trains."""

from typing import Any

import numpy as np
import paddle

from fleettrain.core.loss.default import class_axis
from fleettrain.core.loss.scores import Scores
from fleettrain.metrics.base import Ratio
from fleettrain.metrics.classes import OfClasses, are_logits, counted, own_output

_LEAST = float(np.finfo(np.float32).eps)  # of a probability, as in scikit-learn


class LogLoss(OfClasses, Ratio):
    """The mean of -log(the probability of the label). `"log_loss"` is short for it.

    Args:
        from_logits, axis, ignore_index, output: as for `Accuracy`.
    """

    name = "log_loss"

    def __init__(
        self,
        *,
        from_logits: bool | None = None,
        axis: int | None = None,
        ignore_index: int | None = None,
        output: str | int | None = None,
    ) -> None:
        super().__init__(Scores(from_logits, None, axis, ignore_index), output)

    def update(
        self,
        output: np.ndarray,
        label: np.ndarray,
        sample_weight: np.ndarray | None = None,
        shown: Scores | None = None,
    ) -> None:
        scores = self.reading(shown)
        if not self._is_one_hot(output, label, scores):
            return super().update(output, label, sample_weight, shown)
        axis = (class_axis(output.shape, label.shape) or -1) if scores.axis is None else scores.axis
        output, label = np.moveaxis(output, axis, -1), np.moveaxis(label, axis, -1)
        if are_logits(self, scores):
            logs = output - _log_sum_exp(output)[..., None]
        else:
            logs = np.log(output.clip(_LEAST), dtype=float)
        losses = -(label * np.where(label > 0, logs, 0)).sum(-1)  # soft labels count as they are
        return self._add(losses, sample_weight, label.any(-1))

    def reduced(self, output: Any, label: Any, shown: Scores | None) -> tuple[Any, Any, int] | None:
        return None if output.shape == label.shape else super().reduced(output, label, shown)

    def _reduce(self, output: np.ndarray, label: np.ndarray, scores: Scores) -> np.ndarray:
        index = label.clip(0, output.shape[-1] - 1)[..., None]
        own = np.take_along_axis(output, index, -1)[..., 0].astype(float)
        return _log_sum_exp(output) - own if are_logits(self, scores) else -np.log(own.clip(_LEAST))

    def _reduce_on_device(self, output: Any, label: Any, axis: int, scores: Scores) -> Any:
        output = output if output.dtype == paddle.float64 else output.astype("float32")
        own = own_output(output, label, axis).squeeze(axis)
        return output.logsumexp(axis) - own if are_logits(self, scores) else -own.clip(_LEAST).log()

    def _count(
        self, values: np.ndarray, label: np.ndarray, weights: Any, classes: int, scores: Scores
    ) -> None:
        self._add(values, weights, counted(label, scores))

    def _count_each(
        self, output: np.ndarray, label: np.ndarray, weights: Any, scores: Scores
    ) -> None:
        self._check_yes_or_no(label, scores)
        output, label = output.astype(float), label.astype(float)
        if scores.logits:
            losses = np.logaddexp(0, output) - label * output
        else:
            chance = output.clip(_LEAST, 1 - _LEAST)
            losses = -label * np.log(chance) - (1 - label) * np.log1p(-chance)
        self._add(losses, weights, counted(label, scores))


def _log_sum_exp(logits: np.ndarray) -> np.ndarray:
    most = logits.max(-1, keepdims=True)
    return np.log(np.exp(logits - most).sum(-1, dtype=float)) + most[..., 0]
