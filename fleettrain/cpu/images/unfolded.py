"""Convolution as float32 matrix products, on the weights as they lie in memory."""

from typing import Any

import numpy as np
from paddle import Tensor

from fleettrain.compat.image_layers import Window
from fleettrain.compat.kernels import array_over, empty
from fleettrain.cpu.products import Matrix, product


class Unfolded:
    """Each output pixel's inputs as a row. With few pixels, reordering the weights costs more."""

    dtype = "float32"

    def __init__(self, source: tuple[int, ...], filters: int, window: Window) -> None:
        self._source, self._window = source, window
        self._result = (source[0], *window.output(source[1:3]), filters)
        self._unfolded = (*self._result[:3], source[3], *window.size)
        pixels, inputs = int(np.prod(self._result[:3])), int(np.prod(self._unfolded[3:]))
        self._x, self._w, self._y = (pixels, inputs), (filters, inputs), (pixels, filters)
        self._as_it_is = window == Window((1, 1), (1, 1))
        # For each place in the window: the outputs for which it is in the image, and their inputs.
        self._taps = [
            (np.s_[:, rows[0], columns[0], :, i, j], np.s_[:, rows[1], columns[1]])
            for i, rows in self._reach(0)
            for j, columns in self._reach(1)
        ]

    def _reach(self, axis: int) -> Any:
        size, stride, before, _, dilation = (each[axis] for each in self._window)
        for tap in range(size):
            inputs = np.arange(self._result[1 + axis]) * stride + tap * dilation - before
            if len(inside := np.flatnonzero((inputs >= 0) & (inputs < self._source[1 + axis]))):
                first, last = inside[0], inside[-1]
                yield tap, (slice(first, last + 1), slice(inputs[first], inputs[last] + 1, stride))

    def forward(self, x: Tensor, weight: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The output, and what `backward` needs."""
        if not self._as_it_is:
            image, rows = array_over(x), array_over(x := empty(self._unfolded))
            rows.fill(0)
            for place, inside in self._taps:
                rows[place] = image[inside]
        y = product(Matrix(x, *self._x), Matrix(weight, *self._w).transposed(), self._result)
        return y, [x, weight]

    def backward(self, dy: Tensor, saved: list[Tensor], needs: list[bool]) -> list[Tensor | None]:
        """The gradients of the input and the weight, where they are needed."""
        (x, weight), dx, dw = saved, None, None
        if needs[0]:
            dx = product(Matrix(dy, *self._y), Matrix(weight, *self._w), x.shape)
            if not self._as_it_is:
                rows, image = array_over(dx), array_over(dx := empty(self._source))
                image.fill(0)
                for place, inside in self._taps:
                    image[inside] += rows[place]
        if needs[1]:
            dw = product(Matrix(dy, *self._y).transposed(), Matrix(x, *self._x), weight.shape)
        return [dx, dw]
