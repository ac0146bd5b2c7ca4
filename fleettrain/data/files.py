"""Finding text files, and reading them in blocks of whole lines."""

import glob
import gzip
import io
import os
import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fleettrain.data.remote import Location, RemoteFile, find_remote, is_url, open_bytes
from fleettrain.errors import DataError

MAX_LINE_BYTES = 4 << 20
BOM = b"\xef\xbb\xbf"
BLANK = b" \t\r\n,;"  # spreadsheets save an empty row as its separators

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def find_files(source: Paths) -> list[Location]:
    """The files of a file, folder, glob, URL or list of those, sorted, without hidden ones."""
    names = [source] if isinstance(source, (str, os.PathLike)) else list(source)
    found: set[Path] = set()
    remote: set[RemoteFile] = set()
    for name in names:
        if is_url(name):
            remote.update(find_remote(str(name)))
            continue
        path = Path(name).expanduser()
        matches = [path] if path.exists() else [*map(Path, glob.glob(str(path), recursive=True))]
        if not matches:
            raise DataError(
                f"{name}: no such file or folder. "
                "Check the path; a relative one starts from the working folder"
            )
        for match in matches:
            if (len(names) == 1 and match == path) or not _hidden(match):
                found.update(_walk(match.absolute()))
    if not found and not remote:
        raise DataError(
            f"{', '.join(map(str, names)) or 'an empty list'}: no files, so no rows. "
            "Check the path; names that start with . or _ are skipped"
        )
    return [*sorted(found), *sorted(remote, key=lambda file: file.url.split("/"))]


def _hidden(path: Path) -> bool:
    return path.name.startswith((".", "_")) and path.name != ".."


def _walk(path: Path) -> Iterator[Path]:
    if path.is_dir():
        for child in path.iterdir():
            if not _hidden(child):
                yield from _walk(child)
    elif path.is_file():
        yield path
    else:
        raise DataError(
            f"{path}: not a regular file, so it cannot be read once per epoch. "
            "Write its contents to a file first"
        )


class TextFile:
    """A plain or gzipped file. Offsets count the bytes of its text."""

    def __init__(self, path: Location) -> None:
        self.path = path
        self.gzipped = False
        with self.open(2) as stream:
            self.gzipped = stream.read(2) == b"\x1f\x8b"
        self.first_row = 0  # the offset that follows a header

    def size(self) -> int:
        """The bytes on disk now: a log may have grown since the last epoch."""
        with self.open(unpack=False) as stream:
            return stream.seek(0, os.SEEK_END)

    @contextmanager
    def open(self, ahead: int = 1 << 20, unpack: bool = True) -> Iterator[io.BufferedIOBase]:
        """`ahead` is how many bytes of a remote file to fetch at a time."""
        try:
            with open_bytes(self.path, ahead) as stream:
                yield gzip.GzipFile(fileobj=stream) if self.gzipped and unpack else stream
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(
                f"{self.path}: cannot be read: {error}. "
                "Check that you may read it, and that it is whole"
            ) from error

    def head(self, count: int) -> list[tuple[int, bytes]]:
        """Up to `count` lines from the start that are not blank, each with the offset after it."""
        lines: list[tuple[int, bytes]] = []
        with self.open(1 << 16) as stream:
            while len(lines) < count and (line := self._read_lines(stream, 1)):
                if line.removeprefix(BOM).strip(BLANK):
                    lines.append((stream.tell(), line.removeprefix(BOM).rstrip(b"\r\n")))
                if lines and stream.tell() > MAX_LINE_BYTES:
                    break
        return lines

    def block(self, offset: int, size: int) -> tuple[int, bytes]:
        """The lines that start in `size` bytes from `offset`, and where the first one starts."""
        with self.open(size + (1 << 14)) as stream:
            if offset > self.first_row:
                stream.seek(offset - 1)
                stream.readline(size + 1)  # the rest of a line that an earlier block owns
            else:
                stream.seek(self.first_row)
            start = stream.tell()
            return start, self._read_lines(stream, max(offset + size - start, 0))

    def blocks(self, size: int) -> Generator[tuple[int, bytes], None, None]:
        """All blocks in order, which is the only way through a gzipped file."""
        with self.open() as stream:
            offset = stream.seek(self.first_row)
            while text := self._read_lines(stream, size):
                yield offset, text
                offset += len(text)

    def error(self, offset: int, cause: str) -> DataError:
        """The error for the line around `offset`. Lines are counted only now: blocks skip about."""
        number, line = 1, b""
        with self.open() as stream:
            while text := stream.read(min(offset - stream.tell(), 1 << 20)):
                number += text.count(b"\n")
                line = (line + text).rpartition(b"\n")[2]
            line += stream.readline(MAX_LINE_BYTES)
        if b"\0" in line:
            cause = "this is binary or UTF-16; save it as UTF-8 text, plain or gzipped"
        elif b"\r" in line.rstrip():
            cause = "a bare CR is no line end; save the file with LF or CRLF"
        return DataError(f"{self.path}, line {number}: {cause}")

    def _read_lines(self, stream: io.BufferedIOBase, size: int) -> bytes:
        """Read `size` bytes and on to the end of the line."""
        text = stream.read(size)
        if text and not text.endswith(b"\n"):
            last_line = text.rfind(b"\n") + 1
            text += stream.readline(MAX_LINE_BYTES)
            if (length := len(text) - last_line) > MAX_LINE_BYTES:
                cause = f"the line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB"
                raise self.error(stream.tell() - length, f"{cause}. Shorten or remove it")
        return text
