"""The share of labels that the model gets right."""

from typing import Any

import numpy as np

from fleettrain.core.loss.scores import Scores
from fleettrain.errors import ConfigError, DataError, check_counts
from fleettrain.metrics.base import BuiltIn, by_class, spread


class Accuracy(BuiltIn):
    """The share of labels that are right. Negative labels are padding, and are left out.

    `"accuracy"` and `"top5"` are short for it. Options that are left out follow from the loss.

    Args:
        k: a class number is right if it is among this many highest outputs.
        from_logits: for yes-or-no labels, whether the output is a logit, which means yes above 0,
            or a probability, which does above 0.5.
        axis: the output's axis of classes.
        ignore_index: a further label to leave out.
        output: the key or the place of the output to read, if the model has several.

    Example:
        Trainer(model, loss=hinge, metrics=[Accuracy(from_logits=True)])
    """

    def __init__(
        self,
        k: int = 1,
        *,
        from_logits: bool | None = None,
        axis: int | None = None,
        ignore_index: int | None = None,
        output: str | int | None = None,
    ) -> None:
        check_counts(k=k)
        self.k, self.name = k, "accuracy" if k == 1 else f"top{k}"
        super().__init__(Scores(from_logits, None, axis, ignore_index), output)

    def reset(self) -> None:
        self._counts = np.zeros(2)  # labels, right answers

    def state(self) -> np.ndarray:
        return self._counts.copy()

    def merge(self, state: np.ndarray) -> None:
        # Format 1 also counted the answers right as probabilities, and the values that are none.
        self._counts += state[[0, 2 if len(state) == 4 and not state[3] else 1]]

    def value(self) -> float:
        labels, right = self._counts
        return float(right / labels) if labels else np.nan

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
            right = self._among_highest(output, label, scores.ignore_index)
        else:
            label = label.reshape(output.shape)
            right = self._each_answer(output, label, scores)
        counted = label >= 0
        if scores.ignore_index is not None:
            counted &= label != scores.ignore_index
        if sample_weight is None:
            self._counts += np.count_nonzero(counted), np.count_nonzero(right & counted)
        else:
            weights = spread(sample_weight, label.shape)
            self._counts += weights[counted].sum(), weights[right & counted].sum()

    def _is_one_hot(self, output: np.ndarray, label: np.ndarray, scores: Scores) -> bool:
        """Whether labels that are as many as the outputs pick one class."""
        axis = -1 if scores.axis is None else scores.axis
        if output.shape != label.shape or output.ndim < 2 or output.shape[axis] == 1:
            return False
        if scores.exclusive is not None or self.stated.logits is not None:
            return bool(scores.exclusive)
        return output.dtype.kind == "f" and np.allclose(label.sum(axis), 1, atol=1e-3)

    def _each_answer(self, output: np.ndarray, label: np.ndarray, scores: Scores) -> np.ndarray:
        if self.k > 1:
            raise ConfigError(
                f"{self.name} needs one class number for several output columns, but each output "
                "has a label of its own. Use 'accuracy'"
            )
        if output.dtype.kind != "f":  # the classes themselves
            return output == label
        if scores.logits is None:
            raise ConfigError(
                "accuracy cannot tell from the loss whether the output is a logit or a "
                "probability. State it: metrics=[fleettrain.metrics.Accuracy(from_logits=True)], "
                "or False"
            )
        if (wrong := label[(label > 1) & (label != scores.ignore_index)]).size:
            raise DataError(
                f"with one output for each label, accuracy needs labels of 0 or 1, not {wrong[0]}. "
                f"If that marks padding, state fleettrain.metrics.Accuracy(ignore_index={wrong[0]})"
            )
        return ((output > (0 if scores.logits else 0.5)) == (label > 0.5)) & ~np.isnan(output)

    def _among_highest(self, output: np.ndarray, label: np.ndarray, ignored: int | None) -> Any:
        classes, label = output.shape[-1], label.astype(np.int64)
        beyond = label[label >= classes]
        if (wrong := beyond[beyond != ignored]).size:
            raise DataError(
                f"accuracy needs class numbers below {classes}, but got {wrong[0]}. If that "
                f"marks padding, state fleettrain.metrics.Accuracy(ignore_index={wrong[0]})"
            )
        if self.k == 1:
            return output.argmax(-1) == label
        own = np.take_along_axis(output, label.clip(0, classes - 1)[..., None], -1)
        # Ties go to the lower class, as they do in argmax.
        tied = (output == own) & (np.arange(classes) < label[..., None])
        ahead = np.count_nonzero((output > own) | tied, axis=-1)
        return (ahead < self.k) & ~np.isnan(own[..., 0])
