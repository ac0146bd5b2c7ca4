"""A batch of images on its way to a device, as a quarter of the bytes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Pixels:
    """uint8 `values` of [rows, 3, height, width] that stand for `(values / 255 - mean) / std`."""

    values: np.ndarray
    mean: Sequence[float]
    std: Sequence[float]

    def scale_and_shift(self) -> tuple[np.ndarray, np.ndarray]:
        """The float32 images are `values * scale + shift`. Both hold for a whole epoch."""
        mean, std = (np.reshape(each, (3, 1, 1)) for each in (self.mean, self.std))
        return (1 / (255 * std)).astype(np.float32), (-mean / std).astype(np.float32)
