"""Images named in a list: lines of `path label`, or a table."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import numpy as np
from typing_extensions import Unpack

from fleettrain.data.files import TextFile
from fleettrain.data.images.list_lines import Blame, Listing, read_lines
from fleettrain.data.images.list_tables import header_of, read_table
from fleettrain.data.images.reader import ImageOptions, Images
from fleettrain.data.images.roots import Roots
from fleettrain.data.tables.classes import Classes, class_name, numbering
from fleettrain.data.tables.table import TableSource, locate
from fleettrain.data.tables.text_files import FieldCountError
from fleettrain.errors import ConfigError, DataError


class ImageList(Images):
    """The images of one or more list files. A list of bare paths serves for `predict`.

    A batch is float32 [rows, 3, size, size] and the labels: int64 [rows], or with several labels
    for an image, float32 [rows, classes] of 0 and 1. `paths` lists the files in the order that
    `predict` returns them.

    Args:
        path: a file with one `path label` a line, or a table with a header (CSV, TSV, JSON Lines,
            Parquet); a glob or list of those; or a DataFrame.
        root: where relative paths start. Left out, that is the list's folder or the list's path
            without its extension, whichever holds the images.
        size: the side of the square images in a batch, in pixels.
        image: the column of the paths, where that is in doubt. Without a header, its number from 0.
        label: likewise for the labels. Several columns of 0 and 1 are several labels, and False
            reads none.
        classes: the class names in the order of their numbers. Left out, numbers stay as they are,
            and names are numbered as in the data that the model was trained on, or else sorted.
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
        path: TableSource,
        root: str | os.PathLike[str] | None = None,
        size: int = 224,
        *,
        image: str | int | None = None,
        label: str | int | Sequence[str] | Literal[False] | None = None,
        classes: Sequence[str] | None = None,
        **options: Unpack[ImageOptions],
    ) -> None:
        paths: list[str] = []
        listings: list[Listing] = []
        files: list[Any] = locate(path)
        for file in files or [path]:
            roots = Roots(file if files else f"the {type(path).__name__}", root)
            if (listing := _read(file, bool(files), roots, image, label)).names:
                listings.append(listing)
                paths += roots.paths(listing.names)
        if not paths:
            raise DataError(f"{path}: the list has no rows. Write a line for each image")

        error = partial(_error, [(len(each.names), each.error) for each in listings])
        values: list[Any] = [value for listing in listings for value in listing.labels]
        self._classes: Classes | None = None
        self._flagged: list[str] = []  # the classes of a list with several labels for an image
        self._named, labels = False, None
        for row, value in enumerate(values):
            if type(value) is not type(values[0]):
                some = "a label and others have none" if None in (value, values[0]) else "one label"
                raise error(row, f"some lines have {some}. Give every line the form of the first")
        if isinstance(values[0], list):
            labels = _flags(values, error)
            names = classes or listings[0].columns or range(labels.shape[1])
            self._flagged = list(numbering(list(names)))
            self._named = not isinstance(names, range)
            if len(names) != labels.shape[1]:
                raise error(
                    0,
                    f"there are {labels.shape[1]} labels, but {len(names)} classes. "
                    "Give classes= one name for each label",
                )
        elif values[0] is not None:
            self._classes = Classes(values, error, classes)
            self._named, labels = "classes" in self._classes.vocabulary(), self._classes.numbers
            if self._named and classes is None:
                _check_single(values, error)
        super().__init__(paths, labels, size, **options)

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of their numbers."""
        return self._classes.names if self._classes else list(self._flagged)

    @property
    def num_classes(self) -> int:
        """How many outputs a classifier of these images needs."""
        return self._classes.count if self._classes else len(self._flagged)

    def vocabulary(self) -> dict[str, Any]:
        return {**super().vocabulary(), **self._numbering()}

    def _numbering(self) -> dict[str, Any]:
        if self._named:
            return (
                self._classes.vocabulary()
                if self._classes
                else {"classes": numbering(self.classes)}
            )
        if not self._classes:
            return {}
        by_number = {str(label): label for label in np.unique(self.labels).tolist()}
        return {"folders": self._folders() or by_number}

    def follow(self, vocabulary: dict[str, Any]) -> None:
        if self._classes and self._named:
            folders = vocabulary.get("folders")  # the training data was a list of numbers
            if folders and folders.keys() >= set(self.classes):
                vocabulary = {"classes": folders}
            self._classes.follow({**vocabulary, "class count": 0} if folders else vocabulary)
            self.labels = self._classes.numbers[self._rows]
        elif self._classes:
            self._check_folders(vocabulary)
        elif self._named:
            trained = vocabulary.get("classes") or {}
            if trained and self.classes != (order := sorted(trained, key=trained.__getitem__)):
                raise DataError(f"the labels were {order!r:.300} in training. Keep that order.")

    def follow_in_training(self, vocabulary: dict[str, Any]) -> None:
        """Numbers state the labels. Names keep the numbers that the model has learnt."""
        if self._classes and self._named:
            self._classes.follow_in_training(vocabulary)
            self.labels = self._classes.numbers[self._rows]
        elif self._named and set(self.classes) == set(vocabulary.get("classes", ())):
            self.follow(vocabulary)

    def _check_folders(self, vocabulary: dict[str, Any]) -> None:
        classes = vocabulary.get("classes")
        folders = self._folders() if classes else {}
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

    def _folders(self) -> dict[str, int]:
        """The label of each folder's images. Nothing if a folder mixes labels."""
        folders = (os.path.basename(os.path.dirname(path)) for path in self.paths)
        pairs = set(zip(folders, self.labels.tolist(), strict=True))
        return by_folder if len(by_folder := dict(sorted(pairs))) == len(pairs) else {}


def _read(source: Any, is_file: bool, roots: Roots, image: Any, label: Any) -> Listing:
    stated = [option for option in (image, label) if option is not None and option is not False]
    places = [option for option in stated if isinstance(option, int)]
    header = header_of(TextFile(source), roots) if is_file else []
    if label is True or any(place < 0 for place in places) or (places and header is not None):
        raise ConfigError(
            "image= and label= take the names of columns, or their numbers from 0 in a list "
            f"without a header, not {places[0]!r}"
        )
    if header is None and len(places) == len(stated):
        return read_lines(TextFile(source), roots, image, label)
    if places:
        raise ConfigError("Give both image= and label= as names, or both as numbers.")
    try:
        return read_table(source, header or (), roots, image, label)
    except FieldCountError:
        if stated or len(header or ()) != 2:
            raise
        with suppress(DataError):  # paths with commas but no quotes: the label ends the line
            listing = read_lines(TextFile(source), roots, None, label)
            if all(map(roots.has, listing.names)):
                return listing
        raise


def _error(lists: list[tuple[int, Blame]], row: int, cause: str) -> DataError:
    """The error for a row of several lists, each of which comes with its length."""
    for count, error in lists:
        if row < count:
            return error(row, cause)
        row -= count
    raise IndexError(row)


def _flags(values: list[list[str]], error: Blame) -> np.ndarray:
    meanings = {"0": 0, "1": 1, "false": 0, "true": 1}
    spelt = {flag: meanings.get(class_name(flag)) for flag in set().union(*values)}
    for row, flags in enumerate(values):
        if len(flags) != len(values[0]) or any(spelt[flag] is None for flag in flags):
            raise error(
                row,
                f"expected {len(values[0])} labels of 0 or 1, but found {flags!r:.200}. "
                "Correct or remove the row",
            )
    return np.array([[spelt[flag] for flag in flags] for flags in values], np.float32)


def _check_single(values: list[str], error: Blame) -> None:
    """Refuse names such as `cat dog` or `3 17`, as each combination would become a class."""
    distinct = dict.fromkeys(values)
    for value in distinct:
        parts = re.findall(r"[^\s,;|\[\]'\"]+", value)
        if len(parts) > 1 and all(part in distinct or part.isdigit() for part in parts):
            raise error(
                values.index(value),
                f"{value!r:.80} could be one class or several. For several, give each class a "
                "column of 0 and 1. If it is one, list all classes with classes=.",
            )
