"""Any kind of data that the Trainer takes, as a reader."""

import os
from collections.abc import Mapping
from typing import Any

import paddle
from paddle.io import DataLoader, Dataset, IterableDataset, TensorDataset

from fleettrain.core.ragged import Ragged
from fleettrain.data.adapters.arrays import Arrays
from fleettrain.data.adapters.dataset import Indexed
from fleettrain.data.adapters.hugging_face import from_hugging_face
from fleettrain.data.adapters.loader import Loader
from fleettrain.data.adapters.rows import from_list, plain_row
from fleettrain.data.adapters.stream import Stream
from fleettrain.data.plan import Reader
from fleettrain.distributed.group import Group
from fleettrain.errors import DataError

_MOST_LABELS = 8  # of the same shape as the inputs, in a list of fields


def as_reader(
    data: Any, group: Group, keep_batches: bool = True, ordered: bool = False, inputs: float = 32
) -> Reader:
    """Wrap `data`.

    With `keep_batches`, a DataLoader's own batch sampler decides which rows share a batch. With
    `ordered`, the rows come in an order that the script can know, as `predict` needs. `inputs` is
    how many the model can take, which tells a list of rows from a list of fields.
    """
    if isinstance(data, Reader):
        return data
    if isinstance(data, DataLoader):
        if isinstance(data.dataset, IterableDataset):
            return Stream(data.dataset, group, data)
        return Loader(data, group, keep_batches, ordered)
    if isinstance(data, IterableDataset):
        return Stream(data, group)
    if type(data) is TensorDataset:
        return Arrays(tuple(data.tensors))
    if isinstance(data, Dataset):
        return Indexed(data)
    if reader := from_hugging_face(data, group):
        return reader
    if isinstance(data, Ragged):
        return Arrays((data,))
    if isinstance(data, tuple | Mapping):
        return Arrays(data)
    if isinstance(data, paddle.Tensor) or hasattr(data, "__array__"):
        return Arrays((data,))
    if isinstance(data, list):
        return from_list(data, inputs + _MOST_LABELS)
    is_path = isinstance(data, str | bytes | os.PathLike)
    if hasattr(type(data), "__len__") and hasattr(type(data), "__getitem__") and not is_path:
        return Indexed(data, plain_row)
    raise DataError(
        f"cannot read a {type(data).__name__}. Pass a tuple of arrays, a list of rows, a Dataset, "
        "IterableDataset or DataLoader, or a reader from fleettrain.data."
    )
