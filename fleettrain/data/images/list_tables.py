"""Lists with named columns, and telling which of those hold the images and the labels."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

from fleettrain.data.files import TextFile
from fleettrain.data.images.folder import is_image
from fleettrain.data.images.list_lines import NO_CLASSES, Label, Listing, names_a_file
from fleettrain.data.images.roots import Roots
from fleettrain.data.tables.file import fold
from fleettrain.data.tables.table import TableFiles
from fleettrain.errors import DataError

_SAMPLE_ROWS = 20
_LONGEST_PATH = 8192
_IMAGE = re.compile(r".*(image|img|path|file|photo|picture|图|文件).*|(.*_)?id")
_LABEL = re.compile(r"labels?|class|class_id|target|category|y|标签|类别")
_INDEX = re.compile(r"|index|idx|row|(.*[ _])?id|unnamed: 0")
_NO_CLASS = re.compile(
    r"(width|height|size|split|subset|set|fold|source|url|caption|text|date|note|remark|comment)s?"
)
_BOX = re.compile(r"[xy]_?(min|max|1|2)|b?box(es)?|bbox_.*|encodedpixels")


def header_of(file: TextFile, roots: Roots) -> list[str] | None:
    """The names of a list's columns: none for Parquet or JSON Lines, and None without a header."""
    with file.open(64) as stream:
        if re.match(rb'PAR1[\x00-\x1f]|(\xef\xbb\xbf)?\s*\{\s*"', stream.read(64)):
            return []
    head = [line.decode(errors="replace").strip() for _, line in file.head(_SAMPLE_ROWS)]
    if not head:
        return None
    above: list[list[str]] = []
    for line in re.split("[\r\n]", "\n".join(head))[:_SAMPLE_ROWS]:
        gap = max("\t,;|", key=line.count)
        fields = [field.strip(' "') for field in line.split(gap)]
        words = [line, *fields, *line.replace('"', " ").split()]
        if any(is_image(word) or roots.has(word.replace("\\", "/")) for word in words):
            break
        above.append([field for field in fields if field])
    else:  # the images are elsewhere, so only the first line can be told from a row
        above = [row for row in above[:1] if not re.search(r"[/\\]|\b\d+\b", " ".join(row))]
    names = max(
        above, key=lambda row: (len(row), any(map(_IMAGE.fullmatch, map(fold, row)))), default=[]
    )
    indexed = len(above) == 1 and head[0][:1] in ",;"
    return names if len(names) + indexed > 1 and "\0" not in head[0] else None


def read_table(
    source: Any,
    header: Sequence[str],
    roots: Roots,
    image: str | None,
    label: str | Sequence[str] | Literal[False] | None,
) -> Listing:
    stated = [label] if isinstance(label, str) else list(label or ())
    if image is None or label is None:
        table = TableFiles(source, header)
        names = [name for name in table.files[0].header if name]
        rows = TableFiles(source, names).head(_SAMPLE_ROWS)
        sample: dict[str, list[str]] = {}
        for name in names:
            if fold(name) not in map(fold, stated):
                sample[name] = []
                with suppress(DataError):  # a column of lists, or of the images' bytes
                    sample[name] = _paths(rows.text(name))
        image = image or _image_column(str(table), sample, roots)
        others = {name: values for name, values in sample.items() if fold(name) != fold(image)}
        stated = _label_column(str(table), others) if label is None else stated
    rows = TableFiles(source, [image, *stated], headerless="give numbers, as in label=1").read()
    for row, path in enumerate(paths := _paths(rows.text(image))):
        if not path or "\0" in path or len(path) > _LONGEST_PATH:
            raise rows.error(row, image, f"{path!r:.200} names no image. Fix or remove the row.")
    columns = [rows.text(name) for name in stated]
    several = len(stated) > 1
    labels: list[Label] = [None] * len(rows)
    if stated:
        labels[:] = map(list, zip(*columns, strict=True)) if several else columns[0]
    named = stated[0] if len(stated) == 1 else None
    return Listing(
        paths, labels, lambda row, cause: rows.error(row, named, cause), stated if several else None
    )


def _paths(values: list[str]) -> list[str]:
    return [value.strip().replace("\\", "/") for value in values]


def _image_column(table: str, sample: dict[str, list[str]], roots: Roots) -> str:
    """The column that names images. Each test narrows the choice, unless none passes it."""
    found = list(sample)
    for test in (
        lambda name: any(map(is_image, sample[name])),
        lambda name: any(map(roots.has, sample[name])),
        lambda name: not _LABEL.fullmatch(fold(name)),
        lambda name: len(set(sample[name])) == len(sample[name]),
    ):
        found = [*filter(test, found)] or found
    if not any(is_image(value) for name in found for value in sample[name]):
        found = [name for name in found if _IMAGE.fullmatch(fold(name))] or found
    if len(found) != 1:
        raise DataError(
            f"{table}: the images could be in any of the columns {found!r:.300}. Name one with "
            "image=. If another holds masks or annotations, this is no classification list: read "
            "it in a paddle.io.Dataset."
        )
    return found[0]


def _label_column(table: str, others: dict[str, list[str]]) -> list[str]:
    """The column of the labels, or none."""
    if boxes := [name for name in others if _BOX.fullmatch(fold(name))]:
        raise DataError(
            f"{table}: columns such as {boxes[0]!r} hold boxes or masks, {NO_CLASSES} To classify "
            "the whole images, name the column of their classes with label=."
        )
    found = [name for name in others if _LABEL.fullmatch(fold(name))]
    rest = [name for name in others if not _INDEX.fullmatch(fold(name))]
    keys = [name for name in others if fold(name).endswith(("_id", " id"))]  # such as `breed_id`
    likely = [name for name in rest if not _NO_CLASS.fullmatch(fold(name))]
    found = found or likely or [*keys, *rest]
    if len(found) == 1 and any(map(names_a_file, others[found[0]])):
        raise DataError(f"{table}: the column {found[0]!r} names further files, {NO_CLASSES}")
    doubtful = [n for n in found if _NO_CLASS.fullmatch(fold(n)) or _INDEX.fullmatch(fold(n))]
    if len(found) > 1 or (doubtful and not _LABEL.fullmatch(fold(found[0]))):
        raise DataError(
            f"{table}: the label could be {' or '.join(map(repr, found))[:300]}. Name it, as in "
            f"label={found[0]!r}; give a list of columns that hold 0 or 1 for several labels; or "
            "pass label=False for none."
        )
    return found
