"""A batch of images on its way to a device, as a quarter of the bytes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Pixels:
    """uint8 `values` of [rows, 3, height, width] that stand for `(values / 255 - mean) / std`."""

    values: np.ndarray
    mean: Sequence[float]
    std: Sequence[float]

    def normalised(self, upload: Callable[[np.ndarray], Any]) -> Any:
        """The float32 images, worked out where `upload` puts an array."""
        mean, std = (np.reshape(each, (3, 1, 1)) for each in (self.mean, self.std))
        scale, shift = (upload(each.astype(np.float32)) for each in (1 / (255 * std), -mean / std))
        return upload(self.values).astype("float32") * scale + shift
