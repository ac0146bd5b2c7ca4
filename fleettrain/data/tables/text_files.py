"""CSV and TSV."""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fleettrain.data.clicks.native import NEWLINE, kernel, memcpy
from fleettrain.data.files import BOM
from fleettrain.data.remote import Location
from fleettrain.data.tables import cells
from fleettrain.data.tables.file import Columns, fold
from fleettrain.data.tables.records import Dialect, RecordFile, find_rows
from fleettrain.errors import DataError

HEAD_BYTES = 1 << 18
_SEPARATORS = "\t,;|\x01"  # the last is Hive's
_TITLE_ROWS = 20
_TOTAL = re.compile(r"((grand )?totals?|sum|合计|总计):?", re.IGNORECASE)
_SUM = re.compile(r"[-+.,0-9eE\s]*")


class FieldCountError(DataError):
    """A row has more or fewer fields than the header."""


class Delimited(RecordFile):
    """CSV and its kin. Every field is text: `007` and `1e5` must not pass for numbers."""

    def __init__(
        self,
        path: Location,
        gzipped: bool,
        head: bytes,
        wanted: Sequence[str],
        columns: Sequence[str] | None,
        quoted: bool | None,
    ) -> None:
        self.path, self.gzipped = path, gzipped
        self.first_byte = len(BOM) * head.startswith(BOM)
        final, head = len(head) < HEAD_BYTES, head[self.first_byte :]
        starts = [_Start(head, final, separator, quoted) for separator in _SEPARATORS]
        start, row = _find_header(starts, wanted, columns)
        self.dialect = start.dialect
        header = [name.strip() for name in start.fields(row)]
        if columns is None or [*map(fold, header)] == [*map(fold, columns)]:
            self.first_byte += int(start.spans[row, 1]) if header else 0
            row += 1
        if columns is None and not header:
            raise DataError(
                f"{path}: the header has a quote left open, or is over 256 KiB. "
                "Close the quote, or pass quoted=False"
            )
        super().__init__(str(path), header if columns is None else columns)
        # Some programs end every row but the header with a separator.
        spare = start.fields(row)[len(self.header) :]
        self._width = len(self.header) + (spare == [""])

    def parse(self, text: np.ndarray, spans: np.ndarray, rows: np.ndarray) -> Columns:
        try:
            table = self._parse(text, spans)
        except pa.ArrowInvalid:
            row = cells.first_failure(len(spans), lambda a, b: self._parse(text, spans[a:b]))
            raise self._explain(int(rows[row]), text[slice(*spans[row])].tobytes()) from None
        [batch] = table.combine_chunks().to_batches()
        columns = dict(zip(dict.fromkeys(self.places.values()), batch.columns, strict=True))
        return {name: columns[place] for name, place in self.places.items()}

    def check_last(self, text: np.ndarray, spans: np.ndarray, row: int) -> None:
        """Refuse a spreadsheet's row of totals, which would pass for data."""
        record = text[slice(*spans[-1])].tobytes()
        title, *rest = (field.strip() for field in _split(record, self.dialect))
        sums = len(rest) > 1 and any(rest) and all(map(_SUM.fullmatch, rest))
        if sums and _TOTAL.fullmatch(title) and text.tobytes().count(title.encode()) == 1:
            raise self.error(row, None, f"{title!r} starts a row of totals. Remove that row.")

    def _parse(self, text: np.ndarray, spans: np.ndarray) -> pa.Table:
        joined = np.empty(len(text) + 1, np.uint8)
        joined = joined[: _join(text, spans, joined)]
        types = {str(place): pa.string() for place in self.places.values()}
        return pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(joined)),
            pyarrow.csv.ReadOptions(
                column_names=[*map(str, range(self._width))],
                use_threads=False,
                block_size=len(joined) + 16,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=chr(self.dialect.separator),
                quote_char=self.dialect.quoted and '"',
                newlines_in_values=True,
            ),
            pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types)),
        )

    def _explain(self, row: int, record: bytes) -> DataError:
        fields = _split(record, self.dialect)
        if len(fields) == self._width:
            bad = (name for name, place in self.places.items() if "\ufffd" in fields[place])
            return self.error(row, next(bad, None), "this is not UTF-8. Save the file as UTF-8.")
        separator = chr(self.dialect.separator)
        fix = f"Put quotes around values that hold {separator!r}."
        return FieldCountError(
            f"{self.where(row)}: expected {self._width} fields, but found {len(fields)} in "
            f"{record.decode(errors='replace')!r:.120}. "
            f"{fix if len(fields) > self._width else 'Complete or remove the row.'}",
        )


class _Start:
    """The first rows of a file, as they read with one separator."""

    def __init__(self, head: bytes, final: bool, separator: str, quoted: bool | None) -> None:
        first = head.lstrip().partition(b"\n")[0]
        spaced = first.count(f"{separator} ".encode()) == first.count(separator.encode()) > 0
        self.dialect = Dialect(ord(separator), quoted is not False, spaced)
        self._text = np.frombuffer(bytearray(head), np.uint8)
        self.spans, _, bad_quote = find_rows(self._text, self.dialect, final)
        if bad_quote and quoted is None and separator == "\t":  # most TSV has no quoting
            self.dialect = Dialect(ord(separator), False)
            self._text = np.frombuffer(bytearray(head), np.uint8)
            self.spans = find_rows(self._text, self.dialect, final).spans

    def fields(self, row: int) -> list[str]:
        if row >= len(self.spans):
            return []
        return _split(self._text[slice(*self.spans[row])].tobytes(), self.dialect)


def _find_header(
    starts: list[_Start], wanted: Sequence[str], columns: Sequence[str] | None
) -> tuple[_Start, int]:
    """The separator and the row that give the wanted names, below any title. Else the first row."""
    # Without any separator in the first row, there is one column, and commas need quotes.
    ranked = sorted(starts, key=lambda start: (-len(start.fields(0)), start is not starts[1]))
    if columns is not None:
        fitting = (start for start in ranked if len(start.fields(0)) == len(columns))
        return next(fitting, ranked[0]), 0
    for row in range(_TITLE_ROWS if wanted else 0):
        for start in sorted(ranked, key=lambda start: -len(start.fields(row))):
            if {*map(fold, wanted)} <= {*map(fold, start.fields(row))}:
                return start, row
    return ranked[0], 0


def _split(record: bytes, dialect: Dialect) -> list[str]:
    line, separator = record.decode(errors="replace").replace("\0", " "), chr(dialect.separator)
    if dialect.quoted:
        with suppress(csv.Error):  # a huge field, whose quotes are then left as they are
            return next(csv.reader([line], delimiter=separator))
    return line.split(separator)


@kernel
def _join(text: np.ndarray, spans: np.ndarray, out: np.ndarray) -> int:
    at = 0
    for row in range(len(spans)):
        length = spans[row, 1] - spans[row, 0]
        memcpy(np.int64(out.ctypes.data) + at, np.int64(text.ctypes.data) + spans[row, 0], length)
        out[at + length] = NEWLINE
        at += length + 1
    return at
