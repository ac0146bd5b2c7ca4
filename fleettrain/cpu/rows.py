"""What the layers share whose kernels go through a matrix row by row."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from paddle import Tensor

from fleettrain.compat.generators import drawn_seed
from fleettrain.compat.kernels import empty
from fleettrain.cpu.kernel import Kernel, thread_count

#: Below this many values Paddle's own operations are as quick, and nothing need be compiled.
FEWEST_VALUES = 2**13
_TASK_VALUES, _TASK_ROWS = 2**14, 16

_activation = Kernel("activation", "forward", light=True)
activation_backward = Kernel("activation", "backward", light=True)


class Dropout(NamedTuple):
    """The kernels' arguments for one mask, which follows Paddle's generator."""

    rate: float = 0.0
    seed: int = 0

    @classmethod
    def drawn(cls, rate: float) -> "Dropout":
        return cls(rate, drawn_seed() if rate else 0)


def tasks_for(shape: list[int]) -> tuple[int, int, int, int]:
    """The first arguments of such a kernel: its tasks, the rows of each, all rows, their width."""
    rows, width = math.prod(shape[:-1]), shape[-1]
    block = max(_TASK_ROWS, _TASK_VALUES // width)
    return -(-rows // block), block, rows, width


def addresses(tensors: Iterable[Tensor]) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]


def activate(
    values: Tensor, bias: Tensor | None, kind: int, dropout: Dropout, trains: bool
) -> Tensor | None:
    """Bias, activation and dropout, in place. If it `trains`, the slopes, unless all are 1."""
    shape, bends = values.shape, bool(kind or dropout.rate)
    if bias is None and not bends:
        return None
    slopes = empty(shape if (keeps := trains and bends) else [thread_count(), shape[-1]])
    memory = values.data_ptr(), 0 if bias is None else bias.data_ptr(), slopes.data_ptr()
    _activation(*tasks_for(shape), *memory, keeps, kind, *dropout)
    return slopes if keeps else None


def summed(parts: Tensor) -> Tensor:
    """The sum of the rows that the tasks of a kernel have written."""
    rows, width = parts.shape
    total = empty([width])
    activation_backward(1, rows, rows, width, parts.data_ptr(), 0, 0, total.data_ptr())
    return total
