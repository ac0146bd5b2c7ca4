"""Files at fsspec URLs."""

import glob
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from fleettrain.errors import DataError


@dataclass(frozen=True)
class RemoteFile:
    """What the readers use of a `Path`, for a file on any fsspec file system."""

    url: str
    size: int
    _fs: Any = field(compare=False, repr=False)
    _path: str = field(repr=False)

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return PurePosixPath(self._path).name

    def open(self, mode: str = "rb", ahead: int = 0) -> Any:
        """`ahead` is how many bytes each request fetches beyond those that were asked for."""
        cache = (
            {"cache_type": "readahead", "block_size": ahead} if ahead else {"cache_type": "none"}
        )
        return self._fs.open(self._path, mode, **cache)


def open_bytes(path: Path | RemoteFile, ahead: int = 0) -> Any:
    return path.open("rb", ahead) if isinstance(path, RemoteFile) else open(path, "rb")


def is_url(name: object) -> bool:
    return isinstance(name, str) and "://" in name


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
        raise DataError(f"{url}: cannot be listed: {error}") from error
    if not matches:
        raise DataError(f"{url}: no such file or folder")
    return [
        RemoteFile(fs.unstrip_protocol(name), info["size"], fs, name)
        for name, info in found.items()
        if not name.endswith("/")  # an object store's marker for a folder
    ]


def _shown(path: str, asked: str) -> bool:
    """Whether no part of `path` is hidden, other than those that were asked for by name."""
    parts = set(path.split("/")) - set(asked.split("/"))
    return not any(part.startswith((".", "_")) for part in parts)
