"""The metrics by which click models are judged, beside AUC."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from fleettrain.core.loss.scores import Scores
from fleettrain.core.ragged import Ragged
from fleettrain.errors import ConfigError, DataError
from fleettrain.metrics.auc import ranking, yes_or_no
from fleettrain.metrics.base import BuiltIn, Ratio, probabilities
from fleettrain.metrics.classes import are_logits


class Calibration(Ratio):
    """The predicted positives over the observed ones, at best 1. `"calibration"` is short for it.

    Args:
        from_logits, ignore_index, output: as for `Accuracy`.
    """

    name = "calibration"

    def __init__(
        self,
        *,
        from_logits: bool | None = None,
        ignore_index: int | None = None,
        output: str | int | None = None,
    ) -> None:
        super().__init__(Scores(from_logits, ignore_index=ignore_index), output)

    def update(
        self,
        output: np.ndarray,
        label: np.ndarray,
        sample_weight: np.ndarray | None = None,
        shown: Scores | None = None,
    ) -> None:
        scores = self.reading(shown)
        columns, label, weights = yes_or_no(self.name, output, label, scores, sample_weight)
        chance = probabilities(columns.astype(float), are_logits(self, scores), scores.exclusive)
        self._totals += (chance[:, -1] * weights).sum(), (label * weights).sum(dtype=float)


class GroupAuc(BuiltIn):
    """The AUC within each group, such as a user, averaged by the groups' rows.

    Groups of one class are left out. It keeps 25 bytes for each row. `"gauc:user"` is short for
    `GroupAuc("user")`, and `"gauc"` reads the key "group".

    Args:
        group: the key, or the place in a tuple, of the field with each row's id or name.
        ignore_index, output: as for `Accuracy`.

    Example:
        Trainer(model, metrics=["auc", "gauc:user"]).fit(Tabular(..., keep=["user"]))
    """

    name = "gauc"

    def __init__(
        self,
        group: str | int = "group",
        *,
        ignore_index: int | None = None,
        output: str | int | None = None,
    ) -> None:
        self.group = group
        super().__init__(Scores(ignore_index=ignore_index), output)

    def groups_in(self, batch: Any) -> Any:
        """The field of `batch` that holds the groups."""
        if isinstance(batch, Mapping):
            fields = batch
        else:
            names = getattr(batch, "_fields", ())
            fields = dict([*enumerate(batch), *zip(names, batch, strict=False)])
        if self.group not in fields or isinstance(fields[self.group], Ragged):
            raise ConfigError(
                f"gauc needs one group for each row in the field {self.group!r}, but the batch has "
                f"{list(fields)}. Name the field, as in metrics=['gauc:user'] or "
                "[fleettrain.metrics.GroupAuc(0)]; a Tabular carries it with keep=['user']"
            )
        return fields[self.group]

    def reset(self) -> None:
        self._kept: list[list[np.ndarray]] = []  # groups, scores, labels and weights
        self._rows, self._shown = 0, (0, np.nan)  # a value, and the rows that it was of

    def running(self) -> float:
        if self._rows > 1.5 * self._shown[0]:
            self._shown = self._rows, self.value()
        return self._shown[1]

    def update(  # type: ignore[override]
        self, output: Any, label: Any, sample_weight: Any, groups: Any, shown: Scores | None = None
    ) -> None:
        if groups.size != len(label):
            raise DataError(
                f"gauc needs one group for each row, but the field {self.group!r} has the shape "
                f"{list(groups.shape)}. Name a field of ids"
            )
        columns, label, weights, keys = yes_or_no(
            self.name, output, label, self.reading(shown), sample_weight, _keys(groups.ravel())
        )
        self.merge([keys, ranking(columns).astype(float), label == 1, weights.astype(float)])

    def state(self) -> list[np.ndarray]:
        if len(self._kept) > 1:
            self._kept = [list(map(np.concatenate, zip(*self._kept, strict=True)))]
        return self._kept[0] if self._kept else []

    def merge(self, state: list[np.ndarray]) -> None:
        if state:
            self._kept.append(state)
            self._rows += len(state[0])

    def value(self) -> float:
        if not (kept := self.state()) or not len(kept[0]) or np.isnan(kept[1]).any():
            return np.nan
        order = np.lexsort((kept[1], kept[0]))
        keys, scores, labels, weights = (each[order] for each in kept)
        begins = np.r_[True, keys[1:] != keys[:-1]]
        ties = np.flatnonzero(begins | np.r_[True, scores[1:] != scores[:-1]])
        yes, no = (np.add.reduceat(weights * each, ties) for each in (labels, ~labels))
        starts = np.flatnonzero(begins[ties])
        below = no.cumsum() - no
        below -= np.repeat(below[starts], np.diff(starts, append=len(ties)))
        right, yes, no = (np.add.reduceat(x, starts) for x in (yes * (below + no / 2), yes, no))
        both = yes * no > 0
        if not both.any():
            return np.nan
        return float(np.average(right[both] / (yes * no)[both], weights=(yes + no)[both]))


def _keys(groups: np.ndarray) -> np.ndarray:
    if groups.dtype.kind == "f" and not (np.abs(groups) < 2**24).all():
        raise DataError("gauc's groups are floats, which lose digits. Give integers or text")
    if groups.dtype.kind in "biu":
        return groups.astype(np.int64)
    if groups.dtype.kind == "f":
        return (groups.astype(float) + 0.0).view(np.int64)
    # A column of integers comes as objects in the batches where one is missing.
    keys = (g if type(g) is int else xxhash.xxh3_64_intdigest(str(g).encode()) for g in groups)
    return np.fromiter((key % 2**64 for key in keys), np.uint64, len(groups)).view(np.int64)
