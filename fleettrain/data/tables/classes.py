"""Labels that may be names, and the numbers that they keep from training on."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fleettrain.errors import ConfigError, DataError, suggest

MAX_LABEL = 2**31 - 1
MAX_NAME = 4096  # characters
_WHOLE = re.compile(r"(-?[0-9]+)\.0*")
_EXPONENT = re.compile(r"-?[0-9](\.[0-9]+)?[eE]\+0[0-9]")  # as numpy and spreadsheets write
_NUMBER = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


def class_name(label: object) -> str:
    """One spelling for a label, whichever format stored it."""
    name = unicodedata.normalize("NFC", str(label)).strip().rstrip("\0")
    if whole := _WHOLE.fullmatch(name):
        return whole[1]
    if _EXPONENT.fullmatch(name) and float(name).is_integer():
        return str(int(float(name)))
    return name.lower() if name in ("True", "TRUE", "False", "FALSE") else name


class Classes:
    """Numbers labels. Whole numbers stay as they are, and names count in sorted order.

    Args:
        labels: each row's label, as text.
        error: makes the error for a row and a cause.
        classes: the names, in the order of their numbers.
    """

    def __init__(
        self,
        labels: Sequence[str],
        error: Callable[[int, str], DataError],
        classes: Sequence[object] | None = None,
    ) -> None:
        self._error, self._stated = error, classes is not None
        distinct = dict.fromkeys(labels)
        if long := next((label for label in distinct if len(label) > MAX_NAME), None):
            cause = f"the label is longer than the limit of {MAX_NAME:,} characters"
            raise error(list(labels).index(long), f"{cause}. Check the label's column.")
        spelt = {label: class_name(label) for label in distinct}
        self._present = sorted(set(spelt.values()))
        places = {name: place for place, name in enumerate(self._present)}
        self._codes = np.array([places[spelt[label]] for label in labels], np.int64)
        if "" in places:
            raise self._refuse("", "the label is missing. Fill it in, or remove the row.")
        #: The number of each name, or None where the labels are numbers themselves.
        self._named: dict[str, int] | None = None
        self._least = 0  # the number of classes in training
        numeric = [name for name in self._present if _NUMBER.fullmatch(name)]
        self._numbered = all(map(_is_class_number, self._present))
        if classes is not None:
            named = numbering(classes)
            if self._numbered and not any(_NUMBER.fullmatch(name) for name in named):
                self._keep_numbers(named, "`classes`")
            else:
                self._renumber(named, "`classes`")
        elif self._numbered:
            self.numbers = np.array([*map(int, self._present)], np.int64)[self._codes]
        elif len(numeric) == len(self._present):
            odd = next(name for name in numeric if not _is_class_number(name))
            raise self._refuse(
                odd,
                f"{odd!r} is no class number from 0 to {MAX_LABEL}. If each value is a class, "
                f"list them with classes={self._present!r:.120}; otherwise remove such rows.",
            )
        elif len(numeric) > 2 * (len(self._present) - len(numeric)):
            odd = next(name for name in self._present if not _NUMBER.fullmatch(name))
            raise self._refuse(
                odd,
                f"{odd!r} is a name, but most labels are numbers. Correct it, or list all classes "
                "with classes=.",
            )
        else:
            self._check_spelling()
            self._renumber(places, "")
        #: The numbers as they are before `follow`, for a fingerprint.
        self.own_numbers = self.numbers

    @property
    def count(self) -> int:
        """The number of classes."""
        largest = max(self._named.values()) if self._named else int(self.numbers.max())
        return max(largest + 1, self._least)

    @property
    def names(self) -> list[str]:
        """The class names, in the order of their numbers."""
        if self._named:
            return sorted(self._named, key=self._named.__getitem__)
        return [*map(str, range(self.count))]

    def vocabulary(self) -> dict[str, Any]:
        return {"classes": dict(self._named)} if self._named else {"class count": self.count}

    def follow(self, vocabulary: dict[str, Any]) -> None:
        """Take the numbers that the training data gave its names."""
        named = _names_in(vocabulary)
        if not named:
            if "class count" in vocabulary and self._named and not self._stated:
                raise self._error(
                    0,
                    "these labels are names, but those of the training data were numbers. List "
                    "the names in the order of those numbers with classes=.",
                )
            self._least = vocabulary.get("class count", 0)
        elif self._stated:
            assert self._named is not None
            taken = set(named.values())
            for name, own in self._named.items():
                if named.get(name, own) != own or (name not in named and own in taken):
                    if any(map(_NUMBER.fullmatch, named.keys() - self._named.keys())):
                        return  # numbered folders say nothing about names
                    order = sorted(named, key=named.__getitem__)
                    raise self._error(
                        0,
                        f"classes= gives {name!r} the number {own}, which the training data did "
                        f"not. Leave classes= out, or pass {order!r:.300}.",
                    )
        elif self._numbered and not any(map(_NUMBER.fullmatch, named)):
            self._keep_numbers(named, "the training data")
        else:
            self._renumber(named, "the training data")

    def follow_in_training(self, vocabulary: dict[str, Any]) -> None:
        """`follow`, unless this is another task. New classes must leave the old numbers alone."""
        named = _names_in(vocabulary)
        new = [name for name in self._present if name not in named]
        if self._stated or len(new) == len(self._present):
            return
        if not new:
            self._renumber(named, "the training data")
        elif self._named and any(self._named.get(name) != n for name, n in named.items()):
            order = [*sorted(named, key=named.__getitem__), *new]
            raise self._refuse(
                new[0],
                f"{new[0]!r} is a new class, which would shift the numbers that the model has "
                f"learnt. To keep those, pass classes={order!r:.300}. For a new task, pass "
                "classes= in any order.",
            )

    def _check_spelling(self) -> None:
        """Refuse `cat` beside `Cat` or `cat.`, which would silently be two classes."""
        seen: dict[str, str] = {}
        for name in sorted(self._present, key=len):
            loose = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
            if len(loose) > 1 and (other := seen.setdefault(loose, name)) != name:
                raise self._refuse(
                    name,
                    f"{name!r} and {other!r} look like one class. Spell them alike, or if they "
                    "are two, list all classes with classes=.",
                )

    def _renumber(self, named: dict[str, int], source: str) -> None:
        for name in self._present:
            if name not in named:
                cause = f"{name!r} is not a class of {source}. {suggest(name, named)[:300]}"
                raise self._refuse(name, cause)
        self.numbers = np.array([named[name] for name in self._present], np.int64)[self._codes]
        self._named = named

    def _keep_numbers(self, named: dict[str, int], source: str) -> None:
        """The labels are already the numbers of these names."""
        if int(top := max(self._present, key=int)) > max(named.values()):
            raise self._refuse(
                top,
                f"{top} is past the {len(named)} classes of {source}. "
                "Correct it, or list all classes with classes=.",
            )
        self.numbers = np.array([*map(int, self._present)], np.int64)[self._codes]
        self._named = named

    def _refuse(self, name: str, cause: str) -> DataError:
        return self._error(int((self._codes == self._present.index(name)).argmax()), cause)


def numbering(classes: Sequence[object]) -> dict[str, int]:
    """The number of each name in a `classes=` option."""
    named = {class_name(name): number for number, name in enumerate(classes)}
    if isinstance(classes, str) or not named or len(named) < len(classes):
        raise ConfigError(f"classes must be a list of different names, not {classes!r:.200}")
    return named


def _is_class_number(name: str) -> bool:
    return bool(re.fullmatch("[0-9]{1,10}", name)) and int(name) <= MAX_LABEL


def _names_in(vocabulary: dict[str, Any]) -> dict[str, int]:
    named = vocabulary.get("classes") or {}
    return {class_name(name): number for name, number in named.items()}
