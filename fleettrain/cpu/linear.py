"""A linear layer with its bias, activation and dropout as one operation."""

import math
from functools import partial
from typing import Any

import paddle
from paddle import Tensor

from fleettrain.compat.kernels import empty
from fleettrain.cpu import rows, rules
from fleettrain.cpu.operation import operation
from fleettrain.cpu.products import matrix, product
from fleettrain.cpu.rows import Dropout

ACTIVATIONS = (None, "relu", "gelu")  # in the kernel's order
#: What is saved on an output without GELU or dropout, against one with. Paddle adds a bias quickly.
PLAIN_GAIN = 1 / 16
# Rounding the operands of a smaller weight costs more than the product gains.
_FEWEST_WEIGHTS, _NARROWEST = 2**12, 8


def dtype_for(weight: Tensor) -> str:
    """What a layer multiplies in. The batch has no say, or the world size would have one."""
    if (dtype := rules.precision("matmul")) == "float32":
        return dtype
    large = math.prod(shape := weight.shape) >= _FEWEST_WEIGHTS and min(shape) >= _NARROWEST
    return dtype if large else "float32"


def _gain(activation: str | None, dropout: float) -> float:
    if dropout or activation == "gelu":
        return 1
    return PLAIN_GAIN if paddle.is_grad_enabled() else PLAIN_GAIN / 4


def pays(x: Tensor, weight: Tensor, activation: str | None = None, dropout: float = 0.0) -> bool:
    """Whether `linear` takes these shapes, and is to be preferred to Paddle's operations."""
    shape, sizes = x.shape, weight.shape
    if len(sizes) != 2 or shape[-1:] != sizes[:1]:
        return False
    worth = math.prod(shape[:-1]) * sizes[1] * _gain(activation, dropout)
    return worth >= rows.FEWEST_VALUES or dtype_for(weight) != "float32"


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """`dropout(activation(x @ weight + bias))`, for tensors to which `rules.applies`."""
    fits = pays(x, weight, activation, dropout) and (bias is None or bias.shape == weight.shape[1:])
    if not fits:  # Paddle's own has the errors for wrong shapes
        out = paddle.nn.functional.linear(x, weight, bias)
        out = getattr(paddle.nn.functional, activation)(out) if activation else out
        return paddle.nn.functional.dropout(out, dropout) if dropout else out
    dtype, kind = dtype_for(weight), ACTIVATIONS.index(activation)
    return operation(
        "a linear layer",
        partial(_forward, dtype, kind, Dropout.drawn(dropout)),
        partial(_backward, dtype),
        *((x, weight) if bias is None else (x, weight, bias)),
        twice=None if activation == "gelu" else _twice,
    )


def _forward(
    dtype: str,
    kind: int,
    dropout: Dropout,
    trains: bool,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> list[Tensor]:
    shape = [*x.shape[:-1], weight.shape[1]]
    out = product(matrix(x, dtype, varies=True), matrix(weight, dtype), shape)
    slopes = rows.activate(out, bias, kind, dropout, trains)
    return [out, x, weight] if slopes is None else [out, x, weight, slopes]


def _backward(
    dtype: str, needed: list[bool], gradient: Tensor, x: Tensor, weight: Tensor, *slopes: Tensor
) -> tuple[Tensor | None, ...]:
    of_x = of_weight = of_bias = None
    if slopes or any(needed[2:]):
        tasks = rows.tasks_for(gradient.shape)
        source, sums = gradient, empty([tasks[0], tasks[-1]])
        gradient = empty(source.shape) if slopes else source
        memory = source.data_ptr(), slopes[0].data_ptr() if slopes else 0, gradient.data_ptr()
        rows.activation_backward(*tasks, *memory, sums.data_ptr())
        of_bias = rows.summed(sums)
    of_product = matrix(gradient, dtype, varies=True)
    if needed[0]:
        of_x = product(of_product, matrix(weight, dtype).transposed(), x.shape)
    if needed[1]:
        of_weight = product(matrix(x, dtype, varies=True).transposed(), of_product, weight.shape)
    return of_x, of_weight, of_bias


def _twice(_: Any, gradient: Tensor, x: Tensor, weight: Tensor, *slopes: Tensor) -> list[Tensor]:
    """The slopes of ReLU and dropout are constants."""
    flat = (gradient * slopes[0] if slopes else gradient).reshape([-1, weight.shape[1]])
    of_x = paddle.matmul(flat, weight, transpose_y=True).reshape(x.shape)
    return [of_x, paddle.matmul(x.reshape([-1, x.shape[-1]]), flat, transpose_x=True), flat.sum(0)]
