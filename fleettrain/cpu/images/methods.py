"""Choosing how to compute a layer. Only shapes decide, never a timing, so a run repeats exactly."""

import functools
import math
from typing import Any

from fleettrain.compat.image_layers import Window
from fleettrain.cpu import library
from fleettrain.cpu.images import winograd
from fleettrain.cpu.images.direct import Direct, Pooling
from fleettrain.cpu.images.norm import WIDTH
from fleettrain.cpu.images.unfolded import Unfolded
from fleettrain.cpu.onednn import per_thread_count

# With fewer output pixels, or fewer tiles, moving the weights takes longer than using them.
_FEW_PIXELS, _FEW_TILES = 128, 96


def _existing(make: Any, dtype: str) -> Any:
    """`make(dtype)`, or else `make("float32")`, or None."""
    return next((made for made in map(make, {dtype: 0, "float32": 0}) if made.exists), None)


@per_thread_count
def convolution(
    source: tuple[int, ...], filters: int, window: Window, groups: int, dtype: str
) -> Any:
    """The quickest method for a convolution without a bias, or None."""
    pixels = source[0] * math.prod(window.output(source[1:3]))
    # The batch has no say in the precision, or the world size would have one.
    if dtype == "float32" and groups == 1:
        # With AVX2 alone, MKL is the quicker for 1 x 1, above all for the gradient of the weights.
        if pixels <= _FEW_PIXELS or (window.size == (1, 1) and not library.has_avx512()):
            return Unfolded(source, filters, window)
        if (
            window == Window((3, 3), (1, 1), (1, 1), (1, 1))
            and source[3] % WIDTH == filters % WIDTH == 0
            and min(source[3], filters) >= 64
            and _FEW_TILES <= winograd.tiles(source) <= pixels / 8  # or half is padding
        ):
            return winograd.Winograd(source, filters)
    return _existing(functools.partial(Direct, source, filters, window, groups, False), dtype)


@per_thread_count
def pooling(source: tuple[int, ...], window: Window, largest: bool, dtype: str) -> Any:
    """The method for a pooling, or None."""
    return _existing(functools.partial(Pooling, source, window, largest), dtype)


@per_thread_count
def in_bfloat16(
    source: tuple[int, ...], filters: int, window: Window, groups: int, bias: bool
) -> Any:
    """The method for a convolution on its own, or None."""
    method = Direct(source, filters, window, groups, bias, "bfloat16")
    return method if method.exists else None
