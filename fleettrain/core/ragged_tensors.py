"""What `Ragged` does to tensors. It is apart so that a `Ragged` of arrays needs no Paddle."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fleettrain.compat.tensors import wrap


@paddle.jit.not_to_static
def picked(
    ids: Tensor, lengths: Tensor, slots: list[int], on_host: Callable[..., Any]
) -> tuple[Tensor, Tensor]:
    """The ids and lengths of some slots. `on_host` does the same to arrays."""
    if paddle.in_dynamic_mode():  # a table takes its ids from the host in any case
        arrays = on_host(np.asarray(ids), np.asarray(lengths), slots)
        convert = wrap if ids.place.is_cpu_place() else paddle.to_tensor
        return convert(arrays[0]), convert(arrays[1])
    lengths = lengths.astype("int64")
    ends = lengths.reshape([-1]).cumsum(0).reshape(paddle.shape(lengths))
    ends, lengths = (paddle.stack([each[:, s] for s in slots], 1) for each in (ends, lengths))
    new_ends = lengths.reshape([-1]).cumsum(0)
    # One more id, which is cut off at the end, keeps tensors from being empty.
    zero = paddle.zeros([1], "int64")
    places = paddle.arange(lengths.sum() + 1)
    shifts = paddle.concat([ends.reshape([-1]) - new_ends, zero])
    places = places + paddle.gather(shifts, paddle.searchsorted(new_ends, places, right=True))
    flat = paddle.concat([ids.astype("int64").reshape([-1]), zero])
    return paddle.gather(flat, places)[:-1], lengths


@paddle.jit.not_to_static
def mask_of(lengths: Tensor) -> Tensor:
    """`Ragged.mask`."""
    lengths = lengths.astype("int64")
    longest = paddle.concat([lengths.reshape([-1]), paddle.ones([1], "int64")]).max()
    return paddle.arange(longest) < lengths.unsqueeze(-1)


@paddle.jit.not_to_static
def padded(ids: Tensor, lengths: Tensor) -> Tensor:
    """`Ragged.padded`."""
    lengths, mask = lengths.astype("int64"), mask_of(lengths).astype("int64")
    column = lengths.unsqueeze(-1)
    starts = lengths.reshape([-1]).cumsum(0).reshape(paddle.shape(column)) - column
    places = (starts + mask.cumsum(-1)) * mask  # counted from 1, and 0 for padding
    flat = paddle.concat([paddle.zeros([1], "int64"), ids.astype("int64").reshape([-1])])
    # Paddle 3's predictor loses an unsqueeze that follows a product of integers.
    return paddle.gather_nd(flat, paddle.stack([places], -1))
