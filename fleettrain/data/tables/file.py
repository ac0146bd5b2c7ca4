"""What each format gives: a header, and rows in pieces that are counted before they are decoded."""

import unicodedata
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fleettrain.data.remote import Location, open_bytes
from fleettrain.errors import DataError, suggest

Columns = dict[str, pa.Array]


class Piece(NamedTuple):
    """Neighbouring rows of one file."""

    file: "TableFile"
    first: int  # how many rows of the file come before
    rows: int
    size: int  # about how many bytes they take
    #: Decodes the rows with these ascending numbers within the piece, or with None all of them.
    load: Callable[[np.ndarray | None], Columns]


class Segment(NamedTuple):
    """Pieces that can only be loaded in their order, though any may be left out."""

    size: int
    pieces: Generator[Piece, None, None]


class TableFile(ABC):
    """One file, or a table in memory."""

    #: Appended to the error for an unknown column.
    hint = ""
    #: The table sets these: the size of a piece, and the columns that count toward it.
    piece_bytes = 1 << 20
    sized: Sequence[str] = ()

    def __init__(self, name: str, header: Sequence[str]) -> None:
        self.name, self.header = name, list(header)
        self.places: dict[str, int] = {}

    def select(self, names: Sequence[str]) -> None:
        """Find the columns to read. Letter case counts only where it tells two apart."""
        alike_places = defaultdict(list)
        for place, own in enumerate(self.header):
            alike_places[fold(own)].append(place)
        for name in names:
            found = alike_places[fold(name)]
            found = [place for place in found if self.header[place] == name] or found
            if len(found) > 1:
                raise DataError(f"{self.name} has {len(found)} columns named {name!r}. Rename one.")
            if not found:
                known = [own[:60] for own in self.header[:2000]]
                alike = [own for own in known if _letters(own) == _letters(name)]
                nearest = f"Did you mean {alike[0]!r}?" if alike else suggest(name, known)[:400]
                raise DataError(f"{self.name} has no column {name!r}. {nearest}{self.hint}")
            self.places[name] = found[0]

    def pieces(self) -> list[Piece]:
        """The rows that can be loaded in any order."""
        return []

    def segments(self) -> list[Segment]:
        """The other rows. A file has either these or `pieces`."""
        return []

    @abstractmethod
    def count(self) -> int | None:
        """The number of rows, unless finding it means unpacking the file."""

    def start(self, most: int | None = None) -> Generator[Piece, None, None]:
        """The pieces in order, with no work on later ones. The caller needs `most` rows, or all."""
        yield from self.pieces()
        for segment in self.segments():
            yield from segment.pieces

    def where(self, row: int) -> str:
        """A row, counted from 0, as a message names it."""
        return f"{self.name}, row {row + 1}"

    def error(self, row: int, column: str | None, cause: str) -> DataError:
        named = "" if column is None else f", column {column!r}"
        return DataError(f"{self.where(row)}{named}: {cause}")


def fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, fold(name)))


@contextmanager
def opened(path: Location, ahead: int = 1) -> Iterator[Any]:
    """A file's bytes. Faults while it is open become a `DataError` that names it."""
    with reading(path), open_bytes(path, ahead) as stream:
        yield stream


@contextmanager
def reading(path: Location) -> Iterator[None]:
    """Faults become a `DataError` that names the file."""
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:  # file systems and decoders raise nearly any type
        raise DataError(
            f"{path}: cannot be read: {error}. Check that you may read it, and that it is whole"
        ) from error
