"""Any kind of data that the Trainer takes, as a reader."""

from collections.abc import Mapping
from typing import Any

import paddle
from paddle.io import DataLoader, Dataset, IterableDataset, TensorDataset

from fleettrain.core.ragged import Ragged
from fleettrain.data.adapters.arrays import Arrays
from fleettrain.data.adapters.dataset import Indexed
from fleettrain.data.adapters.loader import Loader
from fleettrain.data.adapters.stream import Stream
from fleettrain.data.plan import Reader
from fleettrain.distributed.group import Group
from fleettrain.errors import DataError


def as_reader(data: Any, group: Group, keep_batches: bool = True, ordered: bool = False) -> Reader:
    """Wrap `data`.

    With `keep_batches`, a DataLoader's own batch sampler decides which rows share a batch. With
    `ordered`, the rows come in an order that the script can know, as `predict` needs.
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
    if isinstance(data, Ragged):
        return Arrays((data,))
    if isinstance(data, tuple | Mapping):
        return Arrays(data)
    if isinstance(data, paddle.Tensor) or hasattr(data, "__array__"):
        return Arrays((data,))
    if isinstance(data, list) and all(hasattr(f, "shape") or type(f) is Ragged for f in data):
        return Arrays(tuple(data))
    raise DataError(
        f"cannot read a {type(data).__name__}. Pass a tuple of arrays, a paddle.io.Dataset, "
        "IterableDataset or DataLoader, or a reader from fleettrain.data."
    )
