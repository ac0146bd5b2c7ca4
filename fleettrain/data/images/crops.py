"""The standard crops, and turning pixels into a network's input."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from fleettrain.data.images.file import Box

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

#: Up to this many pixels a side, a crop of 8% of the area would leave nothing to recognise.
SMALL = 64


def centre_box(height: int, width: int, fraction: float = 1) -> Box:
    side = max(1, round(min(height, width) * fraction))
    return (height - side) // 2, (width - side) // 2, side, side


def evaluation_box(height: int, width: int, size: int) -> Box:
    return centre_box(height, width, 1 if min(size, height, width) <= SMALL else 224 / 256)


def random_box(height: int, width: int, rng: np.random.Generator) -> Box:
    """ImageNet's crop: 8% to 100% of the area, with sides in a ratio from 3:4 to 4:3."""
    for size, shape, down, across in rng.random((10, 4)).tolist():
        area = height * width * (0.08 + 0.92 * size)
        ratio = (4 / 3) ** (2 * shape - 1)
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = int(down * (height - rows + 1)), int(across * (width - columns + 1))
            return top, left, rows, columns
    return centre_box(height, width)


def random_shift(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """CIFAR's crop: move a square image by up to an eighth of its side, mirroring the edges."""
    side = len(pixels)
    pad = side // 8
    top, left = rng.integers(2 * pad + 1, size=2)
    padded = cv2.copyMakeBorder(pixels, pad, pad, pad, pad, cv2.BORDER_REFLECT_101)
    return padded[top : top + side, left : left + side]


def resize(pixels: np.ndarray, size: int) -> np.ndarray:
    # Bilinear sampling skips pixels once it shrinks by more than half.
    method = cv2.INTER_AREA if min(pixels.shape[:2]) > 2 * size else cv2.INTER_LINEAR
    return cv2.resize(pixels, (size, size), interpolation=method)


def mirror(pixels: np.ndarray) -> np.ndarray:
    return cv2.flip(pixels, 1)


def normalise(
    pixels: np.ndarray, mean: Sequence[float], std: Sequence[float], out: np.ndarray
) -> None:
    """Write `(pixels / 255 - mean) / std` to `out`, channels first, in one sweep."""
    for plane, centre, spread, target in zip(cv2.split(pixels), mean, std, out, strict=True):
        cv2.addWeighted(plane, 1 / (255 * spread), plane, 0, -centre / spread, target, cv2.CV_32F)
