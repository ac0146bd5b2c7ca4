"""A table of named columns, from any of the formats."""

import os
import re
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import accumulate, islice
from typing import Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from fleettrain.data.digests import files_signature, spread
from fleettrain.data.files import BLANK, BOM, Paths, find_files
from fleettrain.data.remote import Location, RemoteFile
from fleettrain.data.tables import cells
from fleettrain.data.tables.file import Piece, TableFile, opened
from fleettrain.data.tables.json_lines import JsonLines
from fleettrain.data.tables.records import unpacked
from fleettrain.data.tables.text_files import HEAD_BYTES, Delimited
from fleettrain.data.tables.typed_files import InMemory, Parquet
from fleettrain.errors import ConfigError, DataError

T = TypeVar("T")
_COMPARED_ROWS = 4096


class Frame(Protocol):
    """A pandas or Polars DataFrame, or a pyarrow Table."""

    @property
    def columns(self) -> Any: ...


TableSource = Paths | Frame | Mapping[str, Any] | Sequence[Mapping[str, Any]]


class TableFiles:
    """Some columns of one or more files, each of which may order them as it likes.

    Args:
        source: a file, folder, glob, fsspec URL or list of those; or a table in memory.
        wanted: the columns to read.
        carried: further ones, which do not change how the rows are cut into pieces.
        columns: the names of all columns, for text without a header.
        quoted: False if quotes in CSV are plain text. Left out, the start of a TSV file tells.
        piece_bytes: about how much is decoded at a time.
        headerless: what an error tells the user to do if text has no header.
    """

    def __init__(
        self,
        source: TableSource,
        wanted: Sequence[str],
        *,
        carried: Sequence[str] = (),
        columns: Sequence[str] | None = None,
        quoted: bool | None = None,
        piece_bytes: int = 1 << 20,
        headerless: str = "name the columns with columns=[...]",
    ) -> None:
        self.wanted = list(dict.fromkeys([*wanted, *carried]))
        if isinstance(columns, str) or not all(isinstance(name, str) for name in self.wanted):
            raise ConfigError("Give columns by their names, as strings; columns= takes a list.")
        self.paths = locate(source)
        self.files: list[Any]
        if self.paths:
            read = partial(_open, wanted=self.wanted, columns=columns, quoted=quoted)
            with ThreadPoolExecutor(8) as pool:  # each remote file costs a few round trips
                self.files = [file for file in pool.map(read, self.paths) if file]
        else:
            self.files = [InMemory(source)]
        if not self.files:
            raise self.no_rows()
        for file in self.files:
            file.piece_bytes, file.sized = piece_bytes, wanted
            if isinstance(file, Delimited) and columns is None:
                file.hint = f" If the first row is no header, {headerless}."
            file.select(self.wanted)

    def __str__(self) -> str:
        others = f" and {len(self.paths) - 1} more" if len(self.paths) > 1 else ""
        return f"{self.paths[0] if self.paths else self.files[0].name}{others}"

    def no_rows(self) -> DataError:
        return DataError(
            f"{self}: no rows. "
            "Check that the source is the right one, and has rows below its header"
        )

    def count(self) -> int | None:
        if any(getattr(file, "gzipped", False) for file in self.files):
            return None
        return sum(file.count() for file in self.files)

    def read(self) -> "Records":
        """All rows."""
        return self._rows(piece for file in self.files for piece in file.start())

    def head(self, count: int) -> "Records":
        """The first `count` rows, without reading the rest."""

        def pieces() -> Iterator[Piece]:
            left = count
            for file in self.files:
                with closing(file.start(left)) as found:
                    for piece in found:
                        yield piece._replace(rows=min(piece.rows, left))
                        if (left := left - piece.rows) <= 0:
                            return

        return self._rows(pieces())

    def fingerprint(self) -> dict[str, Any]:
        """Plain values that stand for the contents, wherever the files are kept."""
        if self.paths:
            return {"the contents of the files": files_signature(self.paths)}
        total, columns = 0, self.files[0].columns
        for name in sorted(columns):
            values = columns[name].take(spread(len(columns[name]), _COMPARED_ROWS)).to_pylist()
            total = zlib.crc32(ascii(values).encode(), total)
        return {"the contents of the table": total}

    def _rows(self, pieces: Iterable[Piece]) -> "Records":
        if not len(rows := Records(pieces)):
            raise self.no_rows()
        return rows


class Records:
    """Decoded rows. Their errors name the file, the row and the column."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self._parts = [(p.file, p.first, p.rows, p.load(np.arange(p.rows))) for p in pieces]
        self._starts = [0, *accumulate(rows for _, _, rows, _ in self._parts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def text(self, name: str) -> list[str]:
        """A column as it is written, with "" for a missing value."""
        return [value for part in self.map(name, cells.validated) for value in part.to_pylist()]

    def numbers(self, name: str, decimal: str = ".") -> np.ndarray:
        """A column as float64, with NaN for a missing value."""
        return np.concatenate(self.map(name, partial(cells.numbers, decimal=decimal)))

    def lists(self, name: str, separator: str | None = None) -> list[list[str]]:
        """A column of lists. Plain text is split at `separator`, or else at white space."""

        def split(column: pa.Array) -> list[list[str]]:
            items, lengths = cells.lists(column, separator)
            values = iter(cells.validated(items).to_pylist())
            return [list(islice(values, length)) for length in lengths.tolist()]

        return [row for part in self.map(name, split) for row in part]

    def map(self, name: str, convert: Callable[[pa.Array], T]) -> list[T]:
        """`convert` of each stretch of a column. It may raise `BadCell`."""
        results = []
        for file, first, _, columns in self._parts:
            try:
                results.append(convert(columns[name]))
            except cells.BadCell as bad:
                raise file.error(first + bad.row, name, bad.cause) from None
        return results

    def error(self, row: int, column: str | None, cause: str) -> DataError:
        """The error for one of these rows, counted from 0."""
        part = bisect_right(self._starts, row) - 1
        file, first, _, _ = self._parts[part]
        return file.error(first + row - self._starts[part], column, cause)


def locate(source: Any) -> list[Location]:
    """The files of `source` in sorted order, or none if it is a table in memory."""
    if isinstance(source, str | os.PathLike | RemoteFile):
        source = [source]
    elif isinstance(source, Mapping) or not isinstance(source, list | tuple | Set | Iterator):
        return []
    names = list(source)
    if not all(isinstance(name, str | os.PathLike | RemoteFile) for name in names):
        return []
    return find_files(names)


def _open(
    path: Location, wanted: Sequence[str], columns: Sequence[str] | None, quoted: bool | None
) -> TableFile | None:
    """A file in the format that its first bytes show. None if it is empty."""
    with opened(path) as stream:
        magic = stream.read(4)
    if magic == b"PAR1":
        return Parquet(path)
    with unpacked(path, gzipped := magic.startswith(b"\x1f\x8b"), HEAD_BYTES) as stream:
        head = stream.read(HEAD_BYTES)
    if not (text := head.removeprefix(BOM).lstrip(BLANK)) and len(head) < HEAD_BYTES:
        return None
    if b"\0" in text.partition(b"\n")[0][:4096] or magic in (b"PK\3\4", b"\x28\xb5\x2f\xfd"):
        raise DataError(
            f"{path} is UTF-16, a workbook or another binary format. Save it as Parquet, or as "
            "CSV or JSON Lines in UTF-8, plain or gzipped."
        )
    if re.match(rb"\[\s*\{", text):
        raise DataError(f"{path} is one JSON array. Save it as JSON Lines, an object a line.")
    # Also below a comment or a code fence, which is then refused for what it is.
    if re.match(rb'((//|#|```)[^\r\n]*[\r\n]\s*)?\{\s*["}]', text):
        return JsonLines(path, gzipped, head)
    return Delimited(path, gzipped, head, wanted, columns, quoted)
