"""Drawing at random from sources that can each be read only from the start."""

from collections.abc import Generator, Iterable
from contextlib import ExitStack, closing
from itertools import islice
from typing import TypeVar

import numpy as np

T = TypeVar("T")


def interleave(
    streams: Iterable[tuple[Generator[T, None, None], int]], at_once: int, rng: np.random.Generator
) -> Generator[T, None, None]:
    """All items of `streams`, of which `at_once` are open and drawn from, each by its size."""
    with ExitStack() as stack:
        waiting = ((stack.enter_context(closing(stream)), size) for stream, size in streams)
        active = dict(islice(waiting, at_once))
        while active:
            # The least of exponential draws picks in proportion to the sizes.
            stream = min(active, key=lambda stream: rng.exponential() / (active[stream] + 1))
            if (item := next(stream, None)) is not None:
                yield item
            else:
                del active[stream]
                active.update(islice(waiting, 1))
