"""Calls of Paddle's own layers, which become one kernel where that gives the same result.

A layer with a hook, a patch, another class or an odd option is called as it is.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from paddle import Tensor, nn
from paddle.nn import functional as F

from fleettrain.compat.kernels import epsilon_of, is_traced
from fleettrain.cpu import rows, rules
from fleettrain.cpu.dropout import dropout
from fleettrain.cpu.layer_norm import layer_norm
from fleettrain.cpu.linear import linear, pays

Step = Callable[[Tensor], Tensor]


def chain(x: Tensor, steps: Any, gain: float = 2) -> Tensor:
    """Pass `x` through a list of layers and functions, or through those of a `Sequential`.

    A `Linear` is fused with an activation and dropout after it. `gain` is for `is_large(x)`, so
    that a small input is spared the search for those.
    """
    if not is_traced() and (is_large(x, gain) or rules.lowered()) and x.place.is_cpu_place():
        steps = _fused(steps)
    for step in steps:
        x = step(x)
    return x


def add_and_norm(norm: nn.Layer, residual: Tensor, dropout: nn.Layer | None, x: Tensor) -> Tensor:
    """`norm(residual + dropout(x))`."""
    if not is_traced() and is_large(x) and _fuses_norm(norm, residual, dropout, x):
        rate = dropout_rate(dropout) or 0.0
        return layer_norm(x, residual, norm.weight, norm.bias, epsilon_of(norm), rate)
    return norm(residual + (x if dropout is None else dropout(x)))


def is_large(x: Tensor, gain: float = 1) -> bool:
    """Whether `x` is worth a kernel that saves `gain` times the usual. It is the cheapest check."""
    return isinstance(x, Tensor) and gain * math.prod(x.shape) >= rows.FEWEST_VALUES


def dropout_rate(layer: Any) -> float | None:
    """The share that a plain `Dropout` drops now. None for any other layer."""
    if layer is None:
        return 0.0
    if not rules.is_stock(layer, nn.Dropout) or layer.axis is not None:
        return None
    plain = layer.mode == "upscale_in_train" and isinstance(layer.p, int | float)
    return float(layer.p * layer.training) if plain and 0 <= layer.p < 0.999 else None


def _fuses_norm(norm: nn.Layer, residual: Tensor, dropout: Any, x: Tensor) -> bool:
    if not rules.is_stock(norm, nn.LayerNorm) or norm.weight is None or norm.bias is None:
        return False
    if dropout_rate(dropout) is None or not rules.applies(x, residual, norm.weight, norm.bias):
        return False
    return x.shape == residual.shape and x.shape[-1:] == norm.weight.shape == norm.bias.shape


def _activation(step: Any) -> str | None:
    if step is F.relu or rules.is_stock(step, nn.ReLU):
        return "relu"
    return "gelu" if step is F.gelu else None


def _fused(steps: Sequence[Any]) -> Sequence[Step]:
    left, found = [], []
    for step in steps:
        left += list(step) if rules.is_stock(step, nn.Sequential) else [step]
    while left:
        step = left.pop(0)
        if rules.is_stock(step, nn.Linear):
            activation = _activation(left[0]) if left else None
            after = [left.pop(0)] if activation else []
            rate = dropout_rate(left[0]) if left else None
            after += [] if rate is None else [left.pop(0)]
            step = partial(_linear, step, activation, rate or 0.0, after)
        elif rate := dropout_rate(step):
            step = partial(_dropout, step, rate)
        found.append(step)
    return found


def _dropout(layer: nn.Dropout, rate: float, x: Tensor) -> Tensor:
    return dropout(x, rate) if is_large(x) and rules.applies(x) else layer(x)


def _linear(
    layer: nn.Linear, activation: str | None, rate: float, after: list[Step], x: Tensor
) -> Tensor:
    weight = layer.weight
    if pays(x, weight, activation, rate) and rules.applies(x, weight, layer.bias):
        return linear(x, weight, layer.bias, activation, rate)
    for step in (layer, *after):
        x = step(x)
    return x
