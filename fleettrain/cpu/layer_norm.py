"""Dropout, a residual sum and LayerNorm as one operation."""

from functools import partial
from typing import Any

from paddle import Tensor

from fleettrain.compat.kernels import empty
from fleettrain.cpu import rows
from fleettrain.cpu.kernel import Kernel
from fleettrain.cpu.operation import operation
from fleettrain.cpu.rows import Dropout

_forward_kernel = Kernel("layer_norm", "forward", light=True)
_backward_kernel = Kernel("layer_norm", "backward", light=True)


def layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, epsilon: float, dropout: float = 0.0
) -> Tensor:
    """LayerNorm over the last axis of `dropout(x) + residual`, which have one shape."""
    mask = Dropout.drawn(dropout)
    passes = partial(_forward, epsilon, mask), partial(_backward, mask)
    return operation("LayerNorm", *passes, x, residual, weight, bias)


def _forward(epsilon: float, dropout: Dropout, _: bool, *inputs: Tensor) -> list[Tensor]:
    tasks = rows.tasks_for(shape := inputs[0].shape)
    results = [empty(shape), empty(shape), empty([tasks[2]])]
    _forward_kernel(*tasks, *rows.addresses(inputs), epsilon, *dropout, *rows.addresses(results))
    return [*results, inputs[2]]


def _backward(dropout: Dropout, _: Any, *given: Tensor) -> list[Tensor]:
    tasks = rows.tasks_for(shape := given[0].shape)
    results = [empty(each) for each in (shape, shape, *[[tasks[0], shape[-1]]] * 2)]
    _backward_kernel(*tasks, *rows.addresses(given), *dropout, *rows.addresses(results))
    return [*results[:2], *map(rows.summed, results[2:])]
