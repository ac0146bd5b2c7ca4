"""Arrays in memory."""

from collections.abc import Generator, Mapping
from typing import Any

import numpy as np

from fleettrain.core.ragged import Ragged
from fleettrain.data.adapters.collate import checked_ragged
from fleettrain.data.digests import array_signature, rows_signature, spread
from fleettrain.data.frames import columns_of, reordering
from fleettrain.data.plan import EMPTY, Batch, Plan, Reader
from fleettrain.data.probing import PROBED_ROWS, named_fields
from fleettrain.data.sampler import ShardSampler
from fleettrain.errors import DataError
from fleettrain.utils import tree


class _RaggedRows:
    """A `Ragged` whose rows can be picked."""

    def __init__(self, ragged: Ragged) -> None:
        self.ids, self.lengths = checked_ragged(ragged)
        self.shape = self.lengths.shape
        self._counts = self.lengths.sum(1) if self.lengths.ndim == 2 else self.lengths
        self._starts = self._counts.cumsum() - self._counts

    def __getitem__(self, rows: np.ndarray) -> Ragged:
        counts = self._counts[rows]
        shifts = np.repeat(self._starts[rows] - counts.cumsum() + counts, counts)
        return Ragged(self.ids[shifts + np.arange(len(shifts))], self.lengths[rows])


def _as_arrays(field: Any) -> Any:
    """A list of values is one array; a tuple or a dict is several."""
    if isinstance(field, Ragged):
        return _RaggedRows(field)
    if isinstance(field, Mapping):
        return {name: _as_arrays(item) for name, item in field.items()}
    if isinstance(field, tuple):
        items = map(_as_arrays, field)
        return type(field)(*items) if hasattr(field, "_fields") else tuple(items)
    if hasattr(field, "toarray") and hasattr(field, "nnz"):
        raise DataError(
            "a sparse matrix is no array. Pass matrix.toarray(), or its ids as a Ragged"
        )
    if columns_of(field) and all(getattr(own, "kind", "O") in "biuf" for own in field.dtypes):
        array = np.asarray(field)  # of objects, if numbers stand beside flags or may be missing
        return field.to_numpy(float, na_value=np.nan) if array.dtype == object else array
    try:
        return np.asarray(field)
    except ValueError as error:
        raise DataError(
            "the rows of a field differ in shape. Pad them, or pass ids as a Ragged(ids, lengths)."
        ) from error


def _rows(array: np.ndarray | _RaggedRows, rows: np.ndarray) -> Any:
    # `take` is the faster, but first copies the whole of an array that is not contiguous.
    if isinstance(array, np.ndarray) and array.flags.c_contiguous:
        return array.take(rows, 0)
    return array[rows]


class Arrays(Reader):
    """A tuple or dict of arrays with one row each per example. A batch is one indexing call."""

    def __init__(self, fields: Any) -> None:
        self._fields = _as_arrays(fields)
        lengths = [array.shape[0] if array.shape else 0 for array in tree.leaves(self._fields)]
        if len(set(lengths)) != 1:
            raise DataError(
                f"the arrays must have equal numbers of rows, but have {lengths}. "
                "Put the rows on the first axis of each"
            )
        self._length = lengths[0]
        found = {name: columns_of(field) for name, field in named_fields(fields)}
        self._frames = {name: columns for name, columns in found.items() if columns}

    def vocabulary(self) -> dict[str, Any]:
        return {"frames": dict(self._frames)} if self._frames else {}

    def follow(self, vocabulary: dict[str, Any]) -> None:
        """Put the columns of a DataFrame in the order that the model has learned."""
        arrays, ordered = dict(named_fields(self._fields)), {}
        for name, own in self._frames.items():
            if places := reordering(own, vocabulary.get("frames", {}).get(name, own)):
                ordered[id(arrays[name])] = arrays[name][:, places]
                self._frames[name] = [own[place] for place in places]
        if ordered:
            self._fields = tree.map_leaves(lambda a: ordered.get(id(a), a), self._fields)

    def count(self) -> int:
        return self._length

    def fingerprint(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, array in named_fields(self._fields):
            parts = [array] if isinstance(array, np.ndarray) else [array.ids, array.lengths]
            if isinstance(array, np.ndarray) and array.shape:  # as a Dataset of them would give it
                found[name] = rows_signature(array[r] for r in spread(self._length, PROBED_ROWS))
            found[f"the values of {name}"] = [array_signature(part) for part in parts]
        return found

    def batches(self, plan: Plan) -> Generator[Batch, None, None]:
        for rows in ShardSampler(self._length, plan):
            data = tree.map_leaves(lambda array, rows=rows: _rows(array, rows), self._fields)
            yield Batch(data, len(rows)) if len(rows) else EMPTY
