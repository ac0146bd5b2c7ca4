"""Running our own reading code in the worker processes that a user's DataLoader asks for."""

import sys
from collections import namedtuple
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import paddle
from paddle.io import DataLoader, Dataset

from fleettrain.compat.loader import shut_down, watch_worker_info

# What Paddle's shared memory gives back as it was. It reads uint16 as bfloat16.
_SHARED = set(map(np.dtype, ("bool", "uint8", "int32", "int64", "float32", "float64")))


@dataclass
class _Sealed:
    """Paddle takes tuples and dicts apart, but lets an object that it does not know through."""

    value: Any


@dataclass
class _Shared:
    """In place of an array that goes through shared memory."""

    index: int


@dataclass
class _LocalTuple:
    """In place of a namedtuple whose class another process cannot import."""

    name: str
    fields: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _as_tuple, (self.name, self.fields)


def _pack(node: Any, shared: list[Any] | None) -> Any:
    if isinstance(node, paddle.Tensor) and node.dtype != paddle.bfloat16:
        node = node.numpy()
    plain = isinstance(node, np.ndarray) and node.dtype in _SHARED and node.size and node.ndim
    if shared is not None and (plain or isinstance(node, paddle.Tensor)):
        shared.append(node)
        return _Shared(len(shared) - 1)
    if isinstance(node, tuple) and hasattr(node, "_fields") and not _importable(type(node)):
        fields = dict(zip(node._fields, node, strict=True))
        return _LocalTuple(type(node).__name__, _pack(fields, shared))
    return _map_items(partial(_pack, shared=shared), node)


def _unpack(node: Any, shared: list[Any]) -> Any:
    if isinstance(node, _Shared):
        return shared[node.index]
    return _map_items(partial(_unpack, shared=shared), node)


def _map_items(function: Callable[[Any], Any], node: Any) -> Any:
    if isinstance(node, tuple | list):
        items = map(function, node)
        return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
    return {k: function(v) for k, v in node.items()} if isinstance(node, Mapping) else node


def _importable(kind: type) -> bool:
    return getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is kind


def _as_tuple(name: str, fields: dict[str, Any]) -> Any:
    return _tuple_class(name, tuple(fields))(**fields)


@cache
def _tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields)


def _seal(item: Any, share: bool) -> list[Any]:
    arrays = [np.zeros(1)]  # Paddle needs an array in every item
    return [_Sealed(_pack(item, arrays if share else None)), *arrays]


def in_workers(
    dataset: Any, like: DataLoader, share: bool = True, count: int | None = None
) -> Generator[Any, None, None]:
    """The items of `dataset`, in order, read by workers that are set up as those of `like` are.

    With `share`, arrays come as tensors in shared memory. `count` overrides the number of workers.
    """

    def start(worker: int) -> None:
        watch_worker_info(like.dataset)
        if like.worker_init_fn:
            like.worker_init_fn(worker)

    items = iter(
        DataLoader(
            dataset,
            places=paddle.CPUPlace(),
            batch_size=None,
            collate_fn=partial(_seal, share=share),
            num_workers=count or like.num_workers,
            prefetch_factor=like.prefetch_factor,
            use_shared_memory=like.use_shared_memory,
            timeout=like.timeout,
            worker_init_fn=start,
        )
    )
    try:
        for sealed, *arrays in items:
            yield _unpack(sealed.value, arrays) if share else sealed.value
    finally:
        shut_down(items)


@dataclass
class _Call(Dataset):
    function: Callable[[], Any]

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> Any:
        return self.function()


def call_like(loader: DataLoader | None, function: Callable[[], Any]) -> Any:
    """Call `function` where `loader` reads: a file that it opened here would be shared by all."""
    if loader is None or not loader.num_workers:
        return function()
    with closing(in_workers(_Call(function), loader, share=False, count=1)) as results:
        return next(results)
