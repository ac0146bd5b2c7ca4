"""3 x 3 convolution by Winograd's F(4 x 4, 3 x 3), which takes a quarter of the multiplications.

Tiles of the image and the filters become 6 x 6 values of polynomials. Those multiply as 36 matrix
products, and the results turn back into 4 x 4 pixels. The backward pass is the transpose of that.
"""

import ctypes
from typing import Any

import numpy as np
from paddle import Tensor

from fleettrain.compat.kernels import bundled_sgemm, empty
from fleettrain.cpu import onednn
from fleettrain.cpu.images.norm import WIDTH
from fleettrain.cpu.kernel import Kernel, thread_count
from fleettrain.cpu.onednn import Layout

# With infinity. They lose fewer digits than the textbook's 0, 1, -1, 2 and -2.
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)
_RUN = 256  # channels in a part
_transform, _multiply = Kernel("winograd", "transform"), Kernel("winograd", "multiply")


def _powers(count: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


# From the side of a tile to the six points, with zeros for what a smaller tile lacks.
_MATRICES = {
    side: np.ascontiguousarray(np.pad(matrix, [(0, 0), (0, 6 - side)]), np.float32)
    for side, matrix in {3: _powers(3), 4: _powers(4), 6: np.linalg.inv(_powers(6)).T}.items()
}
_TRANSPOSED = {side: np.ascontiguousarray(matrix.T) for side, matrix in _MATRICES.items()}


def _planes(values: int) -> Tensor:
    """Memory for 36 matrices. The gap keeps them from meeting in the same lines of the cache."""
    return empty([36, values + WIDTH])


def _run(image: Tensor, points: Tensor, side: int, back: bool) -> None:
    images, *sizes = image.shape
    matrix, scratch = (_TRANSPOSED if back else _MATRICES)[side], empty([thread_count(), 80, WIDTH])
    memory = image.data_ptr(), points.data_ptr(), points.shape[1], matrix.ctypes.data
    _transform(images * -(-sizes[2] // _RUN), _RUN, *memory, side, back, scratch.data_ptr(), *sizes)


def _product(a: Tensor, b: Tensor, order: str, rows: int, columns: int, inner: int) -> Tensor:
    """`a @ b` at each point. In `order`, "T" transposes one of them and "N" does not."""
    out, sgemm = _planes(rows * columns), ctypes.cast(bundled_sgemm(), ctypes.c_void_p).value or 0
    memory = [number for each in (a, b, out) for number in (each.data_ptr(), each.shape[1])]
    _multiply(36, sgemm, order[0] == "T", order[1] == "T", rows, columns, inner, *memory)
    return out


def tiles(shape: Any) -> int:
    """How many tiles cover an activation."""
    return shape[0] * -(-shape[1] // 4) * -(-shape[2] // 4)


def _to_points(image: Tensor, side: int) -> Tensor:
    _run(image, points := _planes(tiles(image.shape) * image.shape[3]), side, False)
    return points


def _from_points(points: Tensor, side: int, shape: Any) -> Tensor:
    _run(image := empty(shape), points, side, True)
    return image


class Winograd:
    """float32, with a stride and a padding of one."""

    dtype = "float32"

    def __init__(self, source: tuple[int, ...], filters: int) -> None:
        self._source, self._result = source, (*source[:3], filters)
        self._tiles, self._inputs, self._filters = tiles(source), source[3], filters
        # The filters are transformed as one 3 x 3 image with a channel for each pair of channels.
        self._image = [1, 3, 3, source[3] * filters]
        self._plain = Layout((filters, source[3], 3, 3))
        pairs = self._image[3]
        self._as_image = self._plain._replace(strides=(source[3], 1, 3 * pairs, pairs))

    def forward(self, x: Tensor, weight: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The output, and what `backward` needs."""
        filters = onednn.reorder(weight, self._plain, self._as_image, empty(self._image))
        x, filters = _to_points(x, 6), _to_points(filters, 3)
        y = _product(x, filters, "NT", self._tiles, self._filters, self._inputs)
        return _from_points(y, 4, self._result), [x, filters]

    def backward(self, dy: Tensor, saved: list[Tensor], needs: list[bool]) -> list[Tensor | None]:
        """The gradients of the input and the weight, where they are needed."""
        (x, filters), dx, dw = saved, None, None
        dy = _to_points(dy, 4)
        if needs[0]:
            dx = _product(dy, filters, "NN", self._tiles, self._inputs, self._filters)
            dx = _from_points(dx, 6, self._source)
        if needs[1]:
            dw = _product(dy, x, "TN", self._filters, self._inputs, self._tiles)
            dw = _from_points(dw, 3, self._image)
            dw = onednn.reorder(dw, self._as_image, self._plain, empty(self._plain.dims))
        return [dx, dw]
