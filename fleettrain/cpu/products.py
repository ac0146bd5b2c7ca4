"""Matrix products with float32 results, whose operands are float32 or bfloat16.

float32 goes to MKL, which is as fast as oneDNN and needs no code for each shape.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from paddle import Tensor

from fleettrain.compat.kernels import bundled_sgemm, empty, shrunk
from fleettrain.cpu import onednn
from fleettrain.cpu.kernel import Kernel
from fleettrain.cpu.onednn import DST, SRC, WEIGHTS, Layout

_BY_ROWS, _PLAIN = 101, 111  # as CBLAS numbers them
_BLOCK = 2**15
_narrow = Kernel("casting", "narrow", light=True)


class Matrix(NamedTuple):
    """Contiguous `values`, which hold the columns end to end if `turned`, and else the rows."""

    values: Tensor
    rows: int
    columns: int
    turned: bool = False

    def transposed(self) -> "Matrix":
        return Matrix(self.values, self.columns, self.rows, not self.turned)

    def layout(self) -> Layout:
        strides = (1, self.rows) if self.turned else None
        return Layout((self.rows, self.columns), onednn.dtype_of(self.values), strides)


def matrix(tensor: Tensor, dtype: str, *, varies: bool = False) -> Matrix:
    """A contiguous float32 tensor as rows of its last axis, in `dtype`.

    oneDNN generates code for each shape. So where the number of rows `varies` from step to step,
    bfloat16 gets rows of zeros up to one of a few sizes.
    """
    *leading, columns = tensor.shape
    rows = math.prod(leading)
    if dtype == "float32":
        return Matrix(tensor, rows, columns)
    padded = rows + -rows % max(8, 2 ** rows.bit_length() // 32) if varies else rows
    values, room = empty([padded, columns], dtype), padded * columns
    _narrow(-(-room // _BLOCK), _BLOCK, rows * columns, room, tensor.data_ptr(), values.data_ptr())
    return Matrix(values, padded, columns)


def product(a: Matrix, b: Matrix, shape: Sequence[int]) -> Tensor:
    """`a @ b` in that `shape`, which leaves out any rows that `matrix` added."""
    out = empty([a.rows, b.columns])
    if a.values.element_size() == 4:
        left = a.values.data_ptr(), a.rows if a.turned else a.columns
        right = b.values.data_ptr(), b.rows if b.turned else b.columns
        form = _BY_ROWS, _PLAIN + a.turned, _PLAIN + b.turned, a.rows, b.columns, a.columns
        bundled_sgemm()(*form, 1, *left, *right, 0, out.data_ptr(), b.columns)
    elif found := onednn.primitive(
        "matmul", a.layout(), b.layout(), None, Layout((a.rows, b.columns))
    ):
        found.run({SRC: a.values, WEIGHTS: b.values, DST: out})
    else:
        a, b = (each._replace(values=onednn.cast(each.values, "float32")) for each in (a, b))
        return product(a, b, shape)
    return shrunk(out, shape)
