"""Pictures as the input of a trained model, for serving. Nothing here imports Paddle."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from fleettrain.data.images import crops
from fleettrain.data.images.file import ImageFile
from fleettrain.errors import DataError


def to_batch(pictures: Any, description: Mapping[str, Any]) -> np.ndarray:
    """float32 [rows, 3, size, size], as the image readers give it for prediction.

    Args:
        pictures: one or a list of paths, contents of files, Pillow images or uint8 RGB arrays.
        description: the "size", "mean" and "std" of the training data's reader.
    """
    if not isinstance(pictures, list | tuple) and getattr(pictures, "ndim", None) != 4:
        pictures = [pictures]
    size = description["size"]
    batch = np.empty((len(pictures), 3, size, size), np.float32)
    for number, (picture, out) in enumerate(zip(pictures, batch, strict=True)):
        try:
            pixels = crops.resize(_centre(picture, size), size)
        except MemoryError:
            raise
        except Exception as error:  # decoders raise nearly any type on damaged input
            raise DataError(
                f"cannot read picture {number} of the request: {error}. Give a path, a file's "
                "bytes, a Pillow image or uint8 RGB [height, width, 3], or give run() the input"
            ) from error
        crops.normalise(pixels, description["mean"], description["std"], out)
    return batch


def _centre(picture: Any, size: int) -> np.ndarray:
    if isinstance(picture, str | os.PathLike | bytes):
        file = ImageFile(picture if isinstance(picture, bytes) else os.fspath(picture))
        return file.crop(crops.evaluation_box(file.height, file.width, size), size)
    if isinstance(picture, Image.Image):
        picture = ImageOps.exif_transpose(picture).convert("RGB")
    pixels = np.asarray(picture)
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
        raise ValueError(f"it is {pixels.dtype} {list(pixels.shape)}")
    top, left, height, width = crops.evaluation_box(pixels.shape[0], pixels.shape[1], size)
    return pixels[top : top + height, left : left + width]
