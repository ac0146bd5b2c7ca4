"""From a list of rows to a batch."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle

from fleettrain.data.plan import EMPTY, Batch
from fleettrain.errors import DataError
from fleettrain.utils import tree

Collate = Callable[[list[Any]], Any]


def stack(rows: Any) -> Any:
    """Paddle's default collation, with one numpy call per field."""
    first = rows[0]
    if isinstance(first, tuple | list):
        return [stack(field) for field in zip(*rows, strict=True)]
    if isinstance(first, Mapping):
        return {name: stack([row[name] for row in rows]) for name in first}
    if isinstance(first, str | bytes):
        return list(rows)
    return paddle.stack(list(rows)) if isinstance(first, paddle.Tensor) else np.array(rows)


def as_fields(data: Any) -> Any:
    return data if isinstance(data, tuple | list | Mapping) else (data,)


def collated(rows: list[Any], collate: Collate | None) -> Batch:
    if not rows:
        return EMPTY
    if collate:
        return Batch(as_fields(collate(rows)), len(rows))
    try:
        return Batch(as_fields(stack(rows)), len(rows))
    except ValueError as error:
        raise DataError(
            "the rows of a batch differ in shape. Pad them, or pass a DataLoader with a collate_fn."
        ) from error


def ready_made(data: Any, collate: Collate | None) -> Batch:
    """An item that is a batch already, as in a DataLoader with `batch_size=None`."""
    data = as_fields(collate(data) if collate else data)
    rows = next(leaf.shape[0] for leaf in tree.leaves(data) if len(getattr(leaf, "shape", ())))
    # The dataset may keep these arrays, and a model may write to its input.
    return Batch(
        tree.map_leaves(lambda v: v.copy() if isinstance(v, np.ndarray) else v, data), rows
    )
