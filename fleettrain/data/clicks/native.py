"""Compiled building blocks of the parsers.

They take raw addresses, which spares numba's index checks and reference counts. That is safe
because every line in memory ends in a newline, no scan passes one, and `PADDING` more bytes follow.
"""

import math
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import int64, uint64
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from fleettrain.utils.jit import jit

PADDING = 8
TAB, NEWLINE, RETURN, SPACE, QUOTE, PLUS, COMMA, MINUS, POINT, ZERO, COLON, SEMICOLON = (
    b'\t\n\r "+,-.0:;'
)
FLOAT32_MAX = float(np.finfo(np.float32).max)

_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_TENS = 10 ** np.arange(9, dtype=np.uint64)
_LARGEST = np.uint64(2**64 - 1) // _TENS
_POWERS = np.array([float(f"1e{exponent}") for exponent in range(309)])

#: For the functions that kernels call.
helper = numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)
#: Compiles a function at its first call, to run without the GIL and without allocating.
kernel = jit(uses=Path(__file__).parent, **_OPTIONS)


def _loader(bits: int, result: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], ir.IntType(bits).as_pointer())
        return builder.zext(builder.load(pointer, align=1), ir.IntType(64))

    return intrinsic(lambda context, address: (result(int64), generate))


@intrinsic
def preload(context: Any, address: Any) -> Any:
    """Start to bring `address` into the processor's cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
        shape = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], shape)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), flag(0), flag(3), flag(1)])

    return numba.void(int64), generate


byte = _loader(8, int64)
word = _loader(64, uint64)  # eight bytes, the first one lowest
memchr = numba.types.ExternalFunction("memchr", int64(int64, numba.int32, int64))
memcpy = numba.types.ExternalFunction("memcpy", int64(int64, int64, int64))


@helper
def first_byte(marks: int) -> int:
    """Which byte of a word is the first with a bit set."""
    return int64(trailing_zeros(marks)) >> 3


@helper
def is_space(at: int) -> bool:
    return (byte(at) == SPACE) | (byte(at) == TAB)


@helper
def skip_spaces(at: int) -> int:
    while is_space(at):
        at += 1
    return at


@helper
def read_digits(at: int) -> tuple[Any, int]:
    """Read digits, eight at a time, as a uint64. Stays at `at` if there are none or too many."""
    start, value = at, uint64(0)
    while True:
        digits = word(at) ^ uint64(0x3030303030303030)
        others = ((digits + uint64(0x7676767676767676)) | digits) & uint64(0x8080808080808080)
        count = 8
        if others:
            count = first_byte(others)
            if count == 0:
                return value, at
            digits <<= uint64(64 - 8 * count)
        # Join neighbours into pairs, then fours, then all eight.
        digits = (digits * uint64(10 << 8 | 1) >> uint64(8)) & uint64(0x00FF00FF00FF00FF)
        digits = (digits * uint64(100 << 16 | 1) >> uint64(16)) & uint64(0x0000FFFF0000FFFF)
        digits = digits * uint64(10000 << 32 | 1) >> uint64(32)
        at += count
        overflows = value > _LARGEST[count]
        value = value * _TENS[count] + digits
        if overflows | (value < digits):
            return value, start
        if count < 8:
            return value, at


@helper
def read_number(at: int) -> tuple[float, int]:
    """Read a decimal number. Gives NaN if there is none, or if float32 cannot hold it."""
    sign = -1.0 if byte(at) == MINUS else 1.0
    at += (byte(at) == MINUS) | (byte(at) == PLUS)
    start, point, mantissa, exponent = at, 0, 0, 0
    while True:
        digit = byte(at) - ZERO
        if 0 <= digit <= 9:
            if mantissa < 10**17:
                mantissa = mantissa * 10 + digit
                exponent -= point
            else:
                exponent += 1 - point
        elif byte(at) == POINT and not point:
            point = 1
        else:
            break
        at += 1
    if at - start == point:
        return math.nan, at
    if byte(at) | 0x20 == 0x65:  # e or E
        direction = -1 if byte(at + 1) == MINUS else 1
        at += 1 + ((byte(at + 1) == MINUS) | (byte(at + 1) == PLUS))
        start, power = at, 0
        while 0 <= byte(at) - ZERO <= 9:
            power = power * 10 + byte(at) - ZERO if power < 10**9 else power
            at += 1
        if at == start:
            return math.nan, at
        exponent += direction * power
    if exponent < 0:
        value = mantissa / _POWERS[-exponent if exponent > -308 else 308]
    else:
        value = mantissa * _POWERS[exponent if exponent < 308 else 308]
    # The largest float32 is usually written rounded up.
    return (sign * value if value < FLOAT32_MAX * (1 + 2**-26) else math.nan), at
