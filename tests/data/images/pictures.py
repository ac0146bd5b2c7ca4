"""Making image files, and reading them back, for the tests of the image readers."""

import numpy as np
from PIL import Image

from fleettrain.data.plan import Plan

UNSCALED = {"mean": (0, 0, 0), "std": (1 / 255,) * 3}  # batches keep their 0..255 values


def picture(height=96, width=128, seed=0):
    """Smooth random colours, which differ everywhere and survive compression."""
    coarse = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def save(path, image=None, kind="JPEG", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or picture()).save(path, kind, **options)
    return path


def epoch(reader, batch=4, **plan):
    """Each field of a whole epoch, as one array."""
    batches = [item.data for item in reader.batches(Plan(batch, **plan)) if item.rows]
    return [np.concatenate(field) for field in zip(*batches, strict=True)]
