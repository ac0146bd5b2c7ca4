"""Loops that numba compiles and oneDNN's threads run, on float32 or bfloat16 memory.

numba's own threads would be a third pool that spins on the same cores. The work is cut into parts
by its shape alone, so a sum over the parts is the same whichever thread took which.

Example:
    @functools.cache
    def doubling(half):
        @kernel
        def double(job, part):
            values, length = job[0], job[1]
            for i in range(part * length, (part + 1) * length):
                store(values, i, half, np.float32(2) * load(values, i, half))
        return double

    run(doubling(False), rows, tensor, columns)
"""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from paddle import Tensor

from fleettrain.cpu import library
from fleettrain.utils.jit import jit

_I16, _I32, _I64, _FLOAT = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_JOB = types.CPointer(types.int64)


def _compile(function: Callable[..., None], *arguments: Any) -> Any:
    options = {"error_model": "numpy", "fastmath": {"contract"}, "no_cpython_wrapper": True}
    compiled = jit(_JOB, *arguments, uses=Path(__file__).parent, **options)(function)
    return types.CompileResultWAP(*compiled.overloads.values())  # which has a C address


def kernel(function: Callable[[Any, int], None]) -> Any:
    """Compile `function(job, part)` now, or load it. `job[i]` is the i-th argument of `run`."""
    return _compile(function, types.int64)


def run(compiled: Any, parts: int, *arguments: Tensor | int | None) -> None:
    """Call a `kernel` for each of `parts`. A tensor is passed as its address, and None as 0."""
    numbers = [a if type(a) is int else 0 if a is None else a.data_ptr() for a in arguments]  # type: ignore[union-attr]
    job = (ctypes.c_int64 * (len(numbers) + 3))(0, parts, compiled.address, *numbers)
    count = library.threads() if parts > 1 else 1
    library.engine_and_stream()  # by which a forked process knows that there were threads
    library.dll().GOMP_parallel(ctypes.c_void_p(_worker().address), job, count, 0)


@functools.cache
def _worker() -> Any:
    def work(job: Any) -> None:  # the next part, the number of parts, the kernel, its arguments
        part = _take(job)
        while part < job[1]:
            _call(job, part)
            part = _take(job)

    return _compile(work)


@intrinsic
def _take(_: Any, job: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], _I64(1), "monotonic")

    return types.int64(job), generate


@intrinsic
def _call(_: Any, job: Any, part: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [args[0].type, _I64]).as_pointer()
        function = builder.inttoptr(builder.load(builder.gep(args[0], [_I64(2)])), kind)
        builder.call(function, [builder.gep(args[0], [_I64(3)]), args[1]])

    return types.void(job, types.int64), generate


def _element(builder: Any, address: Any, index: Any, half: bool) -> Any:
    return builder.gep(builder.inttoptr(address, (_I16 if half else _FLOAT).as_pointer()), [index])


@intrinsic(prefer_literal=True)
def load(_: Any, address: Any, index: Any, half: Any) -> Any:
    """Element `index` at `address` as a float32. The constant `half` says that it is bfloat16."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        value = builder.load(_element(builder, args[0], args[1], half.literal_value))
        if not half.literal_value:
            return value
        return builder.bitcast(builder.shl(builder.zext(value, _I32), _I32(16)), _FLOAT)

    return types.float32(types.int64, types.int64, half), generate


@intrinsic(prefer_literal=True)
def store(_: Any, address: Any, index: Any, half: Any, value: Any) -> Any:
    """The reverse of `load`. It rounds to the nearest even bfloat16, and keeps NaN."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        value = args[3]
        if half.literal_value:
            bits = builder.bitcast(value, _I32)
            odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
            rounded = builder.lshr(builder.add(builder.add(bits, _I32(0x7FFF)), odd), _I32(16))
            is_nan = builder.fcmp_unordered("uno", value, value)
            value = builder.trunc(builder.select(is_nan, _I32(0x7FC0), rounded), _I16)
        builder.store(value, _element(builder, args[0], args[1], half.literal_value))

    return types.void(types.int64, types.int64, half, types.float32), generate
