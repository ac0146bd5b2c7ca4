"""An export as its difference from an earlier one. Nothing here imports Paddle.

An increment is a full export with the tables cut out of its weights file, and in their place the
rows that changed and the ids that left. Applying it gives that export back, byte for byte. It is
found by comparing with the earlier export, so the training process has nothing to remember.
"""

import posixpath
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fleettrain.compat.params_file import tensor_spans
from fleettrain.errors import CheckpointError
from fleettrain.export.files import INCREMENT, SUFFIXES, WEIGHTS, Files, file_checksum
from fleettrain.storage.arrays import decode, encode

Manifest = dict[str, Any]
Step = tuple[Files, Manifest]  # one export of a chain
_ROWS_AT_ONCE = 1 << 16


class ExportedRows(NamedTuple):
    """The rows of a `FrozenTable`, with the last one that stands for all unknown ids."""

    ids: np.ndarray  # ascending
    rows: np.ndarray


def locate(tables: Mapping[str, ExportedRows], weights: Path) -> dict[str, Any]:
    """For the manifest: the size of each table, and the bytes at which its arrays start."""
    file = _mapped(weights)
    free = list(tensor_spans(file))

    def start_of(array: np.ndarray) -> int:
        own = _bytes(array)
        # Of two equal tensors, either will do.
        span = next(s for s in free if np.array_equal(file[s[0] : s[1]], own))
        free.remove(span)
        return span[0]

    return {
        name: {"shape": list(rows.shape), "ids_at": start_of(ids), "rows_at": start_of(rows)}
        for name, (ids, rows) in tables.items()
    }


def write(
    target: Files, chain: list[Step], written: dict[str, Path], manifest: Manifest, scratch: Path
) -> None:
    """Publish the full export in `written` as an increment to the last of `chain`."""
    since = chain[-1][0]
    if any(str(files) == str(target) for files, _ in chain):
        raise CheckpointError(
            f"the increment would replace {target}, on which it builds. Give each one its own name"
        )
    before = _tables_after(chain, scratch)
    arrays = {suffix: _mapped(path) for suffix, path in written.items()}
    counts = {}
    if manifest["tables"]:
        weights, kept, at = arrays[WEIGHTS], [], 0
        for name, table in _tables_in(weights, manifest).items():
            changed, removed = _difference(_earlier(before, name, table.rows.shape[1]), table)
            arrays[f"ids/{name}"], arrays[f"rows/{name}"] = table.ids[changed], table.rows[changed]
            arrays[f"removed/{name}"] = removed
            counts[name] = {"changed": int(changed[:-1].sum()), "removed": len(removed)}
        for start, end, _, _ in _spans(manifest):
            kept.append(weights[at:start])
            at = end
        arrays[WEIGHTS] = np.concatenate([*kept, weights[at:]])
    with (scratch / "increment").open("wb") as file:
        file.writelines(encode(arrays))
    beside = posixpath.relpath(str(since), str(target.folder))
    increment = {
        "base": chain[-1][1]["id"],
        "base_path": beside if _store(since) == _store(target) else str(since),
        "rows": counts,
        "gives": {suffix: file_checksum(path) for suffix, path in written.items()},
    }
    target.publish({INCREMENT: scratch / "increment"}, {**manifest, "increment": increment})


def chain_of(files: Files) -> list[Step]:
    """The full export and the increments that lead to the export at `files`, in that order."""
    chain = [(files, _identified(files))]
    while increment := chain[0][1].get("increment"):
        last, base = chain[0][0], _beside(chain[0][0], increment["base_path"])
        manifest = _identified(base) if base.exist() else {}
        ids = [each["id"] for _, each in chain]
        # A server may have applied some of the increments to the full export, in place.
        if "increment" not in manifest and manifest.get("id") in ids:
            return [(base, manifest), *chain[ids.index(manifest["id"]) + 1 :]]
        if manifest.get("id") != increment["base"] or any(str(f) == str(base) for f, _ in chain):
            raise CheckpointError(
                f"{last} is an increment to {base}, which is gone or has been replaced. Put that "
                "back, or write a full export by leaving since= out"
            )
        chain.insert(0, (base, manifest))
    return chain


def apply(chain: Sequence[Step], target: Files) -> None:
    """Publish the full export that a full one and the increments after it add up to."""
    files, manifest = chain[-1]
    with target.scratch() as scratch:
        tables = _tables_after(chain, scratch)
        arrays, written = _arrays(files, manifest, scratch), {}
        for suffix in (each for each in SUFFIXES if each in manifest["increment"]["gives"]):
            written[suffix], rest = scratch / f"model{suffix}", arrays[suffix]
            with written[suffix].open("wb") as file:
                for start, _, name, field in _spans(manifest) if suffix == WEIGHTS else ():
                    gap, rest = np.split(rest, [start - file.tell()])
                    file.writelines([gap.data, _bytes(tables[name][field]).data])
                file.write(rest.data)
            if file_checksum(written[suffix]) != manifest["increment"]["gives"][suffix]:
                raise CheckpointError(
                    f"{files} does not give the export that it was made from: one of the YAML "
                    "files has been changed. Write a full export"
                )
        target.publish(written, {k: v for k, v in manifest.items() if k != "increment"})


def checked_chain(base: Files, increments: Sequence[Files]) -> list[Step]:
    """Refuse unless `base` is a full export, and each increment was made for what precedes it."""
    chain = [(base, _identified(base))]
    if "increment" in chain[0][1]:
        raise CheckpointError(f"{base} is an increment. Give a full export first, then increments")
    for files in increments:
        manifest, (last, reached) = files.manifest(), chain[-1]
        if "increment" not in manifest:
            raise CheckpointError(f"{files} is a full export, and no increment. Serve it as it is")
        if manifest["increment"]["base"] != reached["id"]:
            if manifest["id"] == reached["id"]:
                raise CheckpointError(f"{last} holds the increment {files} already. Leave it out")
            raise CheckpointError(
                f"{files} is an increment to {_beside(files, manifest['increment']['base_path'])} "
                f"(id {manifest['increment']['base']}), and does not follow {last} (id "
                f"{reached['id']}). Apply each increment once, in the order of writing, starting "
                "from the full export of the same run"
            )
        chain.append((files, manifest))
    return chain


def _identified(files: Files) -> Manifest:
    if "id" not in (manifest := files.manifest()):
        raise CheckpointError(
            f"no increment can follow {files}, which is an ONNX file or from fleettrain 0.1. "
            "Write a full export first"
        )
    return manifest


def _store(files: Files) -> list[str]:
    return [] if files.is_local else str(files).split("/")[:3]


def _beside(files: Files, path: str) -> Files:
    """What `path` means in the manifest of `files`. A URL keeps its password and its options."""
    if "://" in path or posixpath.isabs(path):
        return Files(path)
    if files.is_local:
        return Files(posixpath.join(str(files.folder), path))
    start, *options = files.folder.url.partition("?")
    protocol, _, folder = start.rpartition("://")
    return Files(f"{protocol}://{posixpath.normpath(f'{folder}/{path}')}{''.join(options)}")


def _tables_after(chain: Sequence[Step], scratch: Path) -> dict[str, ExportedRows]:
    (files, manifest), tables = chain[0], {}
    if manifest["tables"]:
        tables = _tables_in(_mapped(files.fetch(manifest, WEIGHTS, scratch)), manifest)
    for files, manifest in chain[1:]:
        arrays = _arrays(files, manifest, scratch)
        tables = {
            name: _updated(
                _earlier(tables, name, table["shape"][1]),
                ExportedRows(arrays[f"ids/{name}"], arrays[f"rows/{name}"]),
                arrays[f"removed/{name}"],
            )
            for name, table in manifest["tables"].items()
        }
    return tables


def _earlier(tables: Mapping[str, ExportedRows], name: str, dim: int) -> ExportedRows:
    """A table that is new, or has another width, starts empty."""
    if name in tables and tables[name].rows.shape[1] == dim:
        return tables[name]
    return ExportedRows(np.array([np.iinfo(np.int64).max]), np.zeros((1, dim), np.float32))


def _find(ids: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places of `wanted` in a table's `ids`, and whether each has a row there."""
    places = np.searchsorted(ids, wanted)
    return places, (ids[places] == wanted) & (places < len(ids) - 1)


def _difference(old: ExportedRows, new: ExportedRows) -> tuple[np.ndarray, np.ndarray]:
    """Which rows of `new` to store, always with its last one, and the ids that have left."""
    places, same = _find(old.ids, new.ids)
    for start in range(0, len(same), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        same[part] &= (old.rows[places[part]].view("u4") == new.rows[part].view("u4")).all(1)
    same[-1] = False
    return ~same, old.ids[:-1][~_find(new.ids, old.ids[:-1])[1]]


def _updated(old: ExportedRows, changed: ExportedRows, removed: np.ndarray) -> ExportedRows:
    kept = ~_find(changed.ids, old.ids)[1]
    kept[np.searchsorted(old.ids, removed)] = kept[-1] = False
    ids = old.ids[kept]
    places = np.searchsorted(ids, changed.ids, side="right")
    rows = np.insert(old.rows[kept], places, changed.rows, axis=0)
    return ExportedRows(np.insert(ids, places, changed.ids), rows)


def _spans(manifest: Manifest) -> list[tuple[int, int, str, int]]:
    """Each array in the file, in order: its start, its end, its table and its field."""
    spans = []
    for name, table in manifest["tables"].items():
        count, dim = table["shape"]
        spans.append((table["ids_at"], table["ids_at"] + 8 * count, name, 0))
        spans.append((table["rows_at"], table["rows_at"] + 4 * count * dim, name, 1))
    return sorted(spans)


def _tables_in(weights: np.ndarray, manifest: Manifest) -> dict[str, ExportedRows]:
    found = {(name, field): weights[start:end] for start, end, name, field in _spans(manifest)}
    return {
        # A search is slow in ids that are not aligned, so those are copied.
        name: ExportedRows(
            found[name, 0].copy().view("<i8"), found[name, 1].view("<f4").reshape(shape)
        )
        for name, shape in ((name, table["shape"]) for name, table in manifest["tables"].items())
    }


def _arrays(files: Files, manifest: Manifest, scratch: Path) -> dict[str, np.ndarray]:
    return decode(_mapped(files.fetch(manifest, INCREMENT, scratch)))


def _mapped(path: Path) -> np.ndarray:
    return np.asarray(np.memmap(path, np.uint8, "r")) if path.stat().st_size else np.empty(0, "u1")


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
