"""The safetensors layout, without copies.

The library copies every array while it holds the GIL, which would stop training for the length of a
background write, and double the memory that a load needs.
"""

import json

import numpy as np

from fleettrain.utils.tree import Arrays

CHUNK_BYTES = 16 << 20
_TYPES = {"BOOL": np.dtype(bool), "C64": np.dtype("<c8")} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in {"i": (1, 2, 4, 8), "u": (1, 2, 4, 8), "f": (2, 4, 8)}.items()
    for size in sizes
}
_CODES = {dtype: code for code, dtype in _TYPES.items()}


def encode(arrays: Arrays) -> list[memoryview]:
    """The chunks of a file, as views of the arrays."""
    header, views, offset = {}, [], 0
    # Wider types first, so that every array is aligned.
    for name, array in sorted(arrays.items(), key=lambda item: -item[1].itemsize):
        dtype = array.dtype.newbyteorder("<")
        if dtype not in _CODES or name == "__metadata__":
            raise TypeError(f"safetensors cannot hold the {array.dtype} array {name!r}")
        span = [offset, offset := offset + array.nbytes]
        header[name] = {"dtype": _CODES[dtype], "shape": array.shape, "data_offsets": span}
        views.append(array.astype(dtype, copy=False).reshape(-1).view(np.uint8).data)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    pieces = (v[at : at + CHUNK_BYTES] for v in views for at in range(0, len(v), CHUNK_BYTES))
    return [memoryview(len(text).to_bytes(8, "little") + text), *pieces]


def decode(data: np.ndarray) -> Arrays:
    """The arrays of a file, as views of its bytes."""
    end = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header, body = dict(json.loads(data[8:end].tobytes())), data[end:]
    return {
        name: body[slice(*entry["data_offsets"])]
        .view(_TYPES[entry["dtype"]])
        .reshape(entry["shape"])
        for name, entry in header.items()
        if name != "__metadata__"
    }
