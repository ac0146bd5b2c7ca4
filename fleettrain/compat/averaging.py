"""Averaging gradients after the backward pass. Fleet's own call copies all of them twice."""

import math

import paddle
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients

from fleettrain.compat.distributed import pieces_of
from fleettrain.compat.tensors import gradient

_SMALL, _BUCKET = 1 << 16, 1 << 20  # values


def average_gradients(parameters: list[paddle.Tensor], world_size: int) -> None:
    """Large gradients travel in place, and small ones a bucket at a time."""
    large, bucket, room, seen = [], [], _BUCKET, set()
    for parameter in parameters:
        if parameter.stop_gradient or (found := gradient(parameter)) is None:
            continue
        if (count := math.prod(parameter.shape)) >= _SMALL:
            # Paddle may give a view, or the same memory for two parameters.
            if not found.is_contiguous() or found.data_ptr() in seen:
                found = found.contiguous().clone()
                parameter.clear_gradient(False)
                parameter._copy_gradient_from(found)  # which shares it, despite the name
            seen.add(found.data_ptr())
            large.append(found)
            continue
        bucket.append(parameter)
        if (room := room - count) <= 0:
            fused_allreduce_gradients(bucket, None)
            bucket, room = [], _BUCKET
    if bucket:
        fused_allreduce_gradients(bucket, None)
    with paddle.no_grad():
        for found in large:
            for piece in pieces_of(found.scale_(1 / world_size), 4 * _BUCKET):
                paddle.distributed.all_reduce(piece)
