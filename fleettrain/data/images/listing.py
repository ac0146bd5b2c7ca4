"""Images named in a text file, one `path label` a line."""

import os
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import Unpack

from fleettrain.data.files import BLANK, BOM, Paths, TextFile, find_files
from fleettrain.data.images.reader import ImageOptions, Images
from fleettrain.errors import DataError

MAX_LINE_BYTES = 8192
MAX_LABEL = 2**31 - 1

_SEPARATORS = b" \t,;"
_TO_SPACES = bytes.maketrans(_SEPARATORS, b" " * len(_SEPARATORS))
_LABEL = re.compile(rb"([0-9]{1,10})(?:\.0*)?")
_EXTENSION = re.compile(rb"\.[a-zA-Z][a-zA-Z0-9]{1,4}\Z")
_AFTER_PATH = re.compile(r"\.(?:jpe?g|png|bmp|gif|tiff?|webp|ppm)\"?[ \t,;]", re.IGNORECASE)
_BEFORE_PATH = re.compile(r"[0-9]+\"?[ \t,;]")
_HEADERS = {b"label", b"class", b"class_id", b"target", b"category"}
_FORM = "Each line must be `path label`, with one class number"
_ROOT_PROBES = 1000


class ImageList(Images):
    """The images of one or more list files. A list of bare paths serves for `predict`.

    A batch is float32 [rows, 3, size, size] and the int64 labels as written. `paths` lists the
    files in the order that `predict` returns them.

    Args:
        path: a file with one `path label` a line, or a glob or list of those, plain or gzipped.
        root: where relative paths start. Left out, that is the list's folder or the list's path
            without its extension, whichever holds the images.
        size: the side of the square images in a batch, in pixels.
        **options: any of the following.
            augment: False trains on the evaluation crop.
            flip: False never mirrors; use it for digits and text.
            transform: a function in place of the standard crops. It takes uint8 RGB
                [height, width, 3], and `rng` if it has such a parameter, and gives the like, or
                floats [3, size, size].
            mean, std: per channel, for RGB scaled to 0..1. ImageNet's by default.
            skip_bad: decode every image now, and leave out those that fail.
            threads: how many threads decode. By default this process's cores, up to 16.

    Example:
        train = ImageList("imagenet/train.txt")
        Trainer(ResNet50(train.num_classes)).fit(train, ImageList("imagenet/val.txt"), epochs=90)
    """

    _listed = True

    def __init__(
        self,
        path: Paths,
        root: str | os.PathLike[str] | None = None,
        size: int = 224,
        **options: Unpack[ImageOptions],
    ) -> None:
        paths: list[str] = []
        labels: list[int] = []
        for file in map(TextFile, find_files(path)):
            names: list[str] = []
            doubtful: list[tuple[int, str]] = []
            for offset, name, label in _entries(file):
                if _AFTER_PATH.search(name) or _BEFORE_PATH.match(name):
                    doubtful.append((offset, name))
                if (paths or names) and (label is not None) != bool(labels):
                    raise file.error(offset, "some lines have a label and others have none")
                names.append(name)
                if label is not None:
                    labels.append(label)
            if names:
                roots = _roots(file.path, root)
                for offset, name in doubtful:
                    _check_fields(file, offset, name, roots)
                folder = _find_root(file.path, names[:_ROOT_PROBES], roots)
                paths += [name if name.startswith("/") else f"{folder}/{name}" for name in names]
        if not paths:
            raise DataError(f"{path}: the list has no rows")
        super().__init__(paths, labels or None, size, **options)

    def vocabulary(self) -> dict[str, Any]:
        by_number = {str(label): label for label in np.unique(self.labels).tolist()}
        return {"folders": self._folders() or by_number} if self.labelled else {}

    def follow(self, vocabulary: dict[str, Any]) -> None:
        classes = vocabulary.get("classes")
        folders = self._folders() if classes and self.labelled else {}
        if (
            classes
            and folders.keys() <= classes.keys()
            and len(set(folders.values())) == len(folders)
        ):
            for name, label in sorted(folders.items()):
                if label != classes[name]:
                    raise DataError(
                        f"the list labels the images of folder {name!r} as {label}, but the "
                        f"training data gave that class the number {classes[name]}. Correct the "
                        "list, or train on an ImageFolder with classes= in the list's order."
                    )

    def follow_in_training(self, vocabulary: dict[str, Any]) -> None:
        """A list states its labels."""

    def _folders(self) -> dict[str, int]:
        """The label of each folder's images. Nothing if a folder mixes labels."""
        folders = (os.path.basename(os.path.dirname(path)) for path in self.paths)
        pairs = set(zip(folders, self.labels.tolist(), strict=True))
        return by_folder if len(by_folder := dict(sorted(pairs))) == len(pairs) else {}


def _lines(file: TextFile) -> Iterator[tuple[int, bytes]]:
    with closing(file.blocks(1 << 20)) as blocks:
        for offset, block in blocks:
            for line in block.split(b"\n"):
                if text := line.removeprefix(BOM).rstrip(BLANK).lstrip(b" \t"):
                    yield offset, text
                offset += len(line) + 1


def _entries(file: TextFile) -> Iterator[tuple[int, str, int | None]]:
    """Each line's offset, path and label."""
    for number, (offset, line) in enumerate(_lines(file)):
        if len(line) > MAX_LINE_BYTES or b"\0" in line or b"\r" in line:
            raise file.error(offset, f"the line is longer than the limit of {MAX_LINE_BYTES} bytes")
        cut = line.translate(_TO_SPACES).rfind(b" ") + 1
        name, last = line[:cut].rstrip(_SEPARATORS), line[cut:].strip(b'"')
        if name and (match := _LABEL.fullmatch(last)) and int(match[1]) <= MAX_LABEL:
            label = int(match[1])
        elif _EXTENSION.search(last):
            name, label = line, None
        elif number == 0 and _is_header(line, name, last):
            if len(columns := re.split(rb"[\t,;]", line)) > 2:
                raise file.error(
                    offset, f"the header names {len(columns)} columns. {_FORM}: drop the others."
                )
            continue
        else:
            raise file.error(
                offset,
                f"expected a path and then a label from 0 to {MAX_LABEL}, "
                f"but found {line[-200:].decode(errors='replace')!r}. Number the classes, give "
                "each file its extension, or put the images in an ImageFolder.",
            )
        yield offset, os.fsdecode(name.strip(b'"').replace(b"\\", b"/")), label


def _is_header(line: bytes, name: bytes, last: bytes) -> bool:
    """Whether a first line that ends in neither a label nor an extension holds column names."""
    if last.lower() in _HEADERS and b"." not in name:
        return True
    return not re.search(rb"[./\\]", line) and not re.match(rb"[-+]?[0-9]", last)


def _check_fields(file: TextFile, offset: int, name: str, roots: list[Path]) -> None:
    """Refuse a path that holds further columns, unless a file really has that name."""
    if any(os.path.isfile(root / name) for root in roots):
        return
    if _AFTER_PATH.search(name):
        cause = (
            "several fields follow the path, as with several labels, boxes or an annotation file"
        )
        raise file.error(offset, f"{cause}. {_FORM}. Read other lists in a paddle.io.Dataset.")
    rest = _BEFORE_PATH.sub("", name, count=1).lstrip(' \t"')
    if any(os.path.isfile(root / rest) for root in roots):
        raise file.error(offset, f"a label or row number comes before the path. {_FORM}.")


def _roots(file: Path, root: str | os.PathLike[str] | None) -> list[Path]:
    if root is None:
        return [file.parent, file.with_name(file.name.removesuffix(".gz")).with_suffix("")]
    return [Path(root).expanduser().absolute()]


def _find_root(file: Path, names: list[str], roots: list[Path]) -> Path:
    for name in [name for name in names if not name.startswith("/")] or names:
        found = [folder for folder in roots if os.path.isfile(folder / name)]
        if len(found) == 2 and not os.path.samefile(found[0] / name, found[1] / name):
            raise DataError(
                f"{file}: {name} is in both {found[0]} and {found[1]}. Choose one with root=."
            )
        if found:
            return found[0]
    raise DataError(
        f"{file}: the images, such as {names[0]!r}, are not in {' or '.join(map(str, roots))}. "
        "Each line must be `path label`, with root= naming the folder that the paths start from."
    )
