"""Where the tensors are in a .pdiparams file, whose layout is the same on Paddle 2.6 and 3."""

import math
import struct
from collections.abc import Iterator

import numpy as np

# The bytes of one element, by the type's number in Paddle's framework.proto.
_BYTES = {0: 1, 1: 2, 2: 4, 3: 8, 4: 2, 5: 4, 6: 8, 20: 1, 21: 1, 22: 2, 23: 8, 24: 16}


def tensor_spans(file: np.ndarray) -> Iterator[tuple[int, int]]:
    """The start and the end of each tensor's values among the bytes of `file`."""
    at = 0
    while at < len(file):
        # A version, the levels of sequence offsets (weights have none), a version, a message.
        _, _, _, size = struct.unpack_from("<IQIi", file.data, at)
        start = at + 20 + size
        kind, *shape = list(_varints(file[at + 20 : start].tobytes()))[1::2]  # each after a tag
        at = start + _BYTES[kind] * math.prod(shape)
        yield start, at


def _varints(message: bytes) -> Iterator[int]:
    value = shift = 0
    for byte in message:
        value, shift = value | (byte & 127) << shift, shift + 7
        if byte < 128:
            yield value
            value = shift = 0
