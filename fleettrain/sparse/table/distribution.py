"""First values that are not uniform around zero."""

import math
from typing import NamedTuple

import numpy as np

from fleettrain.sparse.table.kernels import kernel
from fleettrain.utils.jit import inline


class Distribution(NamedTuple):
    """A normal distribution cut to `[low, high]`. With an infinite `std` it is uniform there."""

    mean: float = 0.0
    std: float = math.inf
    low: float = -math.inf
    high: float = math.inf

    def check(self) -> None:
        """Raise a ValueError if no finite value can be drawn."""
        bounded = self.std < math.inf or math.isfinite(self.high - self.low)
        if not (bounded and math.isfinite(self.mean) and self.std > 0 and self.low <= self.high):
            raise ValueError(f"no value can be drawn from {self}")

    def transform(self, values: np.ndarray, rows: np.ndarray) -> None:
        """Where `rows` is -1, turn `values` that are uniform in [-1, 1) into draws from this."""
        _transform(values, rows, *map(float, self))


@inline
def _erfinv(y: float) -> float:
    """Winitzki's approximation, refined by Newton's method."""
    log = math.log(max(1 - y * y, 1e-16))
    half = 2 / (math.pi * 0.147) + log / 2
    x = math.copysign(math.sqrt(math.sqrt(half * half - log / 0.147) - half), y)
    for _ in range(2):
        x -= (math.erf(x) - y) * math.exp(x * x) * (math.sqrt(math.pi) / 2)
    return x


@kernel()
def _transform(
    values: np.ndarray, rows: np.ndarray, mean: float, std: float, low: float, high: float
) -> None:
    width, normal = std * math.sqrt(2), std < math.inf
    start = math.erf((low - mean) / width) if normal else low
    end = math.erf((high - mean) / width) if normal else high
    for i in np.flatnonzero(rows < 0):
        for j in range(values.shape[1]):
            # Half a step more keeps the share off 0, whose quantile is infinite.
            value = start + (end - start) * ((np.float64(values[i, j]) + 1) / 2 + 2.0**-25)
            values[i, j] = min(max(mean + width * _erfinv(value), low), high) if normal else value
