"""The steps of a recorded network, forward and backward."""

from typing import Any

import numpy as np
from paddle import Tensor

from fleettrain.compat.image_layers import Statistics
from fleettrain.compat.kernels import array_over, empty
from fleettrain.compat.tensors import wrap
from fleettrain.cpu.images.norm import Pixels
from fleettrain.cpu.images.tape import Step
from fleettrain.cpu.onednn import cast, dtype_of


def total(gradients: list[Tensor]) -> Tensor:
    """The sum of gradients, in the memory of the first."""
    first, *others = gradients
    for other in others:
        pixels = Pixels(first)
        pixels.affine(other, pixels.terms(0, 1, 0), first, False, first)
    return first


def _tensor(values: np.ndarray) -> Tensor:
    array_over(tensor := empty(values.shape))[:] = values
    return tensor


class Normalise(Step):
    """BatchNorm or a bias or neither, then perhaps the sum with a second input, and ReLU."""

    def __init__(self, source: int, norm: Statistics | None = None, bias: Any = None) -> None:
        super().__init__(
            [source], [norm.weight, norm.bias] if norm else [bias] * (bias is not None)
        )
        self.norm, self.relu = norm, False
        self._count: Any = None  # of the pixels on all ranks, if the statistics are theirs

    def _over_ranks(self, *sums: Any) -> np.ndarray:
        own = np.empty((len(sums), self._pixels.channels))
        own[0], own[1:] = sums[0], sums[1:]
        return self.norm.total(wrap(own)).numpy() if self.norm and self.norm.total else own

    def _of_batch(self, x: Tensor) -> np.ndarray:
        self._count, *sums = self._over_ranks(self._pixels.count, *self._pixels.moments(x))
        mean, squares = sums / self._count
        return self._pixels.terms(mean, np.maximum(squares - mean * mean, 0))

    def forward(self, inputs: list[Tensor], weights: list[Tensor], keep: bool) -> Any:
        x, residual = [*inputs, None][:2]
        self._pixels = pixels = Pixels(x)
        norm = self.norm
        # Paddle lets a batch of one pixel through as it is.
        self._skipped = bool(norm and norm.of_batch and pixels.count == 1 and not norm.total)
        if norm and not self._skipped:
            terms = pixels.normalising(norm, self._of_batch(x) if norm.of_batch else None)
        else:
            terms = pixels.terms(0, 1, array_over(weights[0]) if len(weights) == 1 else 0, 1)
        self._terms, self._inverse = terms[:3], terms[3]
        y = pixels.affine(x, self._terms, residual, self.relu, pixels.empty() if keep else x)
        return y, [x, y] if self.relu and residual is not None else [x]

    def backward(self, gradients: list[Tensor], saved: list[Tensor], needs: list[bool]) -> Any:
        (x, y), pixels = [*saved, None][:2], self._pixels
        gradients = [gradients[0], total(gradients[1:])] if gradients[1:] else gradients
        first, second = pixels.gradient_sums(x, self._terms, gradients, y, self.relu)
        dy, residuals = gradients[0], len(self.inputs) - 1
        dx, (mean, scale, _) = None, self._terms
        if needs[0]:
            slope = offset = 0
            if self._count is not None:
                offset, slope = self._over_ranks(first, second) * (-scale / self._count)
            terms = pixels.terms(mean, slope * self._inverse**2, offset, scale)
            dx = pixels.affine(x, terms, dy, False, pixels.empty() if residuals else dy)
        own = [second * self._inverse, first][2 - len(self.weights) :]
        return [dx, *[dy] * residuals, *(_tensor(each * (not self._skipped)) for each in own)]


class Windowed(Step):
    """A convolution or a pooling by `method`, which may need float32 among bfloat16 layers."""

    def __init__(self, source: int, weights: list[Tensor], method: Any) -> None:
        super().__init__([source], weights)
        self._method = method

    def forward(self, inputs: list[Tensor], weights: list[Tensor], keep: bool) -> Any:
        self._dtype = dtype_of(inputs[0])
        y, saved = self._method.forward(cast(inputs[0], self._method.dtype), *weights)
        return cast(y, self._dtype), saved

    def backward(self, gradients: list[Tensor], saved: list[Tensor], needs: list[bool]) -> Any:
        dx, *others = self._method.backward(
            cast(total(gradients), self._method.dtype), saved, needs
        )
        return [dx if dx is None else cast(dx, self._dtype), *others]
