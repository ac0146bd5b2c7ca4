"""The data sets of Hugging Face's `datasets`, which is never imported here."""

import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numpy as np
from paddle.io import IterableDataset

from fleettrain.data.adapters.dataset import Indexed
from fleettrain.data.adapters.rows import plain_row
from fleettrain.data.adapters.stream import Stream
from fleettrain.data.plan import EMPTY, Batch, Plan, Reader
from fleettrain.data.reach import one_shot, reachable
from fleettrain.distributed.group import Group
from fleettrain.errors import DataError


def is_hugging_face(data: Any, kind: str) -> bool:
    """Whether `data` is of the class `kind`. A script may have a `datasets.py` of its own."""
    found = getattr(sys.modules.get("datasets"), kind, None)
    return str(getattr(found, "__module__", "")).startswith("datasets.") and (
        hasattr(found, "with_format") and isinstance(data, found)  # type: ignore[arg-type]
    )


def from_hugging_face(data: Any, group: Group) -> Reader | None:
    """A reader, if `data` is theirs."""
    if is_hugging_face(data, "DatasetDict") or is_hugging_face(data, "IterableDatasetDict"):
        raise DataError(f"this holds the splits {list(data)}. Pass one, as in data['train']")
    if is_hugging_face(data, "IterableDataset"):
        return Stream(_Rows(data), group)
    if not is_hugging_face(data, "Dataset"):
        return None
    form = data.format
    if form["type"] in ("arrow", "pandas", "polars"):  # whose rows are tables
        data = data.with_format(None, form["columns"])
    elif form["type"] not in (None, "numpy") or form["format_kwargs"]:
        return Indexed(data, plain_row)  # a transform may augment, and gets a seed for each row
    names = data.column_names if form["output_all_columns"] else form["columns"]
    stored = all(_is_stored_as_it_is(data.features[name]) for name in names)
    return _Columns(data, names) if stored else Indexed(data, plain_row)


def _is_stored_as_it_is(feature: Any) -> bool:
    if hasattr(feature, "feature"):  # a list
        return _is_stored_as_it_is(feature.feature)
    return type(feature).__name__ in ("Value", "ClassLabel")


class _Columns(Indexed):
    """Takes a batch from the Arrow table at once, and makes no Python object of a number."""

    def __init__(self, dataset: Any, names: list[str]) -> None:
        super().__init__(dataset)
        self._table, self._names = dataset.with_format("arrow"), names

    def _batch(self, rows: list[int], plan: Plan) -> Batch:
        if not rows:
            return EMPTY
        table = self._table[rows]
        return Batch({n: _values(table[n].combine_chunks(), n) for n in self._names}, len(rows))


def _values(column: Any, name: str) -> Any:
    import pyarrow as pa

    shape, values, even = [len(column)], column, True
    while hasattr(values, "value_lengths"):
        lengths = values.value_lengths().fill_null(-1).to_numpy()
        even &= len(set(lengths.tolist())) <= 1 and not values.null_count
        shape.append(int(lengths[0]) if len(lengths) else 0)
        values = values.flatten()
    is_float = pa.types.is_floating(values.type)
    is_whole = pa.types.is_integer(values.type) or pa.types.is_boolean(values.type)
    if not (is_float or (is_whole and not values.null_count)):
        items = column.to_pylist()
        is_text = len(shape) == 1 and isinstance(items[0], str) and not column.null_count
        return items if is_text else np.fromiter(items, object, len(items))
    if not even:
        raise DataError(
            f"the rows of the column {name!r} differ in length. Pad them, take the column away "
            "with remove_columns, or pass a DataLoader with a collate_fn"
        )
    return values.to_numpy(zero_copy_only=False, writable=True).reshape(shape)


class _Rows(IterableDataset):
    # In a slot, where no probe reseeds its generators: its order follows from its seed and epoch.
    __slots__ = ("dataset", "one_shot", "sharded")

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.sharded = getattr(dataset, "sharded", None)
        # Only a generator of the script's can use rows up. The library's own queues are buffers.
        own = (value for value in reachable(dataset) if isinstance(value, FunctionType))
        self.one_shot = getattr(dataset, "one_shot", any(map(one_shot, own)))

    def set_epoch(self, epoch: int) -> None:
        self.dataset.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        return map(plain_row, self.dataset)
