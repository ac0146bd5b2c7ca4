"""Randomness as a function of where the run is, so that a checkpoint need not store any."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import paddle

from fleettrain.compat.generators import paddle_generators_kept
from fleettrain.compat.reading import number

# The first number of a key, which keeps the uses apart.
STEP, ROW, ORDER, EVALUATION = range(4)


def seed_all(*key: int) -> None:
    """Seed Python's, numpy's and Paddle's global generators from some integers."""
    seed = 0
    for part in key:
        seed = (seed + int(part) + 1) * 0x9E3779B97F4A7C15 % 2**64
        seed ^= seed >> 29
    random.seed(seed)
    # All three are Mersenne Twisters: equal seeds would make them draw equal numbers.
    np.random.seed(seed >> 32)
    paddle.seed(seed % 2**31)


def next_draws() -> tuple[float, float, float]:
    """One number from each global generator, which shows whether anything else has drawn."""
    return random.random(), np.random.random(), number(paddle.rand([1], "float32"))


@contextmanager
def generators_kept() -> Iterator[None]:
    """Give the script its own streams back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with paddle_generators_kept():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
