"""Running our own reading code in the worker processes that a user's DataLoader asks for."""

from collections.abc import Generator
from typing import Any

import paddle
from paddle.io import DataLoader

from fleettrain.compat.loader import shut_down


def _unchanged(item: Any) -> Any:
    return item


def in_workers(dataset: Any, like: DataLoader) -> Generator[Any, None, None]:
    """The items of `dataset`, in order, read by workers that are set up as those of `like` are."""
    items = iter(
        DataLoader(
            dataset,
            places=paddle.CPUPlace(),
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=like.num_workers,
            prefetch_factor=like.prefetch_factor,
            use_shared_memory=like.use_shared_memory,
            timeout=like.timeout,
            worker_init_fn=like.worker_init_fn,
        )
    )
    try:
        yield from items
    finally:
        shut_down(items)
