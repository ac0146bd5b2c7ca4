"""Multi-head attention over tokens without padding, as one operation."""

import ctypes
from functools import partial
from typing import Any

import numpy as np
from paddle import Tensor

from fleettrain.compat.kernels import bundled_sgemm, empty
from fleettrain.cpu import rows
from fleettrain.cpu.kernel import Kernel, thread_count
from fleettrain.cpu.operation import operation
from fleettrain.cpu.rows import Dropout

_attend = Kernel("attention", "attend")


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_lengths: np.ndarray,
    key_lengths: np.ndarray,
    heads: int,
    dropout: float = 0.0,
) -> Tensor:
    """Scaled dot-product attention within each row. Each tensor is [tokens, features].

    Args:
        query_lengths, key_lengths: how many tokens each row has, which is one or more.
        dropout: the share of the attention weights to drop.
    """
    starts = np.zeros((2, len(key_lengths) + 1), np.int64)
    np.cumsum([query_lengths, key_lengths], axis=1, out=starts[:, 1:])
    width, (asking, asked) = query.shape[-1], starts[:, -1].tolist()
    shapes = [each.shape for each in (query, key, value)]
    if shapes != [[asking, width], [asked, width], [asked, width]] or width % heads:
        raise ValueError(
            f"attention with {heads} heads over {asking} and {asked} tokens got the shapes "
            f"{shapes}. Let the query, key and value layers give the same number of features"
        )
    # In whole cache lines, since MKL's rounding may follow the alignment.
    room = -(-int((query_lengths * key_lengths).max()) // 16) * 16
    run = partial(_run, starts, room, heads, Dropout.drawn(dropout))

    def forward(_: bool, *inputs: Tensor) -> list[Tensor]:
        run(inputs, [out := empty(shapes[0])])
        return [out, *inputs]

    def backward(_: Any, gradient: Tensor, *inputs: Tensor) -> list[Tensor]:
        results = [*map(empty, shapes)]
        run(inputs, [gradient, *results])
        return results

    return operation("attention", forward, backward, query, key, value)


def _run(
    starts: np.ndarray, room: int, heads: int, dropout: Dropout, inputs: Any, others: list[Tensor]
) -> None:
    """The `others` are the output; or its gradient, and room for those of the `inputs`."""
    scratch, sgemm = empty([thread_count(), 2, room]), ctypes.cast(bundled_sgemm(), ctypes.c_void_p)
    sizes = heads, inputs[0].shape[1] // heads, scratch.data_ptr(), room
    given = starts[0].ctypes.data, starts[1].ctypes.data, *rows.addresses(inputs)
    tasks, rest = (starts.shape[1] - 1) * heads, [*rows.addresses(others), 0, 0, 0][:4]
    _attend(tasks, sgemm.value or 0, *sizes, *given, *dropout, *rest)
