"""Files at fsspec URLs."""

import glob
import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fleettrain.errors import DataError


@dataclass(frozen=True)
class RemoteFile:
    """A file on any fsspec file system, with the size that it had when it was listed."""

    url: str
    size: int
    _fs: Any = field(compare=False, repr=False)
    _path: str = field(repr=False)

    def __str__(self) -> str:
        return self.url

    def read(self, start: int, stop: int) -> bytes:
        try:
            return self._fs.cat_file(self._path, start=start, end=stop)
        except Exception as error:  # each file system has errors of its own
            raise DataError(
                f"{self.url}: cannot be read: {error}. Check the URL, the network and your keys"
            ) from error


Location = Path | RemoteFile


class _Ranges(io.RawIOBase):
    """A remote file that makes one request for each read, and none to be opened."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max((0, self._at, self._file.size)[whence] + offset, 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        stop = min(self._at + len(buffer), self._file.size)
        data = self._file.read(self._at, stop) if stop > self._at else b""
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


def open_bytes(path: str | os.PathLike[str] | RemoteFile, ahead: int = 1) -> io.BufferedReader:
    """`ahead` is the least that a request for a remote file fetches."""
    if isinstance(path, RemoteFile):
        return io.BufferedReader(_Ranges(path), min(ahead, path.size + 1))
    return open(path, "rb")


def size_of(path: Location) -> int:
    with open_bytes(path) as stream:
        return stream.seek(0, os.SEEK_END)


def is_url(name: object) -> bool:
    return isinstance(name, str | RemoteFile) and "://" in str(name)


def find_remote(url: str) -> list[RemoteFile]:
    """The files of a file, folder or glob, without hidden ones."""
    import fsspec

    try:
        fs, path = fsspec.core.url_to_fs(url)
        fs.invalidate_cache()  # or today's files would be missing from yesterday's listing
        if glob.has_magic(path) and not fs.exists(path):
            matches = fs.glob(path, detail=True)
            matches = {name: info for name, info in matches.items() if _shown(name, path)}
        else:
            matches = {path: fs.info(path)}
        found = {}
        for name, info in matches.items():
            inside = fs.find(name, detail=True) if info["type"] == "directory" else {name: info}
            found.update({file: about for file, about in inside.items() if _shown(file, name)})
    except FileNotFoundError:
        matches = {}
    except Exception as error:  # each file system has errors of its own
        raise DataError(
            f"{url}: cannot be listed: {error}. Check the URL, the network and your keys"
        ) from error
    if not matches:
        raise DataError(
            f"{url}: no such file or folder. Check the URL, and that your keys may list it"
        )
    if any(info["size"] is None for info in found.values()):
        raise DataError(f"{url}: the server gives no size, so parts cannot be read. Download it.")
    return [
        RemoteFile(fs.unstrip_protocol(name), info["size"], fs, name)
        for name, info in found.items()
        if not name.endswith("/")  # an object store's marker for a folder
    ]


def _shown(path: str, asked: str) -> bool:
    """Whether no part of `path` is hidden, other than those that were asked for by name."""
    parts = set(path.split("/")) - set(asked.split("/"))
    return not any(part.startswith((".", "_")) for part in parts)
