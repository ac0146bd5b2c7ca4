"""From float32 to bfloat16. A task is `block` values."""

from numpy import uint16

from fleettrain.cpu.kernels.compiler import compiled
from fleettrain.cpu.kernels.intrinsics import bits_of, floats, halves


@compiled
def narrow(
    task: int, thread: int, block: int, size: int, padded: int, values: int, results: int
) -> None:
    """Round to the nearest even, and add zeros up to `padded` values.

    oneDNN's reorder would generate new code for each size.
    """
    start = task * block
    value, result = floats(values, start), halves(results, start)
    count = max(0, min(block, size - start))
    for i in range(count):
        bits = bits_of(value[i])
        nearest = uint16((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        result[i] = nearest if value[i] == value[i] else uint16(0x7FC0)
    for i in range(count, min(block, padded - start)):
        result[i] = 0
