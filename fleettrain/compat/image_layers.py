"""The options of Paddle's convolution, BatchNorm and pooling layers, which are private.

Each function takes the input's shape with channels last. It gives None for options that our
kernels lack, and for an input that Paddle should refuse in its own words.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from paddle import Tensor, float32, nn


class Window(NamedTuple):
    """Each field is for the height and the width. `before` and `after` are the padding."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    before: tuple[int, ...] = (0, 0)
    after: tuple[int, ...] = (0, 0)
    dilation: tuple[int, ...] = (1, 1)

    def output(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """The height and the width of the result."""
        return tuple(
            (length + before + after - (size - 1) * dilation - 1) // stride + 1
            for length, size, stride, before, after, dilation in zip(sizes, *self, strict=True)
        )


class Statistics(NamedTuple):
    """A BatchNorm layer. `of_batch` is whether it now uses the batch's, and updates its own."""

    weight: Tensor
    bias: Tensor
    mean: Tensor
    variance: Tensor
    momentum: float
    epsilon: float
    of_batch: bool
    total: Any  # what sums a tensor over the ranks, if they share the statistics


def _pair(value: Any) -> tuple[int, ...] | None:
    pair = tuple(value) if isinstance(value, list | tuple) else (value, value)
    return pair if len(pair) == 2 and all(type(each) is int for each in pair) else None


def _holds(tensor: Tensor | None, count: int) -> bool:
    """Whether it is `count` float32 values in a row, on the CPU. `shape` takes longer than all."""
    if tensor is None or tensor.dtype != float32 or not tensor.place.is_cpu_place():
        return False
    return tensor._numel() == count and tensor._is_initialized() and tensor.is_contiguous()


def convolution(layer: nn.Conv2D, shape: Sequence[int]) -> tuple[Window, int] | None:
    """The window and the number of groups."""
    filters, inputs, *size = (weight := layer.weight).shape
    if not (filters and _holds(weight, filters * inputs * math.prod(size))):
        return None
    stride, dilation, groups = tuple(layer._stride), tuple(layer._dilation), layer._groups
    if (layer._data_format, layer._padding_mode, inputs * groups) != ("NCHW", "zeros", shape[3]):
        return None
    if filters % groups or min(stride + dilation) < 1:
        return None
    if layer.bias is not None and not _holds(layer.bias, filters):
        return None
    padding = [*layer._updated_padding]
    before, after = (padding, padding) if len(padding) == 2 else (padding[::2], padding[1::2])
    if layer._padding_algorithm == "SAME":
        if dilation != (1, 1):  # which Paddle then ignores
            return None
        sides = zip(shape[1:3], size, stride, strict=True)
        totals = [max((-(-n // step) - 1) * step + k - n, 0) for n, k, step in sides]
        before, after = [each // 2 for each in totals], [each - each // 2 for each in totals]
    window = Window(tuple(size), stride, tuple(before), tuple(after), dilation)
    return (window, groups) if _fits(window, tuple(shape)) else None


@functools.lru_cache(1024)
def _fits(window: Window, shape: tuple[int, ...]) -> bool:
    """Whether there is an output, and each of its pixels sees some of the image."""
    if not all(map(_pair, window)) or min(window.stride) < 1:
        return False
    return min(window.output(shape[1:3])) > 0 and all(
        min(before, after) >= 0 and max(before, after) <= (size - 1) * gap and gap <= length
        for length, size, _, before, after, gap in zip(shape[1:3], *window, strict=True)
    )


def pooling(layer: nn.Layer, shape: Sequence[int]) -> Window | None:
    """The window of a `MaxPool2D`, or of an `AdaptiveAvgPool2D` to one pixel."""
    if isinstance(layer, nn.AdaptiveAvgPool2D):
        whole = layer._data_format == "NCHW" and _pair(layer._output_size) == (1, 1)
        return Window(tuple(shape[1:3]), (1, 1)) if whole else None
    dilated = _pair(getattr(layer, "dilation", 1)) != (1, 1)
    if layer.data_format != "NCHW" or layer.ceil_mode or layer.return_mask or dilated:
        return None
    stride = layer.ksize if layer.stride is None else layer.stride
    pairs: Any = [*map(_pair, (layer.ksize, stride, layer.padding, layer.padding))]
    return Window(*pairs) if all(pairs) and _fits(Window(*pairs), tuple(shape)) else None


def statistics(layer: nn.Layer, channels: int) -> Statistics | None:
    """The tensors and the options of a `BatchNorm2D`."""
    if not isinstance(layer, nn.BatchNorm2D) or layer._data_format != "NCHW":
        return None
    tensors = layer.weight, layer.bias, layer._mean, layer._variance
    if not all(_holds(each, channels) for each in tensors):
        return None
    fixed = layer._use_global_stats
    of_batch = layer.training if fixed is None else not fixed
    total = getattr(type(layer).forward, "total_for", lambda _: None)(layer)
    return Statistics(*tensors, layer._momentum, layer._epsilon, of_batch, total)


def in_order(layers: nn.Sequential) -> Iterable[nn.Layer]:
    """What a `Sequential` calls. `children` would leave out a layer's second place."""
    return layers._sub_layers.values()
