"""From the names in a list to image files."""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from fleettrain.data.images.folder import is_image
from fleettrain.errors import DataError

_PROBES = 1000


class Roots:
    """The folders that the paths of the list `file` may start from."""

    def __init__(self, file: object, root: str | os.PathLike[str] | None) -> None:
        self.file = file
        if root is not None:
            self.folders = [Path(root).expanduser().absolute()]
        elif isinstance(file, Path):
            beside = file.with_name(file.name.removesuffix(".gz")).with_suffix("")
            self.folders = [file.parent, beside]
        else:
            self.folders = [Path.cwd()]
        self._stems: dict[str, dict[str, list[str]]] = {}

    def has(self, name: str) -> bool:
        """Whether `name` is a file, as it is or with an image's extension."""
        return bool(name) and any(self._find(folder, name) for folder in self.folders)

    def paths(self, names: list[str]) -> list[str]:
        """The files of `names`. Reading one that is missing says so."""
        root, paths = self._root(names[:_PROBES]), []
        for name in names:
            path = name if name.startswith("/") else f"{root}/{name}"
            paths.append(path if is_image(name) else self._find(root, name) or path)
        return paths

    def _root(self, names: list[str]) -> Path:
        for name in [name for name in names if not name.startswith("/")] or names:
            found = {root: path for root in self.folders if (path := self._find(root, name))}
            if len(found) == 2 and not os.path.samefile(*found.values()):
                both = " and ".join(map(str, found))
                raise DataError(f"{self.file}: {name} is in both {both}. Choose one with root=.")
            if found:
                return next(iter(found))
        raise DataError(
            f"{self.file}: the images, such as {names[0]!r:.200}, are not in "
            f"{' or '.join(map(str, self.folders))}. Name the folder that the paths start from "
            "with root=."
        )

    def _find(self, root: Path, name: str) -> str | None:
        if os.path.isfile(path := os.path.join(root, name)):
            return path
        if is_image(name):
            return None
        folder, stem = os.path.split(path)
        if folder not in self._stems:
            self._stems[folder] = defaultdict(list)
            with suppress(OSError, ValueError):
                for entry in filter(is_image, os.listdir(folder)):
                    self._stems[folder][entry.rpartition(".")[0]].append(entry)
        found = sorted(self._stems[folder].get(stem, ()))
        if len(found) > 1:
            raise DataError(
                f"{self.file}: {name!r} could be {' or '.join(found)}. Write the extensions."
            )
        return os.path.join(folder, found[0]) if found else None
