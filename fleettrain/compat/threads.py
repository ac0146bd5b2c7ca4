"""Paddle's CPU threads, which have no public setting once it is imported."""

import ctypes
import functools
import os
from contextlib import suppress


def set_threads(count: int) -> None:
    from paddle.base import core  # here, so that `tuning` can be imported without Paddle

    core.set_num_threads(count)


@functools.cache
def openmp() -> ctypes.CDLL:
    """The library whose threads MKL uses. So does oneDNN, though it was linked against GNU's."""
    return ctypes.CDLL("libiomp5.so", os.RTLD_NOLOAD)


def set_spinning(spin: bool) -> None:
    """Whether the calling thread's idle helpers spin, as by default, or sleep."""
    with suppress(OSError):  # only the builds with MKL have Intel's OpenMP
        openmp().kmp_set_blocktime(200 if spin else 0)
