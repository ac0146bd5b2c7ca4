"""Keeping the outputs of all batches in little more memory than their joined result."""

from array import array
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from fleettrain.core.ragged import Ragged
from fleettrain.trainer.predict.join import Part, join, keys_of, may_be_rows, pieces, rebuilt


class Collector:
    """Gives what `join` would, but copies arrays of rows into their result as they come.

    Once a batch has another form than the first, the parts are kept as they are, for `join`.

    Args:
        expected: the number of rows to come, if that is known.
    """

    def __init__(self, expected: int | None) -> None:
        self._expected = expected or 0
        self.sizes = array("I")  # the rows of each part
        self._filled = 0
        self._form: Any = None
        self._array: np.ndarray | None = None
        self._items: dict[Any, Collector] = {}
        self._shell: Any = None  # the container of the items, without them
        self._parts: list[Part] = []

    def add(self, part: Part) -> None:
        value, rows = part
        form = _form(part)
        if not self.sizes:
            self._begin(part, form)
        elif self._form is not None and form != self._form:
            self._parts = self.parts()
            self._form, self._array, self._items = None, None, {}
        if self._array is not None:
            if (end := self._filled + rows) > len(self._array):
                self._resize(self._array, end + end // 8)
            self._array[self._filled : end] = value
        elif self._items:
            for key, item in self._items.items():
                item.add(Part(value[key], rows))
        else:
            self._parts.append(part)
        self.sizes.append(rows)
        self._filled += rows

    def parts(self, most: int | None = None) -> list[Part]:
        """The first parts, or all, as they were added."""
        sizes = self.sizes[:most]
        if self._array is not None:
            ends = zip(accumulate(sizes), sizes, strict=True)
            return [Part(self._array[end - rows : end], rows) for end, rows in ends]
        if not self._items:
            return self._parts[:most]
        each = zip(*(item.parts(most) for item in self._items.values()), strict=True)
        return [Part(self._whole([p.value for p in parts]), parts[0].rows) for parts in each]

    def result(self, trials: list[Part], name: str = "the output") -> Any:
        """Join all that was added. The arguments are those of `join`."""
        if self._array is not None and all(_form(trial) == self._form for trial in trials):
            self._resize(self._array, self._filled)
            return self._array
        if not self._items:
            return join(self.parts(), trials, name)
        items = self._items.items()
        return self._whole([c.result(pieces(trials, k), f"{name}[{k!r}]") for k, c in items])

    def _begin(self, part: Part, form: Any) -> None:
        value, self._form = part.value, form
        if form is None or (not isinstance(value, np.ndarray) and may_be_rows(*part)):
            self._form = None
        elif isinstance(value, np.ndarray):
            self._array = np.empty((self._expected, *value.shape[1:]), value.dtype)
        else:
            self._items = {key: Collector(self._expected) for key in keys_of(value)}
            self._shell = rebuilt(value, self._items, [None] * len(value))

    def _whole(self, items: list[Any]) -> Any:
        return rebuilt(self._shell, self._items, items)

    @staticmethod
    def _resize(kept: np.ndarray, rows: int) -> None:
        # In place, where the system moves large blocks without a copy. No view is in use by then.
        kept.resize((rows, *kept.shape[1:]), refcheck=False)


def _form(part: Part) -> Any:
    """What batches must share to be collected together, or None for what cannot be."""
    value, rows = part
    if isinstance(value, np.ndarray):
        plain = value.shape[:1] == (rows,) and value.dtype.kind in "biufc"
        return (value.dtype.str, value.shape[1:]) if plain else None
    several = isinstance(value, tuple | list | Mapping) and not isinstance(value, Ragged)
    return (type(value), list(keys_of(value))) if several and value else None
