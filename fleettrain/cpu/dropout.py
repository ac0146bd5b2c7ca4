"""Dropout on its own. Paddle's draws each number from a Mersenne Twister, on one thread."""

import paddle
from paddle import Tensor

from fleettrain.cpu import rows


def dropout(x: Tensor, rate: float) -> Tensor:
    """`F.dropout` in training. It is a product with a constant, so it has every derivative."""
    mask = paddle.ones_like(x)
    rows.activate(mask, None, 0, rows.Dropout.drawn(rate), False)
    return x * mask
