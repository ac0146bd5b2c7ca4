"""BatchNorm, the residual sum and ReLU, in two passes over memory each way.

oneDNN's takes more passes, and cannot add on a CPU. A part is a run of pixels.
"""

from typing import Any

import numpy as np
from paddle import Tensor

from fleettrain.compat.image_layers import Statistics
from fleettrain.compat.kernels import empty
from fleettrain.cpu.kernel import Kernel

#: The kernels take this many channels at once.
WIDTH = 16
_PART, _MOST_PARTS = 2**15, 32  # values in the smallest part that is worth a thread
_moments, _affine = Kernel("batch_norm", "moments"), Kernel("batch_norm", "affine")
_gradient_sums, _terms = Kernel("batch_norm", "gradient_sums"), Kernel("batch_norm", "find_terms")


def _number(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.ctypes.data
    return value.data_ptr() if isinstance(value, Tensor) else int(value or 0)


class Pixels:
    """The passes over activations of the shape and type of `like`."""

    def __init__(self, like: Tensor) -> None:
        self.shape, self._half = like.shape, int(like.element_size() == 2)
        self.count, self.channels = self.shape[0] * self.shape[1] * self.shape[2], self.shape[3]
        parts = min(max(self.count * self.channels // _PART, 1), _MOST_PARTS)
        self._each = -(-self.count // parts)
        self._parts = -(-self.count // self._each)

    def _run(self, kernel: Kernel, *arguments: Any) -> None:
        sizes = self._half, self.count, self.channels, self._each
        kernel(self._parts, *sizes, *map(_number, arguments))

    def empty(self) -> Tensor:
        """New memory for such an activation."""
        return empty(self.shape, "bfloat16" if self._half else "float32")

    def terms(self, *rows: Any) -> np.ndarray:
        """Some numbers for each channel, as the passes take them."""
        terms = np.empty((len(rows), self.channels), np.float32)
        for index, row in enumerate(rows):
            terms[index] = row
        return terms

    def normalising(self, norm: Statistics, batch: np.ndarray | None) -> np.ndarray:
        """The `terms` of a BatchNorm, and then 1 / deviation.

        `batch` is the mean and the variance to use, and to update the running ones by.
        """
        terms, running = np.empty((4, self.channels), np.float32), (norm.mean, norm.variance)
        given = map(_number, (*(running if batch is None else batch), norm.weight, norm.bias))
        updated = (0, 0) if batch is None else map(_number, running)
        _terms(1, self.channels, *given, norm.epsilon, *updated, norm.momentum, _number(terms))
        return terms

    def moments(self, x: Tensor) -> np.ndarray:
        """Each channel's sum and sum of squares, in float64."""
        sums = np.zeros((self._parts, 3, self.channels), np.float32)
        self._run(_moments, x, sums)
        centre, first, second = sums.astype(np.float64).transpose(1, 0, 2)
        counts = np.minimum(self.count - self._each * np.arange(self._parts), self._each)
        whole = first + counts[:, None] * centre
        return np.array([whole.sum(0), (second + (first + whole) * centre).sum(0)])

    def affine(
        self, x: Tensor, terms: np.ndarray, other: Tensor | None, relu: bool, out: Tensor
    ) -> Tensor:
        """`(x - terms[0]) * terms[1] + terms[2] + other`, or `other * terms[3]` if there is one."""
        self._run(_affine, x, terms, other, len(terms) > 3, relu, out)
        return out

    def gradient_sums(
        self, x: Tensor, terms: np.ndarray, gradients: list[Tensor], y: Tensor | None, relu: bool
    ) -> np.ndarray:
        """Each channel's sum of the gradient before ReLU, and of that times `x - terms[0]`.

        `gradients` are one or two that add up, and the first becomes that gradient. ReLU needs its
        output `y` if there was a residual.
        """
        sums = np.zeros((self._parts, 2, self.channels), np.float32)
        self._run(_gradient_sums, x, terms, *[*gradients, None][:2], y, relu, sums)
        return sums.sum(0, np.float64)
