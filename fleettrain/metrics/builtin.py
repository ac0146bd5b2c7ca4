"""The built-in metrics: vectorised, and exact however the rows are split."""

from typing import Any

import numpy as np

from fleettrain.errors import DataError


class Mean:
    """A weighted mean. Like every metric here, it can be merged with another rank's."""

    def __init__(self) -> None:
        self.total = self.weight = 0.0

    def state(self) -> tuple[float, float]:
        return self.total, self.weight

    def merge(self, state: tuple[float, float]) -> None:
        self.total += state[0]
        self.weight += state[1]

    def value(self) -> float:
        return self.total / self.weight if self.weight else float("nan")


class TopK:
    """The share of labels among the `k` highest outputs. Negative labels are not counted.

    A single column is class 1's probability if it never leaves [0, 1], and else its logit.
    """

    def __init__(self, k: int = 1) -> None:
        self.k = k
        # Labels, right answers, right answers if read as probabilities, values that are none.
        self._counts = np.zeros(4)

    def state(self) -> np.ndarray:
        return self._counts.copy()

    def merge(self, state: np.ndarray) -> None:
        self._counts += state

    def value(self) -> float:
        labels, right, right_as_probabilities, outside = self._counts
        return float((right if outside else right_as_probabilities) / labels) if labels else np.nan

    def update(self, output: np.ndarray, label: np.ndarray) -> None:
        if output.size == label.size and (output.ndim == 1 or output.shape[-1] == 1):
            score, label = output.reshape(-1), label.reshape(-1)
            found = label >= 0, (score > 0) == label, (score > 0.5) == label, abs(score - 0.5) > 0.5
            self._counts += np.count_nonzero(found, axis=1)
            return
        if label.shape == output.shape:  # one-hot or soft labels
            label = label.argmax(-1)
        scores, label = output.reshape(-1, output.shape[-1]), label.reshape(-1).astype(np.int64)
        if len(label) != len(scores) or label.max(initial=0) >= scores.shape[1]:
            raise DataError(
                f"accuracy needs one class number below {scores.shape[1]} for each of "
                f"{len(scores)} outputs, but got {len(label)} labels up to {label.max(initial=0)}"
            )
        if self.k == 1:
            right = scores.argmax(1) == label
        else:
            own = np.take_along_axis(scores, label.clip(0)[:, None], 1)
            # Ties go to the lower class, as they do in argmax.
            tied = (scores == own) & (np.arange(scores.shape[1]) < label[:, None])
            ahead = np.count_nonzero((scores > own) | tied, axis=1)
            right = (ahead < self.k) & (label >= 0) & ~np.isnan(own[:, 0])
        self._counts += np.array([np.sum(label >= 0), np.sum(right), 0, len(label)])


class Auc:
    """The area under the ROC curve, from counts of each distinct score.

    It is exact up to `LIMIT` distinct scores. Beyond that, scores lose their lowest bits until they
    fit, which keeps memory flat and does not depend on the order of the rows.
    """

    LIMIT = 1 << 17

    def __init__(self) -> None:
        self._keys = np.empty(0, np.uint32)
        self._counts: np.ndarray = np.empty((2, 0))  # negatives and positives of each key
        self._shift = 0
        self._fresh: list[np.ndarray] = []
        self._fresh_rows = 0
        self._has_nan = False

    def update(self, output: np.ndarray, label: np.ndarray) -> None:
        label = label.reshape(-1)
        scores = output.reshape(len(label), -1) if output.size % len(label) == 0 else output[:0]
        if scores.shape[1:] not in ((1,), (2,)) or ((label != 0) & (label != 1)).any():
            raise DataError(
                "auc needs one or two output columns and labels of 0 or 1, but got an output of "
                f"shape {list(output.shape)} and labels from {label.min()} to {label.max()}"
            )
        # The difference ranks rows as the second class's probability does, for logits too.
        score = scores[:, 0] if scores.shape[1] == 1 else scores[:, 1].astype(float) - scores[:, 0]
        self._has_nan |= bool(np.isnan(score).any())
        bits = (score.astype(np.float32) + np.float32(0)).view(np.uint32)  # -0 becomes 0
        keys = np.where(bits >> 31, ~bits, bits | np.uint32(1 << 31))  # ordered as the scores are
        self._fresh.append(keys.astype(np.uint64) << np.uint64(1) | label.astype(np.uint64))
        self._fresh_rows += len(label)
        if self._fresh_rows > 2 * self.LIMIT:
            self._settle()

    def _settle(self) -> None:
        if self._fresh:
            rows = np.sort(np.concatenate(self._fresh))
            self._fresh, self._fresh_rows = [], 0
            positive = (rows & np.uint64(1)).astype(float)
            keys = (rows >> np.uint64(1)).astype(np.uint32)
            self._add(keys, np.stack([1 - positive, positive]), 0)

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
        return float((positives * (negatives.cumsum() - negatives / 2)).sum() / pairs)
