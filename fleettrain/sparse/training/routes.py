"""Which ids of a batch a model gives to a table, as learned from look-ups that it has made."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import paddle

from fleettrain.compat.tensors import to_numpy
from fleettrain.core.ragged import Ragged

_INTEGERS = (paddle.int64, paddle.int32, paddle.int16, paddle.int8, paddle.uint8)
_NONE = np.empty(0, np.int64)


class Field:
    """Integers of a batch or of a look-up, as columns: a matrix's, or the slots of a `Ragged`."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @cached_property
    def _ids(self) -> np.ndarray:
        return _array(self._value.ids if isinstance(self._value, Ragged) else self._value)

    @cached_property
    def _slots(self) -> np.ndarray:
        """The slot of each id of a `Ragged`."""
        lengths = _array(self._value.lengths).reshape(-1)
        if lengths.sum() != self._ids.size or lengths.min(initial=0) < 0:
            return np.full(self._ids.size, -1)  # the look-up will say what is wrong
        return np.repeat(np.arange(lengths.size) % self.width, lengths)

    @cached_property
    def width(self) -> int:
        """The number of columns."""
        grid = self._value.lengths if isinstance(self._value, Ragged) else self._value
        return int(np.prod(grid.shape[1:]))

    def column(self, number: int | None) -> np.ndarray:
        """The ids of one column, or for None all ids."""
        if number is None:
            return self._ids.reshape(-1)
        if number >= self.width:
            return _NONE
        if isinstance(self._value, Ragged):
            return self._ids.reshape(-1)[self._slots == number]
        return self._ids.reshape(-1)[number :: self.width]


def _array(value: Any) -> np.ndarray:
    array = to_numpy(value) if isinstance(value, paddle.Tensor) else value
    return array.astype(np.int64, copy=False)


def _is_integers(value: Any) -> bool:
    if isinstance(value, paddle.Tensor):
        return value.dtype in _INTEGERS
    return isinstance(value, np.ndarray) and value.dtype.kind in "iu"


def fields_of(batch: Any) -> Iterator[Field]:
    """Each field of `batch` that could hold ids."""
    if _is_integers(batch) or (isinstance(batch, Ragged) and all(map(_is_integers, batch))):
        yield Field(batch)
    elif isinstance(batch, (tuple, list, Mapping)):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from fields_of(item)


class Route(NamedTuple):
    """A column of a batch, and what is done to it on its way to a table."""

    field: int
    column: int | None
    salt: int = 0  # as `per_slot` applies
    offset: int = 0  # as models add to put several vocabularies into one table

    def keys(self, fields: list[Field]) -> np.ndarray:
        """The ids that the table will be asked for."""
        ids = fields[self.field].column(self.column)
        return (ids ^ self.salt) + self.offset if self.salt or self.offset else ids


class Matcher:
    """Finds the ids of look-ups among the fields of the batch that they were made for."""

    def __init__(self, fields: list[Field]) -> None:
        self._columns: dict[Any, list[tuple[Route, np.ndarray]]] = {}
        for index, field in enumerate(fields):
            for column in None, *range(field.width if field.width > 1 else 0):
                ids = field.column(column)
                for name, pattern in _patterns(ids).items():
                    found = self._columns.setdefault((name, pattern), [])
                    found.append((Route(index, column), ids[:1]))

    def routes(self, looked_up: Field) -> list[Route]:
        """The routes that would have brought these ids, or as many of them as can be explained."""
        if whole := self._match(looked_up.column(None)):
            return whole
        columns = map(looked_up.column, range(looked_up.width))
        return [route for ids in columns for route in self._match(ids)]

    def _match(self, ids: np.ndarray) -> list[Route]:
        """Columns may be alike by chance. A wrong choice costs a request, and is then revised."""
        routes = []
        for name, pattern in _patterns(ids).items():
            for route, first in self._columns.get((name, pattern), ()):
                if name == "salt":
                    routes.append(route._replace(salt=(ids[:1] ^ first).item()))
                else:
                    routes.append(route._replace(offset=(ids[:1] - first).item()))
        return [route for route in routes if not (route.salt or route.offset)] or routes[:2]


def _patterns(ids: np.ndarray) -> dict[str, int]:
    """What a salt leaves unchanged, and what an offset does."""
    if not len(ids):
        return {}
    return {"salt": hash((ids ^ ids[0]).tobytes()), "offset": hash((ids - ids[0]).tobytes())}
