"""What follows a matrix product: bias, activation and dropout. A task is `block` rows."""

from typing import Any

from numpy import float32

from fleettrain.cpu.kernels.compiler import compiled
from fleettrain.cpu.kernels.intrinsics import floats
from fleettrain.cpu.kernels.vectors import ONE, ZERO, add, drop, exp, fill

RELU, GELU = 1, 2


@compiled
def _gelu(x: Any) -> Any:
    """The value and the slope, by Abramowitz and Stegun's 7.1.26, which is within 1.5e-7 of erf."""
    bell, t = exp(float32(-0.5) * x * x), ONE / (ONE + float32(0.3275911 * 0.5**0.5) * abs(x))
    series = float32(1.421413741) + t * (float32(-1.453152027) + t * float32(1.061405429))
    series = float32(0.254829592) + t * (float32(-0.284496736) + t * series)
    tail = float32(0.5) * bell * t * series
    below = tail if x < ZERO else ONE - tail
    return x * below, below + x * bell * float32(0.3989422804014327)


@compiled
def forward(
    task: int, thread: int, block: int, rows: int, width: int,
    values: int, bias: int, slopes: int, keeps_slopes: int, kind: int, rate: float, seed: int,
) -> None:  # fmt: skip
    """In place. Unless it `keeps_slopes` of all values, `slopes` is a row for each thread."""
    for row in range(task * block, min(rows, (task + 1) * block)):
        value = floats(values, row * width)
        slope = floats(slopes, (row if keeps_slopes else thread) * width)
        if bias:
            add(value, floats(bias, 0), width)
        if kind == RELU:
            for i in range(width):
                x = value[i]
                value[i], slope[i] = ZERO if x < ZERO else x, ONE if x > ZERO else ZERO
        elif kind == GELU:
            for i in range(width):
                value[i], slope[i] = _gelu(value[i])
        elif keeps_slopes:
            fill(slope, ONE, width)
        if rate:
            drop(value, width, rate, seed, row * width)
            if keeps_slopes:
                drop(slope, width, rate, seed, row * width)


@compiled
def backward(
    task: int, thread: int, block: int, rows: int, width: int,
    gradients: int, slopes: int, products: int, sums: int,
) -> None:  # fmt: skip
    """The `products` of gradients and slopes, if there are slopes, and a row of `sums` a task."""
    own = floats(sums, task * width)
    fill(own, ZERO, width)
    for row in range(task * block, min(rows, (task + 1) * block)):
        gradient = floats(gradients, row * width)
        if slopes:
            slope, product = floats(slopes, row * width), floats(products, row * width)
            for i in range(width):
                product[i] = gradient[i] * slope[i]
            gradient = product
        add(own, gradient, width)
