"""Putting an export's files in place, without harm to any other file."""

import os
import re
from pathlib import Path
from typing import Any

import xxhash
import yaml

from fleettrain.errors import CheckpointError
from fleettrain.storage import saves

MANIFEST = ".export.yaml"


def check_free(folder: Path, name: str, possible: list[str]) -> dict[str, str]:
    """Refuse if any of the `possible` files is there, and is not from an export called `name`.

    Files that this Paddle would not write count too, since loading would mix them with ours.
    Returns the checksums of those that are there.
    """
    is_step = re.fullmatch(r"step-\d+|best", folder.name)
    if is_step and any(folder.parent.glob(f"step-*/{saves.MANIFEST}")):
        raise CheckpointError(
            f"{folder} stands for a checkpoint, which the run may replace: export to another folder"
        )
    earlier, found = _earlier(folder / (name + MANIFEST)), {}
    for file in possible:
        if not os.path.lexists(folder / file):
            continue
        if file not in earlier["files"] or not (folder / file).is_file():
            raise _foreign(folder / file)
        found[file] = _checksum(folder / file)
        # The first exports recorded no checksums.
        if "checksums" in earlier and found[file] not in earlier["checksums"].get(file, ()):
            raise _foreign(folder / file)
    return found


def publish(
    folder: Path, name: str, possible: list[str], written: dict[str, Path], manifest: dict[str, Any]
) -> None:
    """Move the `written` files to their names in `folder`, in place of an earlier export."""
    old, new = check_free(folder, name, possible), {f: _checksum(p) for f, p in written.items()}
    scratch = next(iter(written.values())).with_name("manifest")

    def record(files: list[str], *sources: dict[str, str]) -> None:
        checksums = {file: [sums[file] for sums in sources if file in sums] for file in files}
        content = {**manifest, "files": files, "checksums": checksums}
        text = yaml.safe_dump(content, sort_keys=False, default_flow_style=None)
        scratch.write_text(text, "utf-8")
        os.replace(scratch, folder / (name + MANIFEST))

    # If this is killed halfway, the next export still knows both sets of files as its own.
    record(list({**new, **old}), new, old)
    for file, path in written.items():
        os.replace(path, folder / file)
    for file in old.keys() - new.keys():  # another Paddle's, which a loader might prefer
        (folder / file).unlink()
    record(list(new), new)


def _earlier(path: Path) -> dict[str, Any]:
    if not os.path.lexists(path):
        return {"files": []}
    try:
        content = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise _foreign(path) from error
    ours = isinstance(content, dict) and "fleettrain" in content
    if not ours or not isinstance(content.get("files"), list):
        raise _foreign(path)
    return content


def _checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _foreign(path: Path) -> CheckpointError:
    return CheckpointError(
        f"{path} exists, and is not as an export left it. Export under another name, or move "
        "that file away"
    )
