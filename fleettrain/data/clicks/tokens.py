"""The ids of Criteo's tokens. Serving needs them too, so nothing here imports Paddle."""

import numpy as np
from numba import int64, uint64

from fleettrain.data.clicks.native import helper, kernel


@helper
def token_id(column: int, token: int, width: int) -> int:
    """`token` is -1 if missing. Each step is one-to-one on 63 bits, so no two ids collide."""
    mask = uint64(2**63 - 1)
    mixed = uint64(((column + 1) << 33) + token + 1) * uint64(0x9E3779B97F4A7C15) & mask
    mixed = (mixed ^ mixed >> uint64(31)) * uint64(0xBF58476D1CE4E5B9) & mask
    mixed ^= mixed >> uint64(29)
    if width == 0:
        return int64(mixed)
    return column * width + (0 if token < 0 else 1 + int64(mixed % uint64(width - 1)))


def token_ids(tokens: np.ndarray, buckets: int | None) -> np.ndarray:
    """The ids of `tokens`, which are int64 [rows, columns]."""
    ids = np.empty_like(tokens)
    _token_ids(tokens, (buckets or 0) // tokens.shape[1], ids)
    return ids


@kernel
def _token_ids(tokens: np.ndarray, width: int, ids: np.ndarray) -> None:
    for row in range(len(tokens)):
        for column in range(tokens.shape[1]):
            ids[row, column] = token_id(column, tokens[row, column], width)
