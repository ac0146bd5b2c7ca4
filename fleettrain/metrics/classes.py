"""What the metrics of classifiers share: reading outputs and labels, on the host or the device."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np
import paddle

from fleettrain.core.loss.default import PADDING, class_axis
from fleettrain.core.loss.scores import Scores
from fleettrain.errors import ConfigError, DataError
from fleettrain.metrics.base import BuiltIn, by_class

_AT_ONCE = 1 << 17  # values


class OfClasses(BuiltIn):
    """A metric that needs one value from the outputs for each class number, such as the highest."""

    def update(
        self,
        output: np.ndarray,
        label: np.ndarray,
        sample_weight: np.ndarray | None = None,
        shown: Scores | None = None,
    ) -> None:
        scores = self.reading(shown)
        if output.size != label.size or self._is_one_hot(output, label, scores):
            output, label = by_class(output, label, scores.axis)
            label = label.astype(np.int64, copy=False)
            values = self._in_pieces(output, label, scores)
            self.update_reduced(values, label, sample_weight, output.shape[-1], shown)
        else:
            self._count_each(output, label.reshape(output.shape), sample_weight, scores)

    def reduced(self, output: Any, label: Any, shown: Scores | None) -> tuple[Any, Any, int] | None:
        """On the device: the values, labels and classes for `update_reduced`, if they pick one."""
        scores, shape = self.reading(shown), list(output.shape)
        axis = (class_axis(shape, label.shape) or -1) if scores.axis is None else scores.axis
        classes = shape.pop(axis)
        if classes > 1 and label.shape == output.shape and scores.exclusive:  # as in `by_class`
            best = label.argmax(axis)
            label = paddle.where(label.max(axis) > 0, best, paddle.full_like(best, PADDING))
        if classes == 1 or math.prod(label.shape) != math.prod(shape):
            return None
        label = label.reshape(shape).astype("int64")
        return self._reduce_on_device(output, label, axis, scores), label, classes

    def update_reduced(
        self, values: np.ndarray, label: np.ndarray, weights: Any, classes: int, shown: Any
    ) -> None:
        """Count a batch of which only one value for each label is left."""
        scores = self.reading(shown)
        beyond = label[label >= classes]
        if (wrong := beyond[beyond != scores.ignore_index]).size:
            raise self._unfit(f"{self.name} needs class numbers below {classes}, but got", wrong[0])
        self._count(values, label, weights, classes, scores)

    def _in_pieces(self, output: np.ndarray, label: np.ndarray, scores: Scores) -> np.ndarray:
        """`_reduce`, whose copies stay small. Even argmax copies an array that is read-only."""
        if output.size <= _AT_ONCE or label.size == 1:
            return self._reduce(output, label, scores)
        if len(label) == 1:
            return self._in_pieces(output[0], label[0], scores)[None]
        step = max(1, _AT_ONCE * len(output) // output.size)
        cuts = (slice(start, start + step) for start in range(0, len(label), step))
        return np.concatenate([self._in_pieces(output[cut], label[cut], scores) for cut in cuts])

    def _reduce(self, output: np.ndarray, label: np.ndarray, scores: Scores) -> np.ndarray:
        """One value for each label, from an output with its classes last."""
        return output.argmax(-1)

    def _reduce_on_device(self, output: Any, label: Any, axis: int, scores: Scores) -> Any:
        return output.argmax(axis)

    @abstractmethod
    def _count(
        self, values: np.ndarray, label: np.ndarray, weights: Any, classes: int, scores: Scores
    ) -> None: ...

    @abstractmethod
    def _count_each(
        self, output: np.ndarray, label: np.ndarray, weights: Any, scores: Scores
    ) -> None:
        """Count outputs that each have a label of their own."""

    def _is_one_hot(self, output: np.ndarray, label: np.ndarray, scores: Scores) -> bool:
        """Whether labels that are as many as the outputs pick one class."""
        axis = -1 if scores.axis is None else scores.axis
        if output.shape != label.shape or output.ndim < 2 or output.shape[axis] == 1:
            return False
        if scores.exclusive is not None or self.stated.logits is not None:
            return bool(scores.exclusive)
        return output.dtype.kind == "f" and np.allclose(label.sum(axis), 1, atol=1e-3)

    def _says_yes(self, output: np.ndarray, label: np.ndarray, scores: Scores) -> np.ndarray:
        self._check_yes_or_no(label, scores)
        return output > (0 if are_logits(self, scores) else 0.5)

    def _check_yes_or_no(self, label: np.ndarray, scores: Scores) -> None:
        are_logits(self, scores)
        if (wrong := label[(label > 1) & (label != scores.ignore_index)]).size:
            needs = f"with one output for each label, {self.name} needs labels of 0 or 1, not"
            raise self._unfit(needs, wrong[0])

    def _unfit(self, needs: str, label: Any) -> DataError:
        return DataError(
            f"{needs} {label}. If that marks padding, state "
            f"fleettrain.metrics.{type(self).__name__}(ignore_index={label})"
        )


def are_logits(metric: BuiltIn, scores: Scores) -> bool:
    if scores.logits is None:
        raise ConfigError(
            f"{metric.name} cannot tell from the loss whether the output is a logit or a "
            f"probability. State it: metrics=[fleettrain.metrics.{type(metric).__name__}"
            "(from_logits=True)], or False"
        )
    return scores.logits


def counted(label: np.ndarray, scores: Scores) -> np.ndarray:
    """Which labels are no padding."""
    real = label >= 0
    return real if scores.ignore_index is None else real & (label != scores.ignore_index)


def own_output(output: Any, label: Any, axis: int) -> Any:
    """On the device: the output for each label's own class, on an axis of length 1."""
    axis %= output.ndim
    index = label.clip(0, output.shape[axis] - 1).unsqueeze(axis)
    return paddle.take_along_axis(output, index, axis)
