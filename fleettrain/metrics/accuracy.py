"""The share of labels that the model gets right."""

from typing import Any

import numpy as np
import paddle

from fleettrain.core.loss.scores import Scores
from fleettrain.errors import ConfigError, check_counts
from fleettrain.metrics.base import spread
from fleettrain.metrics.classes import OfClasses, counted, own_output


class Accuracy(OfClasses):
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

    def _count(
        self, values: np.ndarray, label: np.ndarray, weights: Any, classes: int, scores: Scores
    ) -> None:
        self._add(values == label if self.k == 1 else values < self.k, label, weights, scores)

    def _count_each(
        self, output: np.ndarray, label: np.ndarray, weights: Any, scores: Scores
    ) -> None:
        if self.k > 1:
            raise ConfigError(
                f"{self.name} needs one class number for several output columns, but each output "
                "has a label of its own. Use 'accuracy'"
            )
        if output.dtype.kind != "f":  # the classes themselves
            right = output == label
        else:
            right = (self._says_yes(output, label, scores) == (label > 0.5)) & ~np.isnan(output)
        self._add(right, label, weights, scores)

    def _add(self, right: np.ndarray, label: np.ndarray, weights: Any, scores: Scores) -> None:
        real = counted(label, scores)
        if weights is None:
            self._counts += np.count_nonzero(real), np.count_nonzero(right & real)
        else:
            weights = spread(weights, label.shape)
            self._counts += weights[real].sum(), weights[right & real].sum()

    def _reduce(self, output: np.ndarray, label: np.ndarray, scores: Scores) -> np.ndarray:
        """The highest class, or with a larger `k` how many are ahead of the label's."""
        if self.k == 1:
            return output.argmax(-1)
        classes = output.shape[-1]
        own = np.take_along_axis(output, label.clip(0, classes - 1)[..., None], -1)
        # Ties go to the lower class, as they do in argmax.
        tied = (output == own) & (np.arange(classes) < label[..., None])
        ahead = np.count_nonzero((output > own) | tied, axis=-1)
        return np.where(np.isnan(own[..., 0]), self.k, ahead)

    def _reduce_on_device(self, output: Any, label: Any, axis: int, scores: Scores) -> Any:
        if self.k == 1:
            return output.argmax(axis)
        axis %= output.ndim
        own = own_output(output, label, axis)
        numbers = paddle.arange(output.shape[axis]).reshape([-1] + [1] * (output.ndim - axis - 1))
        tied = paddle.logical_and(output == own, numbers < label.unsqueeze(axis))
        ahead = paddle.logical_or(output > own, tied).astype("float32").sum(axis)
        return ahead + own.isnan().squeeze(axis).astype("float32") * self.k
