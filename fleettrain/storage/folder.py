"""One folder on any fsspec file system: durable writes, and faults as `CheckpointError`."""

import errno
import fcntl
import os
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from fleettrain.errors import Advised, CheckpointError
from fleettrain.utils.redact import redact

Location = str | os.PathLike[str]
_ASIDE = ".fleettrain-aside"


class Damaged(Advised, CheckpointError):
    """The files are wrong, as opposed to out of reach, so trying again cannot help."""

    advice = "Put back a whole copy, or use another folder"


class _Disk:
    """The calls of an fsspec file system that a local folder needs, without that slow import."""

    open, isfile = staticmethod(open), staticmethod(os.path.isfile)
    rm_file, rmdir = staticmethod(os.remove), staticmethod(os.rmdir)

    def ls(self, path: str, detail: bool) -> list[str]:
        return [path] if self.isfile(path) else os.listdir(path)

    def invalidate_cache(self) -> None:
        pass


class Folder:
    def __init__(self, location: Location) -> None:
        self.url = os.fspath(location)
        if not self.url:
            raise CheckpointError("the path is empty: name a folder or a URL")
        self._fs: Any = _Disk()
        with self._faults("open"):
            if "://" not in self.url:
                self._path = os.path.abspath(os.path.expanduser(self.url))
                self._local, self._flat = True, False
                return
            import fsspec
            from fsspec.implementations.local import LocalFileSystem

            self._fs, self._path = fsspec.core.url_to_fs(self.url)
        self._local = isinstance(self._fs, LocalFileSystem)
        # An object store has neither folders nor a rename of its own.
        self._flat = type(self._fs).mv is fsspec.AbstractFileSystem.mv

    def __str__(self) -> str:
        """The location, without any password in it."""
        return self._path if self._local else self._fs.unstrip_protocol(self._path)

    def __truediv__(self, name: str) -> "Folder":
        if self._local:
            return Folder(self._file(name))
        # Options stay at the end, as in hdfs://host/run?replication=2.
        base, *options = [self.url] if "?" in self._path else self.url.partition("?")
        return Folder(posixpath.join(base, name) + "".join(options))

    def names(self) -> list[str]:
        """What the folder holds; nothing if it does not exist."""
        with self._faults("list"):
            self._fs.invalidate_cache()
            try:
                paths = [path.rstrip("/") for path in self._fs.ls(self._path, detail=False)]
            except FileNotFoundError:
                return []
            if paths == [self._path] and self._fs.isfile(self._path):
                raise NotADirectoryError("it is a file, not a folder")
            names = (posixpath.basename(path) for path in paths if path != self._path)
            return sorted({name.removesuffix(_ASIDE) for name in names})

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with self._faults(f"read {name} in"):
            try:
                file = self._fs.open(self._versions(name)[0], "rb")
            except FileNotFoundError:
                raise Damaged(f"{self} is damaged: {name} is missing") from None
            with file:
                # Most releases of fsspec hide the `readinto` of an HDFS file.
                yield file if hasattr(file, "readinto") else file.stream

    def write(self, name: str, chunks: Iterable[Any]) -> None:
        with self._faults(f"write {name} in"), self._fs.open(self._file(name), "wb") as file:
            for chunk in chunks:
                file.write(chunk)
            if self._local:
                file.flush()
                os.fsync(file.fileno())

    def rename(self, old: str, new: str) -> None:
        """Replace `new` after all earlier writes. A kill leaves it as it was, or replaced."""
        with self._faults(f"write {new} in"):
            if self._local:
                _sync(self._path)
                os.replace(self._file(old), self._file(new))
                _sync(self._path)
            elif self._flat:  # what `mv` does, without reading the names as patterns
                self._fs.cp_file(self._file(old), self._file(new))
                self._fs.rm_file(self._file(old))
            else:  # HDFS and SFTP refuse to rename onto a file
                target, aside = self._file(new), self._file(new + _ASIDE)
                if self._fs.exists(target):
                    self.delete([new + _ASIDE])
                    self._fs.mv(target, aside)
                self._fs.mv(self._file(old), target)
                if not self._fs.exists(target):  # WebHDFS declines without a word
                    raise OSError("the rename was declined")
                self.delete([new + _ASIDE])

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            with self._faults(f"delete {name} in"), suppress(FileNotFoundError):
                for path in reversed(self._versions(name)):
                    self._fs.rm_file(path)

    def delete_if_empty(self) -> None:
        if not self._flat and not self.names():
            with suppress(OSError):
                self._fs.rmdir(self._path)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Create the folder and, where it is local, keep other processes from claiming it."""
        if not self._local:
            if not self._flat:  # there it would create a misspelt bucket
                with self._faults("create"):
                    self._fs.makedirs(self._path, exist_ok=True)
            yield
            return
        path = self._file(".fleettrain-lock")
        with self._faults("write to"):
            _create(Path(self._path))
            lock = self._lock(path)
        with lock:
            try:
                yield
            finally:
                with suppress(OSError):
                    os.unlink(path)

    def _lock(self, path: str) -> IO[bytes]:
        while True:
            file = open(path, "ab")  # noqa: SIM115
            try:
                # Unlike flock, lockf does not live on in the forked workers of a killed job.
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                # Any other error comes from a file system that is mounted without locks.
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    file.close()
                    raise CheckpointError(
                        f"another job is writing to {self}: stop it, or choose another folder"
                    ) from None
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                    return file
            file.close()  # its last holder deleted it in the meantime

    def _file(self, name: str) -> str:
        return posixpath.join(self._path, name)

    def _versions(self, name: str) -> list[str]:
        """Where a file is, the newest first: an unfinished `rename` leaves one set aside."""
        paths = [self._file(name), self._file(name + _ASIDE)]
        if self._local or self._flat:
            return paths[:1]
        if found := [path for path in paths if self._fs.exists(path)]:
            return found
        raise FileNotFoundError(name)

    @contextmanager
    def _faults(self, action: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:  # each file system has exceptions of its own
            place = self if hasattr(self, "_local") else self.url.partition("://")[0] + "://..."
            # A traceback shows its cause too, which may quote the URL with its password.
            cause = error if redact(self.url) == self.url else None
            raise CheckpointError(
                f"cannot {action} {place}: {error}. "
                "Check the path, your access to it, and the free space"
            ) from cause


def _create(path: Path) -> None:
    if not path.is_dir():
        _create(path.parent)
        path.mkdir(exist_ok=True)
        _sync(path.parent)


def _sync(folder: Location) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot sync a folder
            raise
    finally:
        os.close(descriptor)
