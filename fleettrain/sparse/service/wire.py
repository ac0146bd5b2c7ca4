"""Messages between workers and servers: a JSON header, then raw arrays.

Unlike `tree.pack`, this copies an array once to send it and never to receive it.
"""

import json
import math
from typing import Any

import numpy as np

from fleettrain.utils import tree as trees

Operation = tuple[Any, ...]  # the name of one of `operations.ALLOWED`, then its arguments
MAX_MESSAGE_BYTES = 256 << 20
_MAX_HEADER_BYTES = 1 << 20
_DTYPES = {name: np.dtype(name) for name in ("<i8", "<u4", "<f4", "<f8", "|b1")}
_ALIGNMENT = 8


class BadMessage(ValueError):
    """A message is malformed or too large."""


def check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise BadMessage(
            f"a message of {size:,} bytes is over the limit of {MAX_MESSAGE_BYTES:,}: "
            "use more servers or smaller batches"
        )


def encode(tree: Any) -> bytes:
    structure, arrays = trees.split(tree)
    layout = [[name, array.dtype.str, array.shape] for name, array in arrays.items()]
    header = json.dumps([structure, layout]).encode()
    pieces: list[Any] = [
        len(header).to_bytes(8, "little"),
        header,
        bytes(-len(header) % _ALIGNMENT),
    ]
    for array in arrays.values():
        pieces += [array.reshape(-1).view(np.uint8).data, bytes(-array.nbytes % _ALIGNMENT)]
    arrays.clear()
    check_size(sum(map(len, pieces)))
    return b"".join(pieces)


def decode(message: bytes) -> Any:
    """Undo `encode`. The arrays are read-only views of `message`."""
    length = int.from_bytes(message[:8], "little")
    if length > _MAX_HEADER_BYTES:
        raise BadMessage(f"a message's header is over the limit of {_MAX_HEADER_BYTES:,} bytes")
    try:
        structure, layout = json.loads(message[8 : 8 + length])
        arrays, end = {}, 8 + length
        for name, dtype, shape in layout:
            if len(shape) > 2 or not all(type(size) is int and size >= 0 for size in shape):
                raise ValueError("an array has an impossible shape")
            start = end + -end % _ALIGNMENT
            array = np.frombuffer(message, _DTYPES[dtype], math.prod(shape), start)
            arrays[name], end = array.reshape(shape), start + array.nbytes
        if end + -end % _ALIGNMENT != len(message):
            raise ValueError("its length differs from what the header says")
        return trees.join(structure, arrays)
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise BadMessage(f"a message is malformed ({error!r:.200})") from None
