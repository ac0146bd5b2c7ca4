"""The loss of an epoch or of an evaluation."""

import math
from typing import Any

import numpy as np

from fleettrain.compat.reading import fetched, number


class LossTotal:
    """The loss of one big batch, from those of its parts. Tensors are read many at once."""

    #: The places of the totals. Those of the means within one loss follow.
    MEAN, SUM, PARTS = range(3)

    def __init__(self) -> None:
        self._totals = np.zeros((self.PARTS, 2))  # each with its weight
        self.unread: list[tuple[int, Any, Any]] = []

    def add(self, place: int, value: Any, weight: Any) -> None:
        """Count a value under `MEAN`, `SUM`, or one of the places from `PARTS` on."""
        self.unread.append((place, value, weight))

    def read(self) -> None:
        """Wait for the device, and let go of the tensors."""
        found: dict[int, list[float]] = {}
        for place, value, weight in fetched(self.unread):
            # A step whose loss is not finite was skipped; an evaluation has to show it.
            skipped = weight is None and not math.isfinite(value := number(value))
            if not skipped and (weight := 1.0 if weight is None else number(weight)):
                totals = found.setdefault(place, [0.0, 0.0])
                totals[0] += number(value) * weight
                totals[1] += weight
        self.unread = []
        if found:
            self.merge([found.get(place, (0, 0)) for place in range(max(found) + 1)])

    def state(self) -> np.ndarray:
        """The totals."""
        self.read()
        return self._totals.copy()

    def merge(self, state: Any) -> None:
        """Add the totals of another rank, or of a checkpoint. Format 1 had only the first."""
        totals = np.array(state, float).reshape(-1, 2)
        if (more := len(totals) - len(self._totals)) > 0:
            self._totals = np.concatenate([self._totals, np.zeros((more, 2))])
        self._totals[: len(totals)] += totals

    def value(self) -> float:
        """The mean, the sum, or the sum of several means, as the loss is."""
        self.read()
        (total, weight), (summed, batches), *parts = self._totals.tolist()
        if batches:
            return summed
        # The first place of `PARTS` counts the batches, as parts serve only if all had the same.
        if parts and parts[0][0] and parts[0][0] == parts[0][1] * (len(parts) - 1):
            return sum(total / weight for total, weight in parts[1:] if weight)
        return total / weight if weight else math.nan
