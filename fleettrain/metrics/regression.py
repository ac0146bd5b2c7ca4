"""The size of a regression's errors."""

import math
from abc import abstractmethod

import numpy as np

from fleettrain.core.loss.scores import Scores
from fleettrain.errors import DataError
from fleettrain.metrics.base import Ratio


class _MeanError(Ratio):
    def __init__(self, *, output: str | int | None = None) -> None:
        super().__init__(Scores(), output)

    def update(
        self,
        output: np.ndarray,
        label: np.ndarray,
        sample_weight: np.ndarray | None = None,
        shown: Scores | None = None,
    ) -> None:
        if output.squeeze().shape != label.squeeze().shape:
            raise DataError(
                f"{self.name} needs a label for each output, but their shapes are "
                f"{list(label.shape)} and {list(output.shape)}. Give them one shape"
            )
        errors = np.subtract(output.reshape(label.shape), label, dtype=float)
        self._add(self._size(errors), sample_weight)

    @abstractmethod
    def _size(self, errors: np.ndarray) -> np.ndarray: ...


class Mae(_MeanError):
    """The mean absolute error over all values. `"mae"` is short for it.

    Args:
        output: the key or the place of the output to read, if the model has several.
    """

    name = "mae"

    def _size(self, errors: np.ndarray) -> np.ndarray:
        return np.abs(errors)


class Rmse(_MeanError):
    """The root of the mean squared error over all values. `"rmse"` is short for it.

    Args:
        output: the key or the place of the output to read, if the model has several.
    """

    name = "rmse"

    def _size(self, errors: np.ndarray) -> np.ndarray:
        return np.square(errors)

    def value(self) -> float:
        return math.sqrt(super().value())
