"""Images in one sub-folder per class."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import Unpack

from fleettrain.data.images.reader import ImageOptions, Images
from fleettrain.errors import ConfigError, DataError, suggest
from fleettrain.utils.log import say

# The last few cannot be decoded. They count as images so that they fail, and do not go missing.
_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".avif", ".jxl", ".jp2"),
)
_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "lost+found", "_SUCCESS", "Thumbs.db"}
_SPLITS = {"val", "valid", "validation", "test"}


class ImageFolder(Images):
    """The images under `root`. Without sub-folders they have no labels, and serve for `predict`.

    A batch is float32 [rows, 3, size, size] and int64 labels. `paths` lists the files in the order
    that `predict` returns them.

    Args:
        root: a folder with one sub-folder for each class.
        size: the side of the square images in a batch, in pixels.
        classes: the class names in the order of their numbers. Left out, they are numbered as in
            the data that the model was trained on, or else by sorted name.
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
        train = ImageFolder("pets/train")
        Trainer(ResNet50(train.num_classes)).fit(train, ImageFolder("pets/val"), epochs=5)
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        size: int = 224,
        *,
        classes: Sequence[str] | None = None,
        **options: Unpack[ImageOptions],
    ) -> None:
        self.root = Path(root).expanduser().absolute()
        entries = _entries(str(self.root))
        folders = [entry for entry in entries if entry.is_dir()]
        names = [folder.name for folder in folders]
        if "train" in names and _SPLITS.intersection(names) and classes is None:
            raise DataError(f"{root} holds splits, not classes. Give {self.root / 'train'}.")

        paths, labels = [], []
        ignored = [entry.path for entry in entries if not entry.is_dir()]
        for label, folder in enumerate(folders):
            for path in _files(folder.path, {os.path.realpath(self.root)}):
                if is_image(path):
                    paths.append(path)
                    labels.append(label)
                else:
                    ignored.append(path)
        if not paths:
            paths, ignored, names = list(filter(is_image, ignored)), [], []
        if not paths:
            raise DataError(
                f"{root} has no images: no files named .jpg, .png or the like. "
                "Give the folder that holds one sub-folder for each class"
            )
        if ignored:
            say(
                f"ignoring {len(ignored)} files that are outside the class folders or not named "
                f"like images, such as {ignored[0]}"
            )

        super().__init__(paths, labels or None, size, **options)
        self._numbers = {name: number for number, name in enumerate(names)}
        self._stated, self._present = classes is not None, {names[label] for label in labels}
        if classes is not None:
            if isinstance(classes, str) or len(set(classes)) < len(classes):
                raise ConfigError(
                    f"classes must be a list of different names, not {classes!r:.200}"
                )
            self._renumber({str(name): number for number, name in enumerate(classes)}, "`classes`")
            self._own_labels = self.labels

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of their numbers."""
        return sorted(self._numbers, key=self._numbers.__getitem__)

    @property
    def num_classes(self) -> int:
        """How many outputs a classifier of these images needs."""
        return max(self._numbers.values(), default=-1) + 1

    def vocabulary(self) -> dict[str, Any]:
        return {**super().vocabulary(), "classes": dict(self._numbers)}

    def follow(self, vocabulary: dict[str, Any]) -> None:
        # A list has no class names, but its folders may each hold one label.
        names = vocabulary.get("classes")
        if not (numbers := names or vocabulary.get("folders")):
            return
        if self._stated and self.labelled:
            taken = {number: name for name, number in (names or {}).items()}
            for name in sorted(self._present):
                own = self._numbers[name]
                if numbers.get(name, own) != own or (name not in numbers and own in taken):
                    theirs = numbers.get(name, f"{taken.get(own)!r} that number")
                    raise DataError(
                        f"{self.root}: classes= gives {name!r} the number {own}, but the training "
                        f"data gave {'it ' * (name in numbers)}{theirs}. Leave classes= out, or "
                        "list the classes in the order of the training data."
                    )
        elif not self._stated:
            self._renumber(numbers, "the training data")

    def follow_in_training(self, vocabulary: dict[str, Any]) -> None:
        numbers = vocabulary.get("classes") or vocabulary.get("folders") or {}
        known, new = self._present & numbers.keys(), self._present - numbers.keys()
        if self._stated or not known:  # the script's own numbers, or another task
            return
        if not new:
            self._renumber(numbers, "the training data")
        elif any(self._numbers.get(name) != number for name, number in numbers.items()):
            order = [*sorted(numbers, key=numbers.__getitem__), *sorted(new)]
            raise DataError(
                f"{self.root} has new classes, such as {min(new)!r}, which would shift the numbers "
                f"that the model has learnt. To keep those, pass classes={order!r:.300}. For a new "
                "task, pass classes= in any order."
            )

    def _renumber(self, numbers: dict[str, int], source: str) -> None:
        if self.labelled:
            labels = np.empty_like(self.labels)
            start = len(os.path.join(self.root, ""))
            for row, path in enumerate(self.paths):
                name = path[start:].partition(os.sep)[0]
                if name not in numbers:
                    raise DataError(
                        f"{self.root / name} is not a class of {source}. "
                        f"{suggest(name, numbers)[:300]}"
                    )
                labels[row] = numbers[name]
            self.labels = labels
        self._numbers = numbers


def is_image(path: str) -> bool:
    return path.lower().endswith(_EXTENSIONS)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            shown = [e for e in entries if not e.name.startswith(".") and e.name not in _CLUTTER]
    except OSError as error:
        raise DataError(
            f"{folder}: cannot list the folder: {error.strerror}. "
            "Check the path, and that you may read it"
        ) from None
    return sorted(shown, key=lambda entry: os.fsencode(entry.name))  # the same in any locale


def _files(folder: str, parents: set[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in parents:  # a link that leads back up
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files(entry.path, parents | {real})
        else:
            yield entry.path
