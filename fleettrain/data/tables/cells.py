"""The values of a column as text, numbers or lists, whatever type they are stored in."""

import ast
import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MAX_LIST_ITEMS = 100_000
#: What pyarrow raises for a value that Python cannot hold, such as the year 10000.
UNREADABLE = (pa.ArrowException, ValueError, OverflowError, LookupError)
_MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"]
# A quote that is left open takes the rest, or each later one would be followed to the end again.
_QUOTED = r"""(?s:'[^'\\]*(?:\\.[^'\\]*)*'?|"[^"\\]*(?:\\.[^"\\]*)*"?)"""
_ITEM = re.compile(rf"{_QUOTED}|[^\s,][^,]*")
_NUMBERS = re.compile(r"[-+0-9.e\s]*")
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")


class BadCell(Exception):
    """A value cannot be read. Whoever catches this knows the file and the column."""

    def __init__(self, row: int | np.integer, cause: str) -> None:
        self.row, self.cause = int(row), cause


def refuse(bad: np.ndarray, column: pa.Array, cause: str) -> None:
    """Raise for the first row that `bad` marks, quoting its value before `cause`."""
    if bad.any():
        row = int(bad.argmax())
        raise BadCell(row, f"{_shown(column, row)} {cause}")


def _shown(column: pa.Array, row: int) -> str:
    try:
        return f"{column[row].as_py()!r:.80}"
    except UNREADABLE:
        return f"a value of the type {column.type!s:.80}"


def first_failure(count: int, attempt: Callable[[int, int], object]) -> int:
    """The first row at which `attempt(start, stop)` fails, as pyarrow does not say which."""
    low, high = 0, count
    while high - low > 1:
        middle = (low + high) // 2
        try:
            attempt(low, middle)
            low = middle
        except UNREADABLE:
            high = middle
    return low


def from_python(values: Any) -> pa.Array:
    """A column of Python, numpy or pandas values. Mixed types and huge integers become text."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return whole(values)
    plain = isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object)
    # pyarrow would turn a bool among numbers into a number, and text among lists into letters.
    if not plain or len(set(map(type, values)) - {type(None)}) <= 1:
        try:
            return whole(pa.array(values, from_pandas=True))
        except (pa.ArrowException, OverflowError, TypeError, ValueError):
            pass
    return pa.array([_spell(value) for value in values], pa.large_string())


def _spell(value: Any) -> str | None:
    if isinstance(value, list | tuple | np.ndarray):
        return json.dumps([_spell(item) or "" for item in value])
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, float | np.floating) and math.isnan(value):
        return None
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return text.encode(errors="replace").decode()  # JSON can hold half a surrogate pair


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def decoded(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if isinstance(column, pa.DictionaryArray) else column


def text(column: pa.Array) -> pa.Array:
    """The column as strings, with "" for a missing value. Floats are spelt as Python does."""
    column = decoded(column)
    if pa.types.is_nested(column.type):
        refuse(
            np.asarray(column.is_valid()), column, "is not a single value. Give a list to lists=."
        )
        column = pa.nulls(len(column))
    if pa.types.is_floating(column.type):
        values, places = np.unique(column.to_numpy(zero_copy_only=False), return_inverse=True)
        column = pa.array(np.where(np.isnan(values), "", values.astype(str))).take(places)
    if not is_text(column.type):
        column = _cast(column, pa.large_string(), column, "is not UTF-8 text. Store it as that.")
    return column.fill_null("") if column.null_count else column


def validated(column: pa.Array) -> pa.Array:
    """`text`, checked to be UTF-8, which Parquet's reader takes on trust."""
    raw = text(column).cast(pa.large_binary())
    return _cast(raw, pa.large_string(), raw, "is not UTF-8 text. Store it as that.")


def numbers(column: pa.Array, decimal: str = ".") -> np.ndarray:
    """The column as float64, with NaN for a missing value. True is 1, and false is 0."""
    column = decoded(column)
    if pa.types.is_temporal(column.type):
        refuse(np.asarray(column.is_valid()), column, "is a time. Convert it to a number.")
    if pa.types.is_primitive(column.type) and not pa.types.is_temporal(column.type):
        return column.to_numpy(zero_copy_only=False).astype(np.float64)
    mark = decimal if is_text(column.type) else "."
    written = cleaned = text(column)
    if mark == ".":
        # A cast that fails is slow, so the usual cause, an empty cell, is ruled out first.
        lengths = pc.binary_length(written)
        full = lengths.to_numpy().all()
        filled = written if full else pc.if_else(lengths.cast(pa.bool_()), written, None)
        try:
            return filled.cast(pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            pass
    else:
        points = np.asarray(pc.match_substring(written, "."))
        refuse(points, written, f"has a point, but decimal={decimal!r}. Use one mark throughout.")
        cleaned = pc.replace_substring(written, decimal, ".")
    cleaned = pc.utf8_lower(pc.utf8_trim_whitespace(validated(cleaned)))
    cleaned = pc.if_else(pc.is_in(cleaned, pa.array(_MISSING)), None, cleaned)
    for word, digit in (("false", "0"), ("true", "1")):
        cleaned = pc.if_else(pc.equal(cleaned, word), digit, cleaned)
    cause = "is not a number. Write plain digits, with no unit or thousands separator"
    return _cast(cleaned, pa.float64(), written, cause).to_numpy(zero_copy_only=False)


def _cast(column: pa.Array, kind: pa.DataType, written: pa.Array, cause: str) -> pa.Array:
    try:
        return column.cast(kind)
    except pa.ArrowNotImplementedError:
        raise BadCell(
            0, f"values of type {column.type} cannot be read. Store the column as numbers or text"
        ) from None
    except pa.ArrowInvalid:
        row = first_failure(len(column), lambda start, stop: column[start:stop].cast(kind))
        raise BadCell(row, f"{_shown(written, row)} {cause}") from None


def lists(column: pa.Array, separator: str | None) -> tuple[pa.Array, np.ndarray]:
    """The items of all rows end to end, and how many each row has.

    Text in square brackets is a list as JSON, Python or numpy prints it. Other text is split at
    `separator`, or with None at white space.
    """
    column = decoded(column)
    if not is_list(column.type):
        if not is_text(column.type) and pa.types.is_primitive(column.type):
            return column, np.ones(len(column), np.int64)
        cells = pc.ascii_trim_whitespace(text(column))
        if pc.any(pc.starts_with(cells, "[")).as_py():
            cells = validated(cells)
            rows = [_items(row, cell, separator) for row, cell in enumerate(cells.to_pylist())]
            column = pa.array(rows, pa.large_list(pa.large_string()))
        else:
            cells = pc.if_else(pc.equal(cells, ""), None, cells)
            split = pc.split_pattern if separator else pc.ascii_split_whitespace
            column = split(cells, separator) if separator else split(cells)
    lengths = pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)
    if len(lengths) and lengths.max() > MAX_LIST_ITEMS:
        cause = f"{lengths.max():,} items are more than the limit of {MAX_LIST_ITEMS:,}"
        raise BadCell(lengths.argmax(), f"{cause}. Cut the list")
    return column.flatten(), lengths


def _items(row: int, cell: str, separator: str | None) -> Sequence[str]:
    if not (cell.startswith("[") and cell.endswith("]")):
        return cell.split(separator) if cell else []
    inside = _NUMPY_SCALAR.sub(r"\1", cell[1:-1])
    if "..." in re.sub(_QUOTED, "", inside).split():
        raise BadCell(row, "numpy left out items when it printed this list. Save it as Parquet.")
    if _NUMBERS.fullmatch(inside):
        return [item.removesuffix(".") for item in inside.split()]
    try:
        return [_unquote(item.strip()) for item in _ITEM.findall(inside)]
    except (ValueError, SyntaxError):
        raise BadCell(
            row, f"{cell!r:.80} is not a list of values. Write it as a JSON list"
        ) from None


def _unquote(item: str) -> str:
    if item[:1] in ("'", '"'):
        value = json.loads(item) if item[0] == '"' else ast.literal_eval(item)
        return _spell(value) or ""
    if item.startswith(("[", "{")):
        raise ValueError
    return "" if item in ("None", "null", "nan", "NaN") else item
