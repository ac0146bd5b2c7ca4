"""Lists without a header. The first line shows which form all of them have."""

import os
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from typing import NamedTuple

from fleettrain.data.files import BLANK, BOM, TextFile
from fleettrain.data.images.folder import is_image
from fleettrain.data.images.roots import Roots
from fleettrain.data.tables.classes import MAX_LABEL
from fleettrain.errors import DataError

MAX_LINE_BYTES = 8192

_GAP = " \t,;"
_TO_SPACES = str.maketrans(_GAP, " " * len(_GAP))
_LABEL = re.compile(r"([0-9]{1,10})(?:\.0*)?")
_NUMBER = re.compile(r"[-+]?\.?[0-9][0-9.e-]*")
_EXTENSION = re.compile(r"\.[a-zA-Z][a-zA-Z0-9]{1,4}\Z")
_AFTER_PATH = re.compile(r"\.(?:jpe?g|png|bmp|gif|tiff?|webp|ppm)\"?(?=[ \t,;])", re.IGNORECASE)
_FIELD = re.compile(r"([^ \t,;]+)[ \t,;]+(.+)")
_FLAGS = re.compile(r"(.+?)[ \t]+([01](?:,[01])+)")
_FILE = re.compile(r"\.(xml|json|txt|mat|npy|npz|pts|nii(\.gz)?)\Z", re.IGNORECASE)
_HEADERS = {"label", "class", "class_id", "target", "category"}
NO_CLASSES = "so this is no classification list. Read it in a paddle.io.Dataset."

Label = str | list[str] | None  # a class, or a 0 or 1 for each class
Blame = Callable[[int, str], DataError]  # makes the error for a row and a cause
Form = Callable[[str], tuple[str, Label]]


class Listing(NamedTuple):
    """What one list holds."""

    names: list[str]
    labels: list[Label]
    error: Blame
    columns: list[str] | None = None  # the classes, where each has a column


class _Unfit(Exception):
    """A line is not of the list's form."""


def lines(file: TextFile) -> Iterator[tuple[int, str]]:
    """The offset and text of each line that is not blank."""
    with closing(file.blocks(1 << 20)) as blocks:
        for offset, block in blocks:
            for line in block.split(b"\n"):
                if text := line.removeprefix(BOM).rstrip(BLANK).lstrip(b" \t"):
                    if len(text) > MAX_LINE_BYTES or b"\0" in text or b"\r" in text:
                        cause = f"the line is longer than the limit of {MAX_LINE_BYTES} bytes"
                        raise file.error(offset, cause)
                    yield offset, os.fsdecode(text.replace(b"\\", b"/"))
                offset += len(line) + 1


def names_a_file(text: str) -> bool:
    return is_image(text) or bool(_FILE.search(text))


def read_lines(
    file: TextFile, roots: Roots, image: int | None, label: int | bool | None
) -> Listing:
    """`image` and `label` are the numbers of fields, if the script states them."""
    listing = Listing([], [], partial(_error, file, offsets := array("q")))
    found = lines(file)
    first = next(found, None)
    if first and _is_header(first[1], roots):
        first = next(found, None)
    if not first:
        return listing
    stated = image is not None or not (label is None or label is False)
    form = _by_place(first[1], roots, image, label) if stated else _form(first[1], roots)
    for offset, line in chain([first], found):
        try:
            name, value = form(line)
        except _Unfit as unfit:
            raise file.error(offset, str(unfit)) from None
        offsets.append(offset)
        listing.names.append(name.strip('"'))
        listing.labels.append(None if label is False else value)
    if form is _label_first and label is not False and len(offsets) > 2:
        numbers = [*map(str, range(len(offsets) + 1))]
        if listing.labels in (numbers[:-1], numbers[1:]):
            fix = "Pass label=0 if they are labels, or label=False if not."
            raise listing.error(0, f"the numbers before the paths may just count the rows. {fix}")
    return listing


def _error(file: TextFile, offsets: Sequence[int], row: int, cause: str) -> DataError:
    return file.error(offsets[row], cause)


def _is_header(line: str, roots: Roots) -> bool:
    name, last = _last_field(line)
    if last.lower() in _HEADERS and "." not in name:
        return True
    plain = not re.search(r"[./]", line) and not re.match(r"[-+]?[0-9]", last)
    return plain and not any(map(roots.has, (line, name, last)))


def _last_field(line: str) -> tuple[str, str]:
    cut = line.translate(_TO_SPACES).rfind(" ") + 1
    return line[:cut].rstrip(_GAP), line[cut:].strip('"')


def _after_path(line: str) -> tuple[str, str]:
    """The image's path, and what follows. Without an extension, the path ends at the last gap."""
    end = _AFTER_PATH.search(line)
    return (line[: end.end()], line[end.end() :]) if end else _last_field(line)


def _form(line: str, roots: Roots) -> Form:
    def usual(line: str) -> tuple[str, Label]:
        return _usual(line, roots)

    name, last = _last_field(line)
    if roots.has(line.strip('"')):
        return usual if _EXTENSION.search(last) else lambda line: (line, None)
    if roots.has(name.strip('"')) and _NUMBER.fullmatch(last):
        return usual
    if _FLAGS.fullmatch(line):
        return _flags
    field = _FIELD.fullmatch(line)
    if field and not names_a_file(field[1].strip('"')) and roots.has(field[2].strip('"')):
        return _label_first
    rest = _after_path(line)[1].strip(_GAP + '"')
    named = rest and not _NUMBER.fullmatch(last) and not names_a_file(last)
    return (
        _class_name
        if named and (_AFTER_PATH.search(line) or not _EXTENSION.search(last))
        else usual
    )


def _usual(line: str, roots: Roots) -> tuple[str, Label]:
    """`path 3`, or a bare path."""
    name, last = _last_field(line)
    label = None
    if name and (match := _LABEL.fullmatch(last)) and int(match[1]) <= MAX_LABEL:
        label = match[1]
    elif _EXTENSION.search(last):
        name = line
    else:
        raise _Unfit(
            f"expected a path and then a label from 0 to {MAX_LABEL}, but found {line[-200:]!r}. "
            "Give every line one class number, or every line one class name."
        )
    if _AFTER_PATH.search(name) and not roots.has(name.strip('"')):
        raise _several(line)
    field = _FIELD.fullmatch(name) if name[0].isdigit() else None
    if field and not roots.has(name) and roots.has(field[2].strip('"')):
        raise _Unfit(
            "a label or row number comes before the path. Say which field is the label, counting "
            "from 0, as in label=2."
        )
    return name, label


def _several(line: str) -> _Unfit:
    if names_a_file(last := _last_field(line)[1]):
        return _Unfit(f"the path is followed by another file, {last!r:.200}, {NO_CLASSES}")
    return _Unfit(
        "several fields follow the path. If one is the class, say which, counting from 0, as in "
        "label=1. Several labels take the form `path 0,1,0` on every line. Read boxes in a "
        "paddle.io.Dataset."
    )


def _flags(line: str) -> tuple[str, Label]:
    """PaddleClas's form for several labels: `path 0,1,0,1`."""
    if not (match := _FLAGS.fullmatch(line)):
        raise _Unfit("expected a path and then a 0 or 1 for each class, as on the first line")
    return match[1], match[2].split(",")


def _label_first(line: str) -> tuple[str, Label]:
    if not (match := _FIELD.fullmatch(line)):
        raise _Unfit("expected a label and then a path, as on the first line")
    return match[2], match[1].strip('"')


def _class_name(line: str) -> tuple[str, Label]:
    path, rest = _after_path(line)
    name = rest.strip(_GAP)
    if not (path and name):
        raise _Unfit("some lines have a label and others have none. Label every line, or none")
    quoted = name[0] == name[-1] == '"' and name.count('"') == 2
    others = "\t" if rest[0] == "\t" else "\t,;"  # ImageNet's names hold commas
    numbers = len(words := name.split()) > 1 and rest[0] == " " and _NUMBER.fullmatch(words[0])
    if not quoted and (numbers or names_a_file(name) or any(gap in name for gap in others)):
        raise _several(line)
    return path, name.strip('"')


def _by_place(first: str, roots: Roots, image: int | None, label: int | bool | None) -> Form:
    gap = next((gap for gap in "\t;," if gap in first), None)

    def split(line: str) -> list[str]:
        return [field.strip(' "') for field in line.split(gap)]

    fields = split(first)
    others = [place for place in range(len(fields)) if label is False or place != label]
    if image is None:
        image = next((place for place in others if roots.has(fields[place])), (*others, 0)[0])
    others = [place for place in others if place != image]
    unsettled = label is None
    if label is None:
        label = others[0] if others else False

    def form(line: str) -> tuple[str, Label]:
        if len(values := split(line)) != len(fields):
            raise _Unfit(
                f"expected {len(fields)} fields, but found {len(values)}. "
                "Give every line the form of the first"
            )
        if max(image, label) >= len(values):
            raise _Unfit(
                f"there is no field {max(image, label)}; they count from 0. "
                "Correct image= or label="
            )
        if len(others) > 1 and unsettled:
            raise _several(line)
        return values[image], None if label is False else values[label]

    return form
