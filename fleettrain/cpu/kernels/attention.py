"""Attention within rows whose tokens lie end to end. A task is one head of one row.

Its weights stay in the thread's own scratch memory, and the backward pass computes them again.
The products are MKL's, which uses one thread when it is called from several.
"""

from typing import Any

from numpy import float32, int32

from fleettrain.cpu.kernels.compiler import compiled
from fleettrain.cpu.kernels.intrinsics import call, floats, integers, sqrt
from fleettrain.cpu.kernels.vectors import ONE, ZERO, copy, dot, drop, exp, largest, total

_BY_ROWS, _PLAIN, _TURNED = 101, 111, 112  # as CBLAS numbers them


@compiled
def _product(sgemm: int, turns: Any, sizes: Any, scale: Any, a: Any, b: Any, out: Any) -> None:
    """`out = scale * a @ b`. A matrix is a pointer, and the distance between its rows."""
    form = int32(_BY_ROWS), int32(turns[0]), int32(turns[1])
    shape = int32(sizes[0]), int32(sizes[1]), int32(sizes[2])
    matrices = scale, a[0], int32(a[1]), b[0], int32(b[1]), ZERO, out[0], int32(out[1])
    call(sgemm, form + shape + matrices)


@compiled
def _softmax(scores: Any, address: int, rows: int, length: int) -> None:
    for row in range(rows):
        score = floats(address, row * length)
        most = largest(score, length)
        for i in range(length):
            score[i] -= most
    for i in range(rows * length):  # as one run, since a row may be shorter than a vector
        scores[i] = exp(scores[i])
    for row in range(rows):
        score = floats(address, row * length)
        share = ONE / total(score, length)
        for i in range(length):
            score[i] *= share


@compiled
def attend(
    task: int, thread: int, sgemm: int, heads: int, size: int, scratch: int, room: int,
    query_starts: int, key_starts: int, queries: int, keys: int, values: int,
    rate: float, seed: int, outputs: int, of_queries: int, of_keys: int, of_values: int,
) -> None:  # fmt: skip
    """Write the `outputs`; or, given `of_queries`, take them as gradients and go backward.

    A head has `size` features. A thread has two matrices of `room` values in `scratch`.
    """
    row, head, width = task // heads, task % heads, heads * size
    asking, asked = integers(query_starts, row), integers(key_starts, row)
    rows, length = asking[1] - asking[0], asked[1] - asked[0]
    near, far = asking[0] * width + head * size, asked[0] * width + head * size
    query, output = (floats(queries, near), width), (floats(outputs, near), width)
    key, value = (floats(keys, far), width), (floats(values, far), width)
    own, count, scale = scratch + 8 * room * thread, rows * length, ONE / sqrt(float32(size))
    weights, other = (floats(own, 0), length), (floats(own, room), length)

    _product(sgemm, (_PLAIN, _TURNED), (rows, length, size), scale, query, key, weights)
    _softmax(weights[0], own, rows, length)
    kept = weights
    if rate:
        kept = other
        copy(kept[0], weights[0], count)
        drop(kept[0], count, rate, seed, task * room)
    if not of_queries:
        _product(sgemm, (_PLAIN, _PLAIN), (rows, size, length), ONE, kept, value, output)
        return

    of_query = floats(of_queries, near), width
    of_key, of_value = (floats(of_keys, far), width), (floats(of_values, far), width)
    _product(sgemm, (_TURNED, _PLAIN), (length, size, rows), ONE, kept, output, of_value)
    _product(sgemm, (_PLAIN, _TURNED), (rows, length, size), ONE, output, value, other)
    if rate:
        drop(other[0], count, rate, seed, task * room)
    for place in range(rows):
        weight, gradient = floats(own, place * length), floats(own, room + place * length)
        mean = dot(weight, gradient, length)
        for i in range(length):
            gradient[i] = weight[i] * (gradient[i] - mean)
    _product(sgemm, (_PLAIN, _PLAIN), (rows, size, length), scale, other, key, of_query)
    _product(sgemm, (_TURNED, _PLAIN), (length, size, rows), scale, other, query, of_key)
