"""An export's files, local or remote: reading them, and replacing them without harm to others."""

import os
import posixpath
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import IO, Any

import xxhash
import yaml

from fleettrain.errors import CheckpointError
from fleettrain.storage.arrays import CHUNK_BYTES
from fleettrain.storage.folder import Folder, Location
from fleettrain.storage.series import Series

FORMAT = 1
MANIFEST = ".export.yaml"
WEIGHTS, INCREMENT, TOKENIZER = ".pdiparams", ".increment", ".tokenizer.json"
# Paddle 3 writes the graph as .json, and 2.6 as .pdmodel. A model without weights has only that.
SUFFIXES = (".json", ".pdmodel", WEIGHTS, ".pdiparams.info", INCREMENT, TOKENIZER)


class Files:
    """The files whose names start with `path`, or `path` itself if it ends in .onnx."""

    def __init__(self, path: Location) -> None:
        location = os.fspath(path)
        # Options stay at the end, as in hdfs://host/serving/ctr?replication=2.
        start, *options = location.partition("?") if "://" in location else [location]
        parent, name = posixpath.split(start)
        if options and parent.endswith(":"):  # nothing but a bucket or a host
            parent, name = start, ""
        self.folder, self.name = Folder((parent or ".") + "".join(options)), name or "model"
        self.stem = self.name.removesuffix(".onnx")
        self.tokenizer_suffix = self.name.removeprefix(self.stem) + TOKENIZER
        self.is_local = "://" not in str(self.folder)

    def __str__(self) -> str:
        """The location, without any password in it."""
        return posixpath.join(str(self.folder), self.name)

    def exist(self) -> bool:
        return self.name + MANIFEST in self.folder.names()

    def manifest(self) -> dict[str, Any]:
        if not self.exist():
            raise CheckpointError(
                f"there is no export at {self}. Give the path that trainer.export was given"
            )
        content = self._earlier()
        if content.get("format", FORMAT) != FORMAT:
            raise CheckpointError(f"{self} was written by a later fleettrain. Upgrade this one")
        if any(len(sums) > 1 for sums in content.get("checksums", {}).values()):
            raise CheckpointError(
                f"{self} is being replaced, or that was cut short. Try again, or export again"
            )
        return content

    def fetch(self, manifest: dict[str, Any], suffix: str, scratch: Path) -> Path:
        """One of the files, verified, on this host. A remote one is copied into `scratch`."""
        file = self.stem + suffix
        with self.folder.open(file) as source:
            if self.is_local:
                path, found = Path(str(self.folder), file), checksum(_chunks(source))
            else:
                path = Path(tempfile.mkdtemp(dir=scratch), file)
                with path.open("wb") as copy:
                    found = checksum(chunk for chunk in _chunks(source) if copy.write(chunk))
        # The first exports recorded no checksums.
        if "checksums" in manifest and [found] != manifest["checksums"].get(file):
            raise CheckpointError(
                f"{self} is damaged or still being written: {file} does not match its checksum. "
                "Try again, or export again"
            )
        return path

    def check_free(self, verify: bool = True) -> dict[str, str]:
        """Refuse if a file of this name is there, and is not from an export of this name.

        Files that this Paddle would not write count too, since loading would mix them with ours.
        Returns the checksums of those that are there, unless `verify` is false.
        """
        parent, last = posixpath.split(str(self.folder) if self.is_local else self.folder.url)
        if re.fullmatch(r"step-\d+|best", last) and Series(parent).steps():
            raise CheckpointError(
                f"{self.folder} stands for a checkpoint, which the run may replace: export to "
                "another folder"
            )
        names, found = self.folder.names(), {}
        earlier = self._earlier() if self.name + MANIFEST in names else {"files": []}
        suffixes = (".onnx", self.tokenizer_suffix) if self.name != self.stem else SUFFIXES
        for file in (self.stem + suffix for suffix in suffixes if self.stem + suffix in names):
            no_file = self.is_local and not Path(str(self.folder), file).is_file()
            if file not in earlier["files"] or no_file:
                raise self._foreign(file)
            if verify:
                with self.folder.open(file) as source:
                    found[file] = checksum(_chunks(source))
                if "checksums" in earlier and found[file] not in earlier["checksums"].get(file, ()):
                    raise self._foreign(file)
        return found

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A local folder for the new files. An earlier export stays until they are whole."""
        try:
            beside = str(self.folder) if self.is_local else None
            if beside and os.path.isfile(beside):
                raise NotADirectoryError(f"{beside} is a file. Choose another folder")
            self.check_free(verify=False)  # before the slow part
            if beside:
                os.makedirs(beside, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".export-", dir=beside) as scratch:
                yield Path(scratch)
        except OSError as error:
            raise CheckpointError(
                f"cannot export to {self}: {error}. Check that it can be written to, and has room"
            ) from error

    def publish(self, written: dict[str, Path], manifest: dict[str, Any]) -> None:
        """Put the files `written` in `scratch`, by suffix, in place of an earlier export."""
        old = self.check_free()
        new = {self.stem + suffix: file_checksum(path) for suffix, path in written.items()}
        scratch = next(iter(written.values())).with_name("manifest")

        def record(files: list[str], *sources: dict[str, str]) -> None:
            checksums = {file: [sums[file] for sums in sources if file in sums] for file in files}
            content = {**manifest, "files": files, "checksums": checksums}
            text = yaml.safe_dump(content, sort_keys=False, default_flow_style=None)
            scratch.write_text(text, "utf-8")
            self._move({self.name + MANIFEST: scratch})

        with nullcontext() if self.is_local else self.folder.claimed():
            # If this is killed halfway, the next export still knows both sets of files as its own.
            record(list({**new, **old}), new, old)
            self._move({self.stem + suffix: path for suffix, path in written.items()})
            self.folder.delete(old.keys() - new.keys())  # a loader might prefer another Paddle's
            record(list(new), new)

    def _move(self, paths: dict[str, Path]) -> None:
        if self.is_local:
            for file, path in paths.items():
                os.replace(path, Path(str(self.folder), file))
            return
        for file, path in paths.items():  # the slow part, during which the old files stay whole
            with path.open("rb") as source:
                self.folder.write(f".export-{file}", _chunks(source))
        for file in paths:
            self.folder.rename(f".export-{file}", file)

    def _earlier(self) -> dict[str, Any]:
        with self.folder.open(self.name + MANIFEST) as file:
            text = file.read()
        try:
            content = yaml.safe_load(text)
        except yaml.YAMLError as error:
            raise self._foreign(self.name + MANIFEST) from error
        ours = isinstance(content, dict) and "fleettrain" in content
        if not ours or not isinstance(content.get("files"), list):
            raise self._foreign(self.name + MANIFEST)
        return content

    def _foreign(self, file: str) -> CheckpointError:
        return CheckpointError(
            f"{posixpath.join(str(self.folder), file)} exists, and is not as an export left it. "
            "Export under another name, or move that file away"
        )


def checksum(chunks: Iterable[Any]) -> str:
    digest = xxhash.xxh3_64()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return checksum(_chunks(file))


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(file.read, CHUNK_BYTES), b"")
