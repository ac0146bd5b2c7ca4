"""Instructions that numba has no word for."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic


def _pointer_to(kind: Any) -> Any:
    @intrinsic
    def pointer(_: Any, address: Any, start: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            first = builder.inttoptr(values[0], context.get_value_type(signature.return_type))
            return builder.gep(first, [values[1]])

        return types.CPointer(kind)(types.int64, types.int64), emit

    return pointer


#: `floats(address, start)[i]` is value `start + i`. Unlike an array it takes no negative index,
#: whose check would keep a loop from using vector instructions.
floats, integers = _pointer_to(types.float32), _pointer_to(types.int64)
#: The same for the bits of bfloat16 values.
halves = _pointer_to(types.uint16)


def _reinterpreting(source: Any, target: Any) -> Any:
    @intrinsic
    def reinterpret(_: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.bitcast(values[0], context.get_value_type(target))

        return target(source), emit

    return reinterpret


bits_of = _reinterpreting(types.float32, types.int32)
from_bits = _reinterpreting(types.int32, types.float32)


@intrinsic
def sqrt(_: Any, value: Any) -> Any:
    """`np.sqrt` calls the C library, one value at a time."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.call(builder.module.declare_intrinsic("llvm.sqrt", [values[0].type]), values)

    return types.float32(types.float32), emit


@intrinsic
def take_number(_: Any, counter: Any) -> Any:
    """Add one to the int64 at an address that threads share, and return what it was."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = values[0].type
        pointer = builder.inttoptr(values[0], word.as_pointer())
        return builder.atomic_rmw("add", pointer, word(1), "monotonic")

    return types.int64(types.int64), emit


@intrinsic
def call(_: Any, function: Any, arguments: Any) -> Any:
    """Call the C function at an address, with a tuple of arguments."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        each = [builder.extract_value(values[1], n) for n in range(len(arguments))]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in each])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), each)

    return types.void(types.int64, arguments), emit


def reader(layout: str) -> Any:
    """A function from an address to the tuple there. Of its 8-byte values, "d" become float32."""
    kinds = types.Tuple([types.float32 if code == "d" else types.int64 for code in layout])

    @intrinsic
    def read(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            word, found = values[0].type, []
            first = builder.inttoptr(values[0], word.as_pointer())
            for place, code in enumerate(layout):
                value = builder.load(builder.gep(first, [word(place)]))
                if code == "d":
                    value = builder.fptrunc(builder.bitcast(value, ir.DoubleType()), ir.FloatType())
                found.append(value)
            return context.make_tuple(builder, kinds, found)

        return kinds(types.int64), emit

    return read
