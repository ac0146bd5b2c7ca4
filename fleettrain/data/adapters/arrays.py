"""Arrays in memory."""

from collections.abc import Generator
from typing import Any

import numpy as np

from fleettrain.data.plan import EMPTY, Batch, Plan, Reader
from fleettrain.data.sampler import ShardSampler
from fleettrain.errors import DataError
from fleettrain.utils import tree


def _as_arrays(field: Any) -> Any:
    """A list of values is one array; a tuple or a dict is several."""
    if isinstance(field, dict):
        return {name: _as_arrays(item) for name, item in field.items()}
    return tuple(map(_as_arrays, field)) if isinstance(field, tuple) else np.asarray(field)


def _rows(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    # `take` is the faster, but first copies the whole of an array that is not contiguous.
    return array.take(rows, 0) if array.flags.c_contiguous else array[rows]


class Arrays(Reader):
    """A tuple or dict of arrays with one row each per example. A batch is one indexing call."""

    def __init__(self, fields: Any) -> None:
        self._fields = _as_arrays(fields if isinstance(fields, tuple) else dict(fields))
        lengths = [len(array) if array.ndim else 0 for array in tree.leaves(self._fields)]
        if len(set(lengths)) != 1:
            raise DataError(f"the arrays must have equal numbers of rows, but have {lengths}")
        self._length = lengths[0]

    def count(self) -> int:
        return self._length

    def batches(self, plan: Plan) -> Generator[Batch, None, None]:
        for rows in ShardSampler(self._length, plan):
            data = tree.map_leaves(lambda array, rows=rows: _rows(array, rows), self._fields)
            yield Batch(data, len(rows)) if len(rows) else EMPTY
