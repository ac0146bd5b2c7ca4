"""Two instructions that numba has no word for. Rows are short and scattered, so both matter."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

AHEAD = 12  # how many rows early to ask for one
_LINE = 64


def _address(context: Any, builder: Any, kind: Any, value: Any, row: Any) -> tuple[Any, Any]:
    """Where a row of an array starts, as a pointer to bytes, and its length in bytes."""
    array = context.make_array(kind)(context, builder, value)
    stride = builder.extract_value(array.strides, 0)
    start = builder.bitcast(array.data, cgutils.voidptr_t)
    return builder.gep(start, [builder.mul(row, stride)]), stride


@intrinsic
def prefetch(_: Any, array: Any, row: Any) -> Any:
    """Start loading the head of `array[row]`. A row outside the array does no harm."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        start, size = _address(context, builder, array, *values)
        word = cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [start.type, word, word, word])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [start.type], kind)
        for offset in (0, _LINE) if array.ndim > 1 else (0,):
            address = builder.gep(start, [size.type(offset)])
            builder.call(hint, [address, word(0), word(3), word(1)])

    return types.void(array, types.intp), emit


@intrinsic
def copy(_: Any, target: Any, row: Any, at: Any, source: Any, its: Any, start: Any, n: Any) -> Any:
    """`target[row, at : at + n] = source[its, start : start + n]`, for float32, as one memcpy."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        ends = []
        for kind, (array, line, column) in ((target, values[:3]), (source, values[3:6])):
            address, _ = _address(context, builder, kind, array, line)
            ends.append(builder.gep(address, [builder.mul(column, column.type(4))]))
        cgutils.raw_memcpy(builder, *ends, values[6], 4)

    size = types.intp
    return types.void(target, size, size, source, size, size, size), emit
