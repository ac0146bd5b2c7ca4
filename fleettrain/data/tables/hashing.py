"""The id of a value in a column. docs/tabular.md specifies it, and saved models depend on it."""

import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa
from numba import int64, uint64

from fleettrain.data.clicks.native import (
    MINUS,
    POINT,
    SPACE,
    ZERO,
    byte,
    helper,
    kernel,
    word,
)
from fleettrain.data.tables import cells

_TRUE, _TITLE_TRUE, _UPPER_TRUE, _FALSE, _TITLE_FALSE, _UPPER_FALSE = (
    np.uint64(int.from_bytes(spelling, "little"))
    for spelling in (b"true", b"True", b"TRUE", b"false", b"False", b"FALSE")
)
_HIGH_BITS = np.uint64(0x8080808080808080)


class Hasher:
    """Gives the ids of the column called `name`."""

    def __init__(self, name: str) -> None:
        self._last = pa.nulls(0), np.empty(0, np.int64)  # a dictionary, and its ids
        self._seed = 0
        self._seed = int(self(pa.array([name]))[0])
        self.missing = int(self(pa.array([""]))[0])

    def __call__(self, column: pa.Array, out: np.ndarray | None = None) -> np.ndarray:
        """An int64 id for each value. Raises `BadCell`."""
        out = np.empty(len(column), np.int64) if out is None else out
        if (nulls := column.null_count) == len(out):
            out[:] = self.missing
            return out
        if isinstance(column, pa.StringArray | pa.LargeStringArray):
            self._texts(column, out)
        elif isinstance(column, pa.IntegerArray):
            self._integers(_filled(column), out)
        elif isinstance(column, pa.FloatingPointArray):
            self._floats(column, out)
        elif isinstance(column, pa.DictionaryArray):
            if not self._repeats(column, out):
                self(column.dictionary_decode(), out)
        else:
            if pa.types.is_temporal(column.type) and not pa.types.is_date(column.type):
                cause = "is a time, which formats spell differently. Store it as text or a number."
                cells.refuse(np.asarray(column.is_valid()), column, cause)
            self._texts(cells.text(column), out)
        if nulls:
            np.copyto(out, self.missing, where=np.asarray(column.is_null()))
        return out

    def _repeats(self, column: pa.DictionaryArray, out: np.ndarray) -> bool:
        """Hash each distinct value once, if that is less work."""
        values, (known, ids) = column.dictionary, self._last
        if not values.equals(known):
            if len(values) > 4 * len(column):
                return False
            try:
                ids = self(values)
            except cells.BadCell:  # the plain way knows the row
                return False
            self._last = values, ids
        return _look_up(ids, _constant(_filled(column.indices), np.int32), out)

    def _integers(self, values: np.ndarray, out: np.ndarray) -> None:
        signed = values.dtype != np.uint64
        _hash_integers(_constant(values, np.int64), signed, self._seed, out)

    def _floats(self, column: pa.Array, out: np.ndarray) -> None:
        values = column.to_numpy(zero_copy_only=False)
        cells.refuse(
            np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1),
            column,
            "is a float too large to be exact, so this id has lost digits. Store the column as "
            'text or integers: in pandas, dtype=str, or "Int64" where values are missing.',
        )
        whole = values == np.floor(values)
        self._integers(np.where(whole, values, 0), out)
        if not whole.all():
            out[~whole] = self(cells.text(pa.array(values[~whole])))

    def _texts(self, column: pa.Array, out: np.ndarray) -> None:
        if self._hash_bytes(column, out):
            # Beyond ASCII, one text has several spellings.
            distinct = cells.validated(column).dictionary_encode()
            values = distinct.dictionary.to_pylist()
            normal = [unicodedata.normalize("NFC", value) for value in values]
            if normal != values:
                self._hash_bytes(pa.array(normal, pa.large_string()).take(distinct.indices), out)

    def _hash_bytes(self, column: pa.Array, out: np.ndarray) -> bool:
        _, offsets, data = column.buffers()
        width = 4 if isinstance(column, pa.StringArray) else 8
        ends, address = offsets.address + column.offset * width, data.address if data else 0
        return _hash_texts(address, ends, width, self._seed, out)


def _filled(integers: pa.Array) -> np.ndarray:
    return (integers.fill_null(0) if integers.null_count else integers).to_numpy()


def _constant(values: np.ndarray, dtype: type) -> np.ndarray:
    """As pyarrow gives arrays, since a kernel is compiled anew for each kind."""
    values = np.ascontiguousarray(values, dtype)
    values.flags.writeable = False
    return values


@kernel
def _look_up(ids: np.ndarray, places: np.ndarray, out: np.ndarray) -> bool:
    for row in range(len(out)):
        if places[row] < 0 or places[row] >= len(ids):
            return False
        out[row] = ids[places[row]]
    return True


@helper
def _mix(x: Any) -> Any:
    """SplitMix64's finaliser."""
    x = (x ^ x >> uint64(30)) * uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> uint64(27)) * uint64(0x94D049BB133111EB)
    return x ^ x >> uint64(31)


@helper
def _integer_id(seed: Any, size: Any, negative: bool) -> int:
    return int64(_mix((_mix(seed) if negative else seed) + size) >> uint64(1))


@kernel
def _hash_integers(values: np.ndarray, signed: bool, seed: int, out: np.ndarray) -> None:
    for row in range(len(out)):
        value = uint64(values[row])
        negative = signed & (int64(value) < 0)
        out[row] = _integer_id(uint64(seed), uint64(0) - value if negative else value, negative)


@helper
def _word(at: int, end: int, limit: int) -> Any:
    """Up to eight bytes before `end`, padded with zeros. Memory from `limit` on is not ours."""
    if at + 8 <= limit:
        return word(at) & ~uint64(0) >> uint64(64 - 8 * (end - at if end - at < 8 else 8))
    value = uint64(0)
    for place in range(end - at):
        value |= uint64(byte(at + place)) << uint64(8 * place)
    return value


@helper
def _whole_number(at: int, end: int) -> tuple[bool, Any]:
    """Whether this is `0|[1-9][0-9]*`, then perhaps `.00`, and below 2**64; and its value."""
    start, value = at, uint64(0)
    while at < end and 0 <= byte(at) - ZERO <= 9:
        digit = uint64(byte(at) - ZERO)
        if value > (~uint64(0) - digit) // uint64(10):
            return False, value
        value = value * uint64(10) + digit
        at += 1
    if at == start or (byte(start) == ZERO and at > start + 1):
        return False, value
    if at + 1 < end and byte(at) == POINT:
        at += 1
        while at < end and byte(at) == ZERO:
            at += 1
    return at == end, value


@helper
def _bounds(ends: int, width: int, row: int) -> tuple[int, int]:
    first = int64(word(ends + width * row))
    return (
        (first & 0xFFFFFFFF, first >> 32)
        if width == 4
        else (first, int64(word(ends + 8 * row + 8)))
    )


@helper
def _start(seed: Any, length: int) -> Any:
    return _mix(seed + uint64(length + 1) * uint64(0x9E3779B97F4A7C15))


@helper
def _text_id(seed: Any, at: int, end: int, limit: int) -> tuple[int, Any]:
    """The id of any text, and all bits that its words have."""
    while at < end and byte(at) <= SPACE:
        at += 1
    while at < end and byte(end - 1) <= SPACE:
        end -= 1
    minus = at < end and byte(at) == MINUS
    whole, size = _whole_number(at + minus, end)
    if whole:
        return _integer_id(seed, size, minus and size > 0), uint64(0)
    state, bits = _start(seed, end - at), uint64(0)
    for place in range(at, end, 8):
        part = _word(place, end, limit)
        if end - at == 4 and (part == _TITLE_TRUE) | (part == _UPPER_TRUE):
            part = _TRUE
        elif end - at == 5 and (part == _TITLE_FALSE) | (part == _UPPER_FALSE):
            part = _FALSE
        state, bits = _mix(state ^ part), bits | part
    return int64(state >> uint64(1)), bits


@helper
def _outside(part: Any, low: int, high: int) -> Any:
    """The top bit of each byte that is not from `low` to `high`, and maybe of later ones."""
    ones = uint64(0x0101010101010101)
    return (
        (part + ones * uint64(0x7F - high)) | ~(part + ones * uint64(0x80 - low)) | part
    ) & _HIGH_BITS


@kernel
def _hash_texts(address: int, ends: int, width: int, column: int, out: np.ndarray) -> bool:
    """Hash an Arrow array, with offsets of `width` bytes. Returns whether any text is not ASCII."""
    seed, bits = uint64(column), uint64(0)
    limit = address + _bounds(ends, width, len(out) - 1)[1]
    eight = _start(seed, 8)
    for row in range(len(out)):
        at, end = _bounds(ends, width, row)
        at, end, length = address + at, address + end, end - at
        # Most values are short numbers, or tokens of eight letters and digits: one word each.
        if (uint64(length - 1) < uint64(8)) & (at + 8 <= limit):
            part, spare = word(at), uint64(64 - 8 * length)
            if _outside(part, ZERO, ZERO + 9) << spare == 0:
                if (length == 1) | (byte(at) != ZERO):
                    digits = part << spare & uint64(0x0F0F0F0F0F0F0F0F)  # joined two at a time
                    digits = digits * uint64(10 << 8 | 1) >> uint64(8) & uint64(0x00FF00FF00FF00FF)
                    digits = digits * uint64(100 << 16 | 1) >> uint64(16) & uint64(0xFFFF0000FFFF)
                    digits = digits * uint64(10000 << 32 | 1) >> uint64(32)
                    out[row] = _integer_id(seed, digits, False)
                    continue
            elif (length == 8) & (_outside(part, ZERO, 0x7E) == 0):
                out[row] = int64(_mix(eight ^ part) >> uint64(1))
                continue
        out[row], own = _text_id(seed, at, end, limit)
        bits |= own
    return bits & _HIGH_BITS != 0
