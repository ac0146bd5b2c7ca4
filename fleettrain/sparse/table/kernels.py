"""The compiled loops over ids and rows. None checks bounds, so their callers do."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import types

from fleettrain.sparse.table.intrinsics import AHEAD, copy, prefetch
from fleettrain.utils.jit import inline, jit


def _input(dtype: Any, dimensions: int) -> Any:
    # A read-only type takes writable arrays too, so one compiled version serves both.
    return types.Array(dtype, dimensions, "C", readonly=True)


INTS, MATRIX = _input(types.int64, 1), _input(types.float32, 2)
_INDEX = types.int32[::1]
INDEX_BYTES = 12  # for each key, at most
_MOVES = 1 << 12  # rows at a time, so that moving them takes little memory


def kernel(*arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Without the types of its arguments a kernel waits for a call, which suits a rare one."""
    return jit(*arguments, error_model="numpy", no_cfunc_wrapper=True)


@inline
def _mix(value: Any) -> Any:
    """SplitMix64's finaliser. Rows' first values depend on it, so it must not change."""
    x = np.uint64(value)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@inline
def _probe(index: np.ndarray, keys: np.ndarray, key: int) -> Any:
    """The place of `key` in an open-addressing index of positions in `keys`, or a free place."""
    mask = len(index) - 1
    place = np.int64(_mix(key)) & mask
    while index[place] >= 0 and keys[index[place]] != key:
        place = (place + 1) & mask
    return place


def new_index(keys: int) -> np.ndarray:
    """An empty index that `keys` keys fill to two thirds at most."""
    index = np.empty(1 << (keys * 3 // 2 + 1).bit_length(), np.int32)
    index.fill(-1)
    return index


def is_crowded(index: np.ndarray, keys: int) -> bool:
    """Whether `keys` keys need a larger index."""
    return keys * 3 > len(index) * 2


def index_of(keys: np.ndarray) -> np.ndarray:
    """An index of distinct keys."""
    link(index := new_index(len(keys)), keys, 0)
    return index


def compact(columns: Sequence[np.ndarray], keep: np.ndarray) -> int:
    """Move the last rows to keep into the places of the others. Returns how many are kept."""
    kept = int(np.count_nonzero(keep))
    holes, last = np.flatnonzero(~keep[:kept]), kept + np.flatnonzero(keep[kept:])
    for start in range(0, len(holes), _MOVES):
        for column in columns:
            column[holes[start : start + _MOVES]] = column[last[start : start + _MOVES]]
    return kept


@kernel(_INDEX, INTS, INTS)
def find(index: np.ndarray, keys: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """The position of each id in `keys`, or -1."""
    found = np.empty(len(ids), np.int64)
    # The first place is mostly right, and loads that wait on no branch overlap their cache misses.
    for i in range(len(ids)):
        found[i] = index[np.int64(_mix(ids[i])) & (len(index) - 1)]
    for i in range(len(ids)):
        prefetch(keys, found[min(i + AHEAD, len(ids) - 1)])
        if found[i] >= 0 and keys[found[i]] != ids[i]:
            found[i] = index[_probe(index, keys, ids[i])]
    return found


@kernel(_INDEX, INTS, types.int64)
def link(index: np.ndarray, keys: np.ndarray, start: int) -> None:
    """Add `keys[start:]` to the index."""
    for i in range(start, len(keys)):
        index[_probe(index, keys, keys[i])] = i


@kernel(_INDEX, INTS)
def _distinct(index: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    keys, inverse = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64)
    count = 0
    for i in range(len(ids)):
        place = _probe(index, keys, ids[i])
        if index[place] < 0:
            index[place] = count
            keys[count] = ids[i]
            count += 1
        inverse[i] = index[place]
    return keys[:count], inverse


def distinct(ids: np.ndarray, index: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Like `np.unique` with the inverse, but in order of appearance and without sorting.

    An `index` from `new_index(len(ids))` becomes that of the distinct ids.
    """
    return _distinct(new_index(len(ids)) if index is None else index, ids)


@kernel(INTS, types.int64)
def shard_of(ids: np.ndarray, shards: int) -> np.ndarray:
    owners = np.empty(len(ids), np.int64)
    for i in range(len(ids)):
        # The high bits, because a shard's index uses the low ones.
        owners[i] = ((_mix(ids[i]) >> np.uint64(32)) * np.uint64(shards)) >> np.uint64(32)
    return owners


@kernel(MATRIX, INTS, INTS, types.int64, types.float32)
def gather(
    weights: np.ndarray, rows: np.ndarray, ids: np.ndarray, seed: int, scale: float
) -> np.ndarray:
    """`weights[rows]`. A row of -1 gives its id's first value, uniform within `scale` of zero."""
    dim = weights.shape[1]
    out = np.empty((len(rows), dim), np.float32)
    for i in range(len(rows)):
        prefetch(weights, rows[min(i + AHEAD, len(rows) - 1)])
        if rows[i] >= 0:
            copy(out, i, 0, weights, rows[i], 0, dim)
        elif scale == 0:
            for j in range(dim):
                out[i, j] = 0
        else:
            start = _mix(_mix(seed) ^ np.uint64(ids[i]))
            for j in range(dim):
                bits = _mix(start + np.uint64(j + 1) * np.uint64(0x9E3779B97F4A7C15))
                out[i, j] = np.float32(np.int64(bits) >> 40) * np.float32(2.0**-23) * scale
    return out


@kernel(types.uint32[:, ::1], INTS, types.int64)
def touch(usage: np.ndarray, rows: np.ndarray, step: int) -> None:
    for row in rows:
        usage[row, 0] += 1
        usage[row, 1] = step


@kernel(MATRIX, INTS, INTS, types.int64)
def add_rows(source: np.ndarray, take: np.ndarray, put: np.ndarray, rows: int) -> np.ndarray:
    """Sum each `source[take[i]]` into row `put[i]`. Swapping `take` and `put` is its gradient."""
    out = np.zeros((rows, source.shape[1]), np.float32)
    for i in range(len(take)):
        target, row = out[put[i]], source[take[i]]
        for j in range(len(target)):
            target[j] += row[j]
    return out


@jit(MATRIX, fastmath={"reassoc"})
def squared_norm(values: np.ndarray) -> float:
    total, flat = 0.0, values.reshape(-1)
    for i in range(len(flat)):
        total += np.float64(flat[i]) ** 2
    return total


@kernel()
def checksum(ids: np.ndarray, weights: np.ndarray) -> np.uint64:
    """The sum of a hash of each row, so that their order does not count."""
    total, bits = np.uint64(0), weights.view(np.uint32)
    for i in range(len(ids)):
        row = _mix(ids[i]) + np.uint64(1)
        for value in bits[i]:
            row = (row ^ np.uint64(value)) * np.uint64(0x9E3779B97F4A7C15)
        total += _mix(row)
    return total


def merge(parts: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Sum gradients by id. Each part is distinct ids and one row for each."""
    if len(parts) == 1:
        return parts[0]
    ids, inverse = distinct(np.concatenate([ids for ids, _ in parts]))
    rows = np.concatenate([rows for _, rows in parts])
    return ids, add_rows(rows, np.arange(len(rows)), inverse, len(ids))
