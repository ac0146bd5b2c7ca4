"""What the built-in metrics share."""

import copy
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from fleettrain.core.loss.default import class_axis
from fleettrain.core.loss.sample_weight import aligned, broadcasts
from fleettrain.core.loss.scores import Scores
from fleettrain.errors import DataError


class BuiltIn(ABC):
    """A metric that is counted on the host, and is exact however the rows are split."""

    #: The name in the results, unless a dict gives another.
    name: str
    #: Whether the value is an array, which the history leaves out.
    is_array = False

    def __init__(self, stated: Scores, output: str | int | None) -> None:
        self.stated, self.output = stated, output
        self.reset()

    def fresh(self) -> "BuiltIn":
        """A metric with the same options that has counted nothing."""
        other = copy.copy(self)
        other.reset()
        return other

    def reading(self, shown: Scores | None) -> Scores:
        """What the options state about the output, and otherwise what the loss has `shown`."""
        pairs = zip(self.stated, shown or Scores(), strict=True)
        return Scores(*(found if own is None else own for own, found in pairs))  # type: ignore[arg-type]

    @abstractmethod
    def reset(self) -> None:
        """Forget all rows."""

    @abstractmethod
    def update(
        self,
        output: np.ndarray,
        label: np.ndarray,
        sample_weight: np.ndarray | None = None,
        shown: Scores | None = None,
    ) -> None:
        """Count a batch. `shown` is how the loss reads the output."""

    @abstractmethod
    def state(self) -> Any:
        """The counts, as arrays and plain values."""

    @abstractmethod
    def merge(self, state: Any) -> None:
        """Add the counts of another rank, or of a checkpoint."""

    @abstractmethod
    def value(self) -> Any:
        """The metric over all that was counted, or NaN."""

    def running(self) -> Any:
        """`value`, or a recent one if that takes long. The progress bar asks often."""
        return self.value()


class Ratio(BuiltIn):
    """A metric that is one total over another."""

    def reset(self) -> None:
        self._totals = np.zeros(2)

    def state(self) -> np.ndarray:
        return self._totals.copy()

    def merge(self, state: np.ndarray) -> None:
        self._totals += state

    def value(self) -> float:
        above, below = self._totals
        return float(above / below) if below else np.nan

    def _add(self, values: np.ndarray, weights: Any, real: Any = ...) -> None:
        """Count the mean of the `real` values."""
        if weights is None:
            self._totals += values[real].sum(dtype=float), values[real].size
        else:
            weights = spread(weights, values.shape)[real]
            self._totals += (values[real] * weights).sum(), weights.sum()


def by_class(output: np.ndarray, label: np.ndarray, axis: int | None) -> tuple[Any, Any]:
    """The output with its classes last, and one class number for each of its other places."""
    if axis is None:
        axis = class_axis(output.shape, label.shape) or -1
    if label.shape == output.shape:  # one-hot or soft labels; a row of zeros is padding
        label = np.where(label.max(axis) > 0, label.argmax(axis), -100)
    shape, output = output.shape, np.moveaxis(output, axis, -1)
    if label.size * output.shape[-1] != output.size:
        if len(shape) == label.ndim + 1 > 3 and all(label.size * n != output.size for n in shape):
            raise DataError(
                f"the metric needs an output for each pixel of the labels {list(label.shape)}, but "
                f"got {list(shape)}. Resize it in forward, as with F.interpolate, not in the loss"
            )
        raise DataError(
            f"the metric needs one class number for each of {output[..., 0].size} outputs, but got "
            f"{label.size} labels. If the classes are not on axis {axis} of the output, state "
            "their axis, as in metrics=[fleettrain.metrics.Accuracy(axis=1)]"
        )
    return output, label.reshape(output.shape[:-1])


def spread(sample_weight: np.ndarray, shape: tuple[int, ...], dtype: Any = float) -> np.ndarray:
    """One weight for each label, in `dtype` unless that is None."""
    weights = np.asarray(sample_weight, dtype)
    if broadcasts(weights.shape, shape):
        return np.broadcast_to(weights, shape)
    if aligned(weights.shape, shape) is None:
        raise DataError(
            f"a sample_weight of shape {list(weights.shape)} does not fit labels of shape "
            f"{list(shape)}. Give one weight for each row, or for each label"
        )
    return weights.repeat(np.prod(shape) // weights.size).reshape(shape)


def probabilities(output: np.ndarray, logits: bool | None, exclusive: bool | None) -> np.ndarray:
    """The output as probabilities. Paddle's metrics state that it is, unless the loss differs."""
    if logits and exclusive is not False and output.ndim > 1 and output.shape[-1] > 1:
        powers = np.exp(output - output.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)
    if logits:
        return np.exp(-np.logaddexp(0, -output))
    if ((output < 0) | (output > 1)).any():
        raise DataError(
            f"this metric needs probabilities, but the output goes from {output.min():g} to "
            f"{output.max():g}, and the loss does not show that these are logits. Apply the "
            "sigmoid in a subclass's compute(), or state fleettrain.metrics.Auc(from_logits=True)"
        )
    return output
