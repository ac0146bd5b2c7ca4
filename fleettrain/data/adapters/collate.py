"""From a list of rows to a batch."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import paddle

from fleettrain.core.ragged import Ragged
from fleettrain.data.plan import EMPTY, Batch
from fleettrain.errors import DataError
from fleettrain.utils import tree

Collate = Callable[[list[Any]], Any]


class Words(list[str]):
    """A row's list of texts, which is one value and not several fields."""


def stack(rows: Any) -> Any:
    """Paddle's default collation, with one numpy call per field."""
    first = rows[0]
    if isinstance(first, Ragged):
        return _join(rows)
    if isinstance(first, Words):
        return np.fromiter(map(list, rows), object, len(rows))
    if isinstance(first, tuple | list):
        fields = [stack(field) for field in zip(*rows, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else fields
    if isinstance(first, Mapping):
        return {name: stack([row[name] for row in rows]) for name in first}
    if isinstance(first, str | bytes):
        return list(rows)
    return paddle.stack(list(rows)) if isinstance(first, paddle.Tensor) else np.array(rows)


def _join(rows: list[Ragged]) -> Ragged:
    """A row's `lengths` is a number, [slots], or [1, slots] as in a batch of one."""
    rows = [checked_ragged(row) for row in rows]
    join = np.concatenate if rows[0].lengths.ndim == 2 else np.stack
    lengths = join([row.lengths for row in rows])
    if len(lengths) != len(rows):
        raise DataError("a row holds a Ragged of several rows. Give it lengths of shape [slots].")
    return Ragged(np.concatenate([row.ids for row in rows]), lengths)


def checked_ragged(ragged: Ragged) -> Ragged:
    """`ragged` as int64 arrays, if its lengths fit its ids."""
    ids, lengths = (np.asarray(part).astype(np.int64, copy=False) for part in ragged)
    if ids.ndim != 1 or lengths.ndim > 2 or lengths.sum() != len(ids) or (lengths < 0).any():
        raise DataError(
            f"a Ragged has ids of shape {list(ids.shape)}, and lengths of shape "
            f"{list(lengths.shape)} that add up to {lengths.sum()}. Lay the ids end to end, and "
            "count those of each row and slot in lengths."
        )
    return Ragged(ids, lengths)


def as_fields(data: Any) -> Any:
    several = isinstance(data, tuple | list | Mapping) and not isinstance(data, Ragged)
    return data if several else (data,)


def _row_counts(field: Any) -> Iterator[int]:
    if isinstance(field, Ragged):
        yield len(field.lengths)
    elif isinstance(field, list) and field and isinstance(field[0], str | bytes):
        yield len(field)
    elif isinstance(field, tuple | list | Mapping):
        for item in field.values() if isinstance(field, Mapping) else field:
            yield from _row_counts(item)
    elif len(getattr(field, "shape", ())):
        yield field.shape[0]


def collated(rows: list[Any], collate: Collate | None) -> Batch:
    if not rows:
        return EMPTY
    if collate:
        return Batch(as_fields(collate(rows)), len(rows))
    try:
        return Batch(as_fields(stack(rows)), len(rows))
    except DataError:
        raise
    except ValueError as error:
        raise DataError(
            "the rows of a batch differ in shape. Pad them, or pass a DataLoader with a collate_fn."
        ) from error


def ready_made(data: Any, collate: Collate | None) -> Batch:
    """An item that is a batch already, as in a DataLoader with `batch_size=None`."""
    data = as_fields(collate(data) if collate else data)
    if (rows := next(_row_counts(data), None)) is None:
        raise DataError("with batch_size=None each item must be a batch. Give a batch_size.")
    # The dataset may keep these arrays, and a model may write to its input.
    return Batch(
        tree.map_leaves(lambda v: v.copy() if isinstance(v, np.ndarray) else v, data), rows
    )
