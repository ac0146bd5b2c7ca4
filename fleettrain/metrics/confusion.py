"""Metrics that count which class was predicted for which."""

from abc import abstractmethod
from typing import Any, Literal

import numpy as np

from fleettrain.core.loss.scores import Scores
from fleettrain.errors import ConfigError
from fleettrain.metrics.base import spread
from fleettrain.metrics.classes import OfClasses, counted

_AVERAGES = ("macro", "micro", "weighted", "binary", None)


class _Counts(OfClasses):
    """Keeps counts by class, which grow as classes turn up."""

    _counts: np.ndarray
    multilabel: bool | None = None

    def state(self) -> np.ndarray:
        return self._counts.copy()

    def merge(self, state: np.ndarray) -> None:
        if state.shape != self._counts.shape:
            shape = np.maximum(state.shape, self._counts.shape)
            self._counts, state = (_padded(each, shape) for each in (self._counts, state))
        self._counts += state

    def _count(
        self, values: np.ndarray, label: np.ndarray, weights: Any, classes: int, scores: Scores
    ) -> None:
        real = counted(label, scores)
        weights = None if weights is None else spread(weights, label.shape)[real]
        self._add(values[real].astype(np.int64), label[real].astype(np.int64), weights, classes)

    def _count_each(
        self, output: np.ndarray, label: np.ndarray, weights: Any, scores: Scores
    ) -> None:
        if output.dtype.kind != "f" and not self.multilabel:  # the classes themselves
            real = counted(label, scores)
            classes = max(output[real].max(initial=0), label[real].max(initial=0)) + 1
            return self._count(output, label, weights, int(classes), scores)
        yes = self._says_yes(output, label, scores) if output.dtype.kind == "f" else output > 0
        real = counted(label, scores)
        weights = None if weights is None else spread(weights, label.shape)[real]
        if (axis := self._axis_of_labels(label.shape)) is None:
            return self._add(yes[real].astype(int), (label[real] > 0.5).astype(int), weights, 2)
        # Each column is a class, and -1 stands for no.
        column = np.indices(label.shape, sparse=True)[axis]
        guess, truth = (np.where(each, column, -1)[real] for each in (yes, label > 0.5))
        return self._add(guess, truth, weights, label.shape[axis], columns=True)

    def _axis_of_labels(self, shape: tuple[int, ...]) -> int | None:
        """The axis along which a row has several yes-or-no labels, if there is one."""
        if self.multilabel is False or len(shape) == 1:
            return None
        if self.stated.axis is not None:
            return self.stated.axis
        if not self.multilabel and (
            1 in (shape[1], shape[-1]) or (self.name in ("miou", "dice") and len(shape) == 3)
        ):
            return None
        if len(shape) == 2:
            return 1
        raise ConfigError(
            f"{self.name} cannot tell whether yes-or-no labels of shape {list(shape)} have an axis "
            f"of classes. State it, as in fleettrain.metrics.{type(self).__name__}(axis=1), or "
            "pass multilabel=False"
        )

    @abstractmethod
    def _add(
        self, guess: Any, label: Any, weights: Any, classes: int, columns: bool = False
    ) -> None:
        """Count class numbers. A negative one is no class."""


def _padded(counts: np.ndarray, shape: Any) -> np.ndarray:
    return np.pad(counts, [(0, new - old) for new, old in zip(shape, counts.shape, strict=True)])


class _PerClass(_Counts):
    def __init__(
        self,
        average: Literal["macro", "micro", "weighted", "binary"] | None = "macro",
        *,
        multilabel: bool | None = None,
        from_logits: bool | None = None,
        axis: int | None = None,
        ignore_index: int | None = None,
        output: str | int | None = None,
    ) -> None:
        if average not in _AVERAGES:
            raise ConfigError(
                f"average must be one of {_AVERAGES}, not {average!r}. "
                "The number of classes follows from the output"
            )
        self.average, self.multilabel, self.is_array = average, multilabel, average is None
        super().__init__(Scores(from_logits, None, axis, ignore_index), output)

    def reset(self) -> None:
        self._counts = np.zeros((4, 0))  # right, predicted, actual, and whether it has turned up

    def _count(
        self, values: np.ndarray, label: np.ndarray, weights: Any, classes: int, scores: Scores
    ) -> None:
        if scores.ignore_index in range(classes):  # which can never be right, so it is no class
            values = np.where(values == scores.ignore_index, -1, values)
        super()._count(values, label, weights, classes, scores)

    def _add(
        self, guess: Any, label: Any, weights: Any, classes: int, columns: bool = False
    ) -> None:
        if self.average == "binary" and (classes > 2 or columns):
            raise ConfigError(
                f"{self.name} with average='binary' needs two classes. Pass average='macro'"
            )
        places = [
            np.maximum(each, -1) + 1 for each in (np.where(guess == label, label, -1), guess, label)
        ]
        counts = [np.bincount(each, weights, classes + 1)[1:] for each in places]
        seen = np.bincount(np.concatenate(places[1:]), None, classes + 1)[1:] + columns
        self.merge(np.array([*counts, seen], float))

    @abstractmethod
    def _ratio(self, right: Any, predicted: Any, actual: Any) -> tuple[Any, Any]: ...

    def value(self) -> Any:
        if self.average is None:
            above, below = self._ratio(*self._counts[:3])
            return np.divide(above, below, np.where(self._counts[3], 0.0, np.nan), where=below > 0)
        counts = self._counts[:3, self._counts[3] > 0]
        if not counts.size:
            return np.nan
        if self.average in ("micro", "binary"):
            counts = counts if self.average == "micro" else self._counts[:3, 1:]
            counts = counts.sum(1, keepdims=True)
        above, below = self._ratio(*counts)
        each = np.divide(above, below, np.zeros(len(above)), where=below > 0)
        weighted = self.average == "weighted" and counts[2].any()
        return float(np.average(each, weights=counts[2] if weighted else None))


class F1(_PerClass):
    """The harmonic mean of precision and recall, as scikit-learn has it. `"f1"` is short for it.

    Args:
        average: "macro" is the plain mean over the classes among the labels or the predictions,
            also of two. "weighted" goes by their labels, "micro" pools them, and "binary" is the
            value of class 1. None gives an array with each class's value, or NaN for one that has
            not turned up; `evaluate` returns that, and the history leaves it out.
        multilabel: for yes-or-no labels, whether each column is a class of its own. Left out, it
            is for labels of shape [rows, several].
        from_logits, axis, ignore_index, output: as for `Accuracy`.

    Example:
        Trainer(model, metrics=[F1("binary")])
    """

    name = "f1"

    def _ratio(self, right: Any, predicted: Any, actual: Any) -> tuple[Any, Any]:
        return 2 * right, predicted + actual


class Dice(F1):
    """A class's Dice coefficient, which is the F1 of all rows' pixels. It has `F1`'s arguments."""

    name = "dice"


class Precision(_PerClass):
    """The share of a class's predictions that are right. The arguments are those of `F1`."""

    name = "precision"

    def _ratio(self, right: Any, predicted: Any, actual: Any) -> tuple[Any, Any]:
        return right, predicted


class Recall(_PerClass):
    """The share of a class's labels that are found. The arguments are those of `F1`."""

    name = "recall"

    def _ratio(self, right: Any, predicted: Any, actual: Any) -> tuple[Any, Any]:
        return right, actual


class MeanIoU(_PerClass):
    """A class's intersection over union, of all rows' pixels. The arguments are those of `F1`."""

    name = "miou"

    def _ratio(self, right: Any, predicted: Any, actual: Any) -> tuple[Any, Any]:
        return right, predicted + actual - right


class ConfusionMatrix(_Counts):
    """An array whose [i, j] counts class i predicted as j. `"confusion_matrix"` is short for it.

    `evaluate` returns it, and hooks see it in `state.metrics`. The history holds only numbers.

    Args:
        multilabel: pass False to count several yes-or-no labels a row as one class.
        from_logits, axis, ignore_index, output: as for `Accuracy`.
    """

    name, is_array = "confusion_matrix", True

    def __init__(
        self,
        *,
        multilabel: bool | None = None,
        from_logits: bool | None = None,
        axis: int | None = None,
        ignore_index: int | None = None,
        output: str | int | None = None,
    ) -> None:
        self.multilabel = multilabel
        super().__init__(Scores(from_logits, None, axis, ignore_index), output)

    def reset(self) -> None:
        self._counts = np.zeros((0, 0))

    def _add(
        self, guess: Any, label: Any, weights: Any, classes: int, columns: bool = False
    ) -> None:
        if columns:
            raise ConfigError(
                "a confusion matrix needs one class for each label, but a row has several. To "
                "count them all as yes or no, pass ConfusionMatrix(multilabel=False)"
            )
        if classes > len(self._counts):
            self._counts = _padded(self._counts, (classes, classes))
        known = guess >= 0
        np.add.at(
            self._counts, (label[known], guess[known]), 1 if weights is None else weights[known]
        )

    def value(self) -> np.ndarray:
        return self._counts.copy()
