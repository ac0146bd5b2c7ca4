"""What the kernels do to a run of values, written so that it compiles to vector instructions."""

from typing import Any

import numpy as np
from numpy import float32, int32, uint32

from fleettrain.cpu.kernels.compiler import compiled, reordered
from fleettrain.cpu.kernels.intrinsics import bits_of, from_bits

ZERO, ONE = float32(0), float32(1)


@compiled
def exp(x: Any) -> Any:
    """For x <= 0. What is below 1e-26 becomes 0, as denormal numbers would follow from it."""
    power = x * float32(1.4426950408889634)
    whole = np.rint(power if power > float32(-100) else float32(-100))
    part = (power - whole) * float32(0.6931471805599453)
    series = float32(1 / 120) + part * (float32(1 / 720) + part * float32(1 / 5040))
    series = float32(1 / 6) + part * (float32(1 / 24) + part * series)
    series = ONE + part * (ONE + part * (float32(1 / 2) + part * series))
    return ZERO if x < float32(-60) else series * from_bits(int32((int32(whole) + 127) << 23))


@reordered
def total(values: Any, count: int) -> Any:
    found = ZERO
    for i in range(count):
        found += values[i]
    return found


@reordered
def dot(left: Any, right: Any, count: int) -> Any:
    found = ZERO
    for i in range(count):
        found += left[i] * right[i]
    return found


@compiled
def _ordered(bits: Any) -> Any:
    """Between a float's bits and an integer of the same order, either way."""
    return int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@compiled
def largest(values: Any, count: int) -> Any:
    found = int32(-(2**31))
    for i in range(count):
        found = max(found, _ordered(bits_of(values[i])))
    return from_bits(_ordered(found))


@compiled
def fill(values: Any, value: Any, count: int) -> None:
    for i in range(count):
        values[i] = value


@compiled
def copy(target: Any, source: Any, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


@compiled
def add(target: Any, source: Any, count: int) -> None:
    for i in range(count):
        target[i] += source[i]


@compiled
def drop(values: Any, count: int, rate: Any, seed: int, start: int) -> None:
    """Dropout by a hash of the seed and each value's place, so that no mask need be kept."""
    low, high, bound = uint32(seed + start), uint32(seed >> 32), uint32(rate * float32(2**24))
    scale = ONE / (ONE - rate)
    for i in range(count):
        mixed = uint32(low + uint32(i))
        mixed = uint32(uint32(mixed ^ (mixed >> uint32(16))) * uint32(0x7FEB352D))
        mixed = uint32(uint32(mixed ^ (mixed >> uint32(15)) ^ high) * uint32(0x846CA68B))
        mixed = uint32(uint32(mixed ^ (mixed >> uint32(16))) * uint32(0x9E3779B1))
        values[i] *= scale if uint32(mixed >> uint32(8)) >= bound else ZERO
