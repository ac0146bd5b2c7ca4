"""The batch that threads put their images into."""

import threading
from collections.abc import Sequence

import cv2
import numpy as np

from fleettrain.data.images import crops
from fleettrain.data.images.pixels import Pixels
from fleettrain.data.plan import Allocate


class Canvas:
    """Normalises each image at once. With `allocate`, it leaves that to the device if it can."""

    def __init__(
        self,
        rows: int,
        size: int,
        mean: Sequence[float],
        std: Sequence[float],
        allocate: Allocate | None,
    ) -> None:
        self._shape, self._mean, self._std = (rows, 3, size, size), mean, std
        self._bytes = allocate(self._shape, np.uint8) if allocate else None
        self._floats: np.ndarray | None = None
        self._in_bytes: list[int] = []
        self._lock = threading.Lock()

    def put_pixels(self, place: int, pixels: np.ndarray) -> None:
        """Take uint8 [size, size, 3]."""
        if self._bytes is None:
            return crops.normalise(pixels, self._mean, self._std, self._all_floats()[place])
        for channel, plane in enumerate(self._bytes[place]):
            cv2.extractChannel(pixels, channel, plane)
        self._in_bytes.append(place)

    def put_floats(self, place: int, image: np.ndarray) -> None:
        """Take [3, size, size], which a transform has normalised."""
        self._all_floats()[place] = image

    def _all_floats(self) -> np.ndarray:
        with self._lock:
            if self._floats is None:
                self._floats = np.empty(self._shape, np.float32)
            return self._floats

    def finished(self) -> np.ndarray | Pixels:
        """The batch, once every image is in."""
        if self._bytes is not None:
            if self._floats is None:
                return Pixels(self._bytes, self._mean, self._std)
            for place in self._in_bytes:  # a transform has given both kinds
                pixels = self._bytes[place].transpose(1, 2, 0)
                crops.normalise(pixels, self._mean, self._std, self._floats[place])
        return self._all_floats()
