"""The area under the ROC curve, or under that of precision and recall."""

from typing import Any, Literal

import numpy as np

from fleettrain.core.loss.default import PADDING
from fleettrain.core.loss.scores import Scores
from fleettrain.errors import ConfigError, DataError, check_counts
from fleettrain.metrics.base import BuiltIn, by_class, probabilities, spread


class Auc(BuiltIn):
    """The area under a curve, from counts of each distinct score. `"auc"` is short for it.

    It is exact up to 131,072 distinct scores. Beyond that, scores lose their lowest bits until they
    fit, which keeps memory flat and does not depend on the order of the rows.

    Args:
        curve: `"ROC"`, or `"PR"` for the average precision.
        num_thresholds: round probabilities down to this many steps, as Paddle's `Auc` does.
        from_logits: whether the output is logits, which only `num_thresholds` needs to know.
            Left out, it follows from the loss.
        ignore_index: a label to leave out, beside -100. Left out, it is that of the loss.
        output: the key or the place of the output to read, if the model has several.

    Example:
        Trainer(model, metrics={"ap": Auc("PR", output="click")})
    """

    LIMIT = 1 << 17
    name = "auc"

    def __init__(
        self,
        curve: Literal["ROC", "PR"] = "ROC",
        num_thresholds: int | None = None,
        *,
        from_logits: bool | None = None,
        ignore_index: int | None = None,
        output: str | int | None = None,
    ) -> None:
        if curve not in ("ROC", "PR"):
            raise ConfigError(f"curve must be 'ROC' or 'PR', not {curve!r}")
        check_counts(num_thresholds=num_thresholds)
        self.curve, self.num_thresholds = curve, num_thresholds
        super().__init__(Scores(from_logits, ignore_index=ignore_index), output)

    def reset(self) -> None:
        self._keys = np.empty(0, np.uint32)
        self._counts: np.ndarray = np.empty((2, 0))  # negatives and positives of each key
        self._shift = 0
        self._fresh: list[np.ndarray] = []
        self._fresh_weights: list[np.ndarray] = []
        self._fresh_rows = 0
        self._has_nan = False

    def update(
        self,
        output: np.ndarray,
        label: np.ndarray,
        sample_weight: np.ndarray | None = None,
        shown: Scores | None = None,
    ) -> None:
        scores = self.reading(shown)
        score, label = self._scores(output, label, scores)
        weights = None if sample_weight is None else spread(sample_weight, label.shape).ravel()
        score, label = score.ravel(), label.ravel()
        if (kept := _kept(self.name, output, label, scores)) is not None:
            score, label = score[kept], label[kept]
            weights = None if weights is None else weights[kept]
        self._has_nan |= bool(np.isnan(score).any())
        bits = (score.astype(np.float32) + np.float32(0)).view(np.uint32)  # -0 becomes 0
        keys = np.where(bits >> 31, ~bits, bits | np.uint32(1 << 31))  # ordered as the scores are
        if (weights is not None) != bool(self._fresh_weights):
            self._settle()
        self._fresh.append(keys.astype(np.uint64) << np.uint64(1) | label.astype(np.uint64))
        self._fresh_weights += [] if weights is None else [weights]
        self._fresh_rows += len(label)
        if self._fresh_rows > 2 * self.LIMIT:
            self._settle()

    def _scores(self, output: np.ndarray, label: np.ndarray, scores: Scores) -> tuple[Any, Any]:
        """One score for each label."""
        columns, label = _columns(self.name, output, label, scores)
        if self.num_thresholds:
            chance = probabilities(columns, scores.logits, scores.exclusive)[..., -1]
            return np.floor(chance * self.num_thresholds), label
        return ranking(columns), label

    def _settle(self) -> None:
        if self._fresh:
            rows = np.concatenate(self._fresh)
            weights = np.concatenate(self._fresh_weights) if self._fresh_weights else None
            if weights is None:
                rows.sort()  # quicker than the stable sort that follows
            self._fresh, self._fresh_weights, self._fresh_rows = [], [], 0
            positive = (rows & np.uint64(1)).astype(float)
            keys = (rows >> np.uint64(1)).astype(np.uint32)
            counts = np.stack([1 - positive, positive])
            self._add(keys, counts if weights is None else counts * weights, 0)

    def _add(self, keys: np.ndarray, counts: np.ndarray, shift: int) -> None:
        common = max(shift, self._shift)
        keys = np.concatenate([self._keys >> (common - self._shift), keys >> (common - shift)])
        order = keys.argsort(kind="stable")
        keys, counts = keys[order], np.concatenate([self._counts, counts], 1).take(order, 1)
        while np.count_nonzero(keys[1:] != keys[:-1]) >= self.LIMIT:
            keys, common = keys >> 1, common + 1
        starts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]][: len(keys)])
        self._keys, self._counts = keys[starts], np.add.reduceat(counts, starts, 1)
        self._shift = common

    def state(self) -> Any:
        self._settle()
        return self._keys, self._counts, self._shift, self._has_nan

    def merge(self, state: Any) -> None:
        self._add(*state[:3])
        self._has_nan |= state[3]

    def value(self) -> float:
        self._settle()
        negatives, positives = self._counts
        pairs = negatives.sum() * positives.sum()
        if not pairs or self._has_nan:
            return float("nan")
        if self.curve == "PR":
            found, wrong = positives[::-1].cumsum(), negatives[::-1].cumsum()
            precision = np.divide(found, found + wrong, np.zeros(len(found)), where=found > 0)
            return float((positives[::-1] * precision).sum() / found[-1])
        return float((positives * (negatives.cumsum() - negatives / 2)).sum() / pairs)


def ranking(columns: np.ndarray) -> np.ndarray:
    """One score from one or two columns."""
    if columns.shape[-1] == 1:
        return columns[..., 0]
    # The difference ranks rows as the second class's probability does, for logits too.
    return columns[..., 1].astype(float) - columns[..., 0]


def yes_or_no(name: str, output: Any, label: Any, scores: Scores, *fields: Any) -> list[Any]:
    """The columns, the label and each of `fields`, for every label that is no padding."""
    columns, label = _columns(name, output, label, scores)
    found = [columns.reshape(label.size, -1), label.ravel()]
    found += [
        np.ones(label.size) if f is None else spread(f, label.shape, None).ravel() for f in fields
    ]
    kept = _kept(name, output, found[1], scores)
    return found if kept is None else [each[kept] for each in found]


def _columns(name: str, output: np.ndarray, label: np.ndarray, scores: Scores) -> tuple[Any, Any]:
    if output.size == label.size and not (scores.exclusive and output.shape == label.shape):
        columns, label = output[..., None], label.reshape(output.shape)
    else:
        columns, label = by_class(output, label, scores.axis)
    if columns.shape[-1] > 2:
        raise _unfit(name, output, label)
    return columns, label


def _kept(name: str, output: np.ndarray, label: np.ndarray, scores: Scores) -> np.ndarray | None:
    """Which labels count, unless all do."""
    if not (other := (label != 0) & (label != 1)).any() and scores.ignore_index not in (0, 1):
        return None
    kept = (label != PADDING) & (label != scores.ignore_index)
    if (other & kept).any():
        raise _unfit(name, output, label)
    return kept


def _unfit(name: str, output: np.ndarray, label: np.ndarray) -> DataError:
    return DataError(
        f"{name} needs one or two output columns and labels of 0 or 1, but got an output of "
        f"shape {list(output.shape)} and labels from {label.min()} to {label.max()}"
    )
