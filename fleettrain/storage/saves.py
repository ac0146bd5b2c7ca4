"""One save: safetensors files that are never changed, and a manifest that names them.

Replacing the manifest is the one step that turns an earlier save into the new one.
"""

import json
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import xxhash

from fleettrain.errors import CheckpointError
from fleettrain.storage.arrays import CHUNK_BYTES, decode, encode
from fleettrain.storage.folder import Damaged, Folder, Location
from fleettrain.storage.records import moved_back
from fleettrain.utils import tree as trees

VERSION = 1
MANIFEST = "fleettrain-manifest.json"
MAX_MANIFEST_BYTES = 256 << 20
_OURS = re.compile(r"(main|part-\d+|manifest)-[0-9a-f]{16}\.(safetensors|pending)")

Contents = tuple[Any, Iterator[Any]]


def write(path: Location, tree: Any, parts: Iterable[Any] = (), *, label: Any = None) -> None:
    """Store `tree`, and each tree of `parts` in a file of its own, in the folder at `path`.

    An earlier save there stays whole until the new one is. `label` is a small JSON value that can
    be read without the arrays.
    """
    folder = Folder(path)
    names = folder.names()
    foreign = [name for name in names if not _OURS.fullmatch(name) and not name.startswith(".")]
    if foreign and MANIFEST not in names:
        raise CheckpointError(
            f"{folder} is not a saved model, and already holds {foreign[0]!r}: "
            "choose a new or empty folder"
        )
    token = secrets.token_hex(8)
    with folder.claimed():
        try:
            content = {
                "label": label,
                "main": _write_tree(folder, f"main-{token}.safetensors", tree),
                "parts": [
                    _write_tree(folder, f"part-{index:05}-{token}.safetensors", part)
                    for index, part in enumerate(parts)
                ],
            }
            pending = _write_manifest(folder, token, content)
        except BaseException:
            with suppress(CheckpointError):
                folder.delete(name for name in folder.names() if token in name)
            raise
        folder.rename(pending, MANIFEST)
        # Some remote file systems decline a rename without a word.
        if token not in read_manifest(folder)["main"]["file"]:
            raise CheckpointError(f"cannot write {folder}: the manifest was not replaced")
        folder.delete(n for n in folder.names() if _OURS.fullmatch(n) and token not in n)


def relabel(folder: Folder, label: Any) -> None:
    content = {**read_manifest(folder), "label": label}
    folder.rename(_write_manifest(folder, secrets.token_hex(8), content), MANIFEST)


def read_save(folder: Folder) -> Contents:
    """Verify every file, then return the tree and an iterator that loads one part at a time."""
    content = read_manifest(folder)
    with _decoding(folder):
        for entry in content["parts"]:
            with _open(folder, entry) as file:
                _verify(folder, entry, iter(partial(file.read, CHUNK_BYTES), b""))
        parts = (_read_tree(folder, entry) for entry in content["parts"])
        return moved_back(_read_tree(folder, content["main"])), parts


def read_manifest(folder: Folder) -> dict[str, Any]:
    with folder.open(MANIFEST) as file:
        size = file.seek(0, 2)
        if size > MAX_MANIFEST_BYTES:
            raise Damaged(f"{folder} is damaged: {MANIFEST} is over {MAX_MANIFEST_BYTES} bytes")
        file.seek(0)
        text = file.read()
    with _decoding(folder):
        manifest = json.loads(text)
        if manifest["version"] > VERSION:
            raise CheckpointError(
                f"{folder} has format version {manifest['version']}, and this fleettrain reads "
                f"version {VERSION}: upgrade fleettrain"
            )
        content = manifest["content"]
        if manifest["version"] != VERSION or _digest(content) != manifest["xxh128"]:
            raise Damaged(f"{folder} is damaged: {MANIFEST} does not match its checksum")
        return {key: content[key] for key in ("label", "main", "parts")}


def delete_save(folder: Folder) -> None:
    """Delete a save, or what is left of an unfinished one, and nothing else."""
    names = folder.names()
    # The manifest goes first, so that a kill leaves an unfinished save and not a damaged one.
    ours = [n for n in names if n == MANIFEST] + [n for n in names if _OURS.fullmatch(n)]
    if ours or names == [".fleettrain-lock"]:
        with folder.claimed():
            folder.delete(ours)
        folder.delete_if_empty()


def _write_manifest(folder: Folder, token: str, content: dict[str, Any]) -> str:
    text = json.dumps({"version": VERSION, "xxh128": _digest(content), "content": content})
    if len(text) > MAX_MANIFEST_BYTES:
        raise CheckpointError(
            f"cannot write {folder}: its plain values take over {MAX_MANIFEST_BYTES} bytes. "
            "Store long lists as numpy arrays."
        )
    folder.write(name := f"manifest-{token}.pending", [text.encode()])
    return name


def _write_tree(folder: Folder, name: str, tree: Any) -> dict[str, Any]:
    try:
        structure, arrays = trees.split(tree)
        chunks = encode(arrays)
    except TypeError as error:
        raise CheckpointError(f"cannot write {folder}: {error}") from error
    folder.write(name, chunks)
    size, digest = _measure(chunks)
    return {"file": name, "bytes": size, "xxh128": digest, "tree": structure}


def _read_tree(folder: Folder, entry: dict[str, Any]) -> Any:
    with _decoding(folder, "its arrays"):
        with _open(folder, entry) as file:
            data = np.empty(file.seek(0, 2), np.uint8)
            size = file.seek(0)
            while count := file.readinto(data[size : size + CHUNK_BYTES].data):
                size += count
        _verify(folder, entry, [data[:size]])
        return trees.join(entry["tree"], decode(data))


@contextmanager
def _open(folder: Folder, entry: dict[str, Any]) -> Iterator[Any]:
    name, expected = entry["file"], entry["bytes"]
    if not _OURS.fullmatch(name):
        raise Damaged(f"{folder} is damaged: {MANIFEST} names the foreign file {name!r}")
    with folder.open(name) as file:
        if (size := file.seek(0, 2)) != expected:
            raise Damaged(f"{folder} is damaged: {name} has {size} bytes instead of {expected}")
        file.seek(0)
        yield file


def _verify(folder: Folder, entry: dict[str, Any], chunks: Iterable[Any]) -> None:
    if _measure(chunks) != (entry["bytes"], entry.get("xxh128")):
        raise Damaged(f"{folder} is damaged: {entry['file']} does not match its checksum")


def _measure(chunks: Iterable[Any]) -> tuple[int, str]:
    size, checksum = 0, xxhash.xxh3_128()
    for chunk in chunks:
        size += len(chunk)
        checksum.update(chunk)
    return size, checksum.hexdigest()


def _digest(content: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


@contextmanager
def _decoding(folder: Folder, name: str = MANIFEST) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as e:
        raise Damaged(f"{folder} is damaged: cannot decode {name} ({e!r:.200})") from e
