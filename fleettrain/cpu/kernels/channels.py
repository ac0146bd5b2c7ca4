"""Sixteen float32 channels as one value in a numba kernel.

Left to itself, the compiler gives up on a loop that writes where it reads, and takes longer.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 16
_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_WORDS, _HALVES = ir.VectorType(ir.IntType(32), WIDTH), ir.VectorType(ir.IntType(16), WIDTH)
_ZEROS, _QUIET = _FLOATS([0.0] * WIDTH), _WORDS([0x7FC0] * WIDTH)  # a bfloat16 NaN


class _Vector(types.Type):
    pass


_VECTOR = _Vector("channels")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _define(operation: Any, instruction: str) -> None:
    type_callable(operation)(lambda _: lambda a, b: _VECTOR if a == b == _VECTOR else None)
    lower_builtin(operation, _Vector, _Vector)(
        lambda _, builder, __, args: getattr(builder, instruction)(*args, flags=["contract"])
    )


for _names in [("add", "fadd"), ("iadd", "fadd"), ("sub", "fsub"), ("mul", "fmul")]:
    _define(getattr(operator, _names[0]), _names[1])


def _words(value: int) -> Any:
    return _WORDS([value] * WIDTH)


def _at(builder: Any, args: Any, kind: Any) -> Any:
    address, index = args[:2]
    start = builder.inttoptr(address, kind.element.as_pointer())
    return builder.bitcast(builder.gep(start, [index]), kind.as_pointer())


@intrinsic
def zeros(_: Any) -> Any:
    """A vector of zeros."""
    return _VECTOR(), lambda *_: _ZEROS


@intrinsic
def spread(_: Any, address: Any, index: Any) -> Any:
    """The float32 number `index` at `address`, in every channel."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        start = builder.inttoptr(args[0], _FLOATS.element.as_pointer())
        value = builder.load(builder.gep(start, [args[1]]))
        first = builder.insert_element(_ZEROS, value, ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, _words(0))

    return _VECTOR(types.int64, types.int64), generate


@intrinsic
def load(_: Any, address: Any, index: Any, half: Any) -> Any:
    """The elements from `index` on at `address`, which are bfloat16 if `half` is not zero."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        result = cgutils.alloca_once(builder, _FLOATS)
        with builder.if_else(cgutils.is_true(builder, args[2])) as (narrow, wide):
            with narrow:
                bits = builder.zext(builder.load(_at(builder, args, _HALVES), align=2), _WORDS)
                builder.store(builder.bitcast(builder.shl(bits, _words(16)), _FLOATS), result)
            with wide:
                builder.store(builder.load(_at(builder, args, _FLOATS), align=4), result)
        return builder.load(result)

    return _VECTOR(types.int64, types.int64, types.int64), generate


@intrinsic
def store(_: Any, address: Any, index: Any, half: Any, value: Any) -> Any:
    """The reverse of `load`. It rounds to the nearest even bfloat16, and keeps NaN."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        with builder.if_else(cgutils.is_true(builder, args[2])) as (narrow, wide):
            with narrow:
                bits = builder.bitcast(args[3], _WORDS)
                odd = builder.and_(builder.lshr(bits, _words(16)), _words(1))
                near = builder.lshr(builder.add(builder.add(bits, _words(0x7FFF)), odd), _words(16))
                near = builder.select(builder.fcmp_unordered("uno", *[args[3]] * 2), _QUIET, near)
                builder.store(builder.trunc(near, _HALVES), _at(builder, args, _HALVES), 2)
            with wide:
                builder.store(args[3], _at(builder, args, _FLOATS), 4)

    return types.void(types.int64, types.int64, types.int64, _VECTOR), generate


@intrinsic
def where_positive(_: Any, test: Any, value: Any) -> Any:
    """`value` where `test` is above zero or NaN, and zero elsewhere."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_unordered(">", args[0], _ZEROS), args[1], _ZEROS)

    return _VECTOR(_VECTOR, _VECTOR), generate
