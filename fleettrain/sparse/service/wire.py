"""Messages between workers and servers: a JSON header, then raw arrays.

Unlike `tree.pack`, this copies an array once to send it and never to receive it, and leaves the
walk over many small operations to `json`. So tuples arrive as lists.
"""

import json
import math
from typing import Any

import numpy as np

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
    body: list[Any] = []

    def describe(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            raise TypeError(f"cannot send a {type(value).__name__}")
        body.extend([np.ascontiguousarray(value), bytes(-value.nbytes % _ALIGNMENT)])
        return {"$array": [value.dtype.str, value.shape]}

    header = json.dumps(tree, default=describe, check_circular=False).encode()
    start = [len(header).to_bytes(8, "little"), header, bytes(-len(header) % _ALIGNMENT)]
    check_size(8 + len(header) + sum([array.nbytes + _ALIGNMENT for array in body[::2]]))
    message = b"".join(start + body)
    body.clear()
    return message


def decode(message: bytes) -> Any:
    """Undo `encode`. The arrays are read-only views of `message`."""
    length = int.from_bytes(message[:8], "little")
    if length > _MAX_HEADER_BYTES:
        raise BadMessage(f"a message's header is over the limit of {_MAX_HEADER_BYTES:,} bytes")
    end = 8 + length

    def next_array(node: dict[str, Any]) -> Any:
        nonlocal end
        if "$array" not in node:
            return node
        dtype, shape = node["$array"]
        if len(shape) > 2 or not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError("an array has an impossible shape")
        start = end + -end % _ALIGNMENT
        array = np.frombuffer(message, _DTYPES[dtype], math.prod(shape), start)
        end = start + array.nbytes
        return array.reshape(shape)

    try:
        tree = json.loads(message[8:end], object_hook=next_array)
        if end + -end % _ALIGNMENT != len(message):
            raise ValueError("its length differs from what the header says")
        return tree
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise BadMessage(f"a message is malformed ({error!r:.200})") from None
