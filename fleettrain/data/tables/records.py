"""Finding the rows of a text file, quoted line breaks and all, without parsing their fields."""

import gzip
from abc import abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from fleettrain.data.clicks.native import NEWLINE, QUOTE, RETURN, SPACE, TAB, helper, kernel, memchr
from fleettrain.data.files import MAX_LINE_BYTES
from fleettrain.data.remote import Location, size_of
from fleettrain.data.tables.file import Columns, Piece, Segment, TableFile, opened
from fleettrain.errors import DataError

_GZIP_RATIO = 3  # it only balances gzipped files against plain ones


class Dialect(NamedTuple):
    separator: int
    quoted: bool
    spaced: bool = False  # whether spaces may come before an opening quote


class Found(NamedTuple):
    spans: np.ndarray  # [rows, 2]: where each row that is not blank starts and ends
    used: int  # where the first row starts that is unfinished or wrong
    bad_quote: bool


def find_rows(text: np.ndarray, dialect: Dialect, final: bool) -> Found:
    """The rows of `text`, which starts with one. Unless `final`, its last may be unfinished."""
    spans = np.empty((len(text) // 2 + 1, 2), np.int64)  # pages never written cost nothing
    count, used, bad_quote = _find_rows(text, *dialect, final, spans)
    return Found(spans[:count].copy(), used, bad_quote)


@contextmanager
def unpacked(path: Location, gzipped: bool, ahead: int = 4 << 20) -> Iterator[Any]:
    """A file's text, to read from the start."""
    with opened(path, ahead) as stream:
        yield gzip.GzipFile(fileobj=stream) if gzipped else stream


class RecordFile(TableFile):
    """Text with a row on each line. A plain file is scanned once, and then read in any order."""

    path: Location
    gzipped: bool
    dialect: Dialect
    first_byte: int  # of the first row

    @abstractmethod
    def parse(self, text: np.ndarray, spans: np.ndarray, rows: np.ndarray) -> Columns:
        """Decode the rows at `spans`, which have the numbers `rows` in the file."""

    def check_last(self, text: np.ndarray, spans: np.ndarray, row: int) -> None:
        """Called with the file's last rows, of which the very last has the number `row`."""

    def pieces(self) -> list[Piece]:
        return [] if self.gzipped else self._index

    def segments(self) -> list[Segment]:
        if not self.gzipped:
            return []
        return [Segment(size_of(self.path) * _GZIP_RATIO, self.start())]

    def count(self) -> int | None:
        return None if self.gzipped else sum(piece.rows for piece in self._index)

    def start(self, most: int | None = None) -> Generator[Piece, None, None]:
        with closing(self._blocks()) as blocks:
            for _, first, text, spans in blocks:
                load = partial(self._pick, text, spans, first)
                yield Piece(self, first, len(spans), len(text), load)

    def where(self, row: int) -> str:
        with closing(self._blocks()) as blocks:
            for offset, first, _, spans in blocks:
                if row < first + len(spans):
                    line = self._line(offset + int(spans[row - first, 0]))
                    return f"{super().where(row)} (line {line})"
        return super().where(row)

    @cached_property
    def _index(self) -> list[Piece]:
        pieces = []
        for offset, first, text, spans in self._blocks():
            load = partial(self._reread, offset, len(text), first, len(spans))
            pieces.append(Piece(self, first, len(spans), len(text), load))
        return pieces

    def _blocks(self) -> Generator[tuple[int, int, np.ndarray, np.ndarray], None, None]:
        """Whole rows at a time: their offset, the first one's number, their text and spans."""
        offset, first, rest, final = self.first_byte, 0, np.empty(0, np.uint8), False
        with unpacked(self.path, self.gzipped) as stream:
            stream.seek(offset)
            while not final:
                more = stream.read(max(self.piece_bytes, len(rest)))
                text, final = np.concatenate([rest, np.frombuffer(more, np.uint8)]), not more
                spans, used, bad_quote = find_rows(text, self.dialect, final)
                if len(spans):
                    last = text[:used], spans
                    yield offset, first, *last
                offset, first, rest = offset + used, first + len(spans), text[used:]
                if bad_quote or len(rest) > MAX_LINE_BYTES:
                    cause = _cause(bad_quote, self.dialect.quoted and QUOTE in rest)
                    where = f"{self.name}, row {first + 1} (line {self._line(offset)})"
                    raise DataError(f"{where}: {cause}")
        if first:
            self.check_last(*last, first - 1)

    def _reread(
        self, offset: int, size: int, first: int, count: int, rows: np.ndarray | None
    ) -> Columns:
        with opened(self.path) as stream:
            stream.seek(offset)
            text = np.frombuffer(bytearray(stream.read(size)), np.uint8)
        spans = find_rows(text, self.dialect, True).spans
        if (len(text), len(spans)) != (size, count):
            raise DataError(f"{self.name} has changed since it was first read. Make a new reader.")
        return self._pick(text, spans, first, rows)

    def _pick(
        self, text: np.ndarray, spans: np.ndarray, first: int, rows: np.ndarray | None
    ) -> Columns:
        if rows is None:
            return self.parse(text, spans, np.arange(first, first + len(spans)))
        return self.parse(text, spans[rows], first + rows)

    def _line(self, offset: int) -> int:
        feeds = returns = 0
        with unpacked(self.path, self.gzipped) as stream:
            while offset and (text := stream.read(min(offset, 1 << 20))):
                feeds, returns = feeds + text.count(b"\n"), returns + text.count(b"\r")
                offset -= len(text)
        return (feeds or returns) + 1


def _cause(bad_quote: bool, has_quote: bool) -> str:
    quotes = 'Write a quote within quotes as "", or pass quoted=False if quotes are plain text.'
    if bad_quote:
        return f"a field starts with a quote, but does not end with one. {quotes}"
    long = f"the row is longer than the limit of {MAX_LINE_BYTES >> 20} MiB."
    return f"{long} Is a quote left open? {quotes}" if has_quote else f"{long} Shorten it."


@helper
def _find(text: np.ndarray, value: int, start: int) -> int:
    """The place of the next such byte, or the length of the text."""
    address = np.int64(text.ctypes.data)
    found = memchr(address + start, value, len(text) - start)
    return found - address if found else len(text)


@kernel
def _find_rows(
    text: np.ndarray, separator: int, quoted: bool, spaced: bool, final: bool, spans: np.ndarray
) -> tuple[int, int, bool]:
    size, count, start = len(text), 0, 0
    feed, back, quote = -1, -1, -1 if quoted else size  # the next of each, sought once passed
    while start < size:
        at = start
        while True:
            feed = _find(text, NEWLINE, at) if feed < at else feed
            back = _find(text, RETURN, at) if back < at else back
            quote = _find(text, QUOTE, at) if quote < at else quote
            end = feed if feed < back else back
            if quote >= end:
                break
            field, at = quote, quote + 1
            while spaced and field > start and text[field - 1] == SPACE:
                field -= 1
            if field > start and text[field - 1] != separator:
                continue  # within a field, a quote is plain text
            text[quote] = SPACE
            text[field] = QUOTE  # pyarrow sees a quote only at the very start of a field
            at = _find(text, QUOTE, at)
            while at + 1 < size and text[at + 1] == QUOTE:
                at = _find(text, QUOTE, at + 2)
            if at == size:
                return count, start, final
            at += 1
            while at < size and text[at] == SPACE:
                at += 1
            if at < size and text[at] != separator and text[at] != NEWLINE and text[at] != RETURN:
                return count, start, True
        if end == size and not final:
            return count, start, False
        at = start
        while at < end and (text[at] == separator or text[at] == SPACE or text[at] == TAB):
            at += 1
        if at < end:
            spans[count, 0] = start
            spans[count, 1] = end
            count += 1
        start = end + 1
    return count, size, False
