"""An `IterableDataset`, alone or in a DataLoader."""

import hashlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import PurePath
from typing import Any

import numpy as np
import paddle
from paddle.io import DataLoader, IterableDataset

from fleettrain.core import seeding
from fleettrain.data.adapters.collate import collated, ready_made
from fleettrain.data.adapters.workers import in_workers
from fleettrain.data.plan import EMPTY, Batch, Plan, Reader
from fleettrain.distributed.group import Group
from fleettrain.utils import tree

_CHUNK = 64  # rows read under one seed, and compared to tell whether two streams are the same


def _contents(value: Any, attributes: bool = True) -> Iterator[bytes]:
    """What `value` holds, without the addresses that differ between processes."""
    for leaf in tree.leaves(value):
        if hasattr(leaf, "__array__") or hasattr(leaf, "__array_interface__"):
            array = np.asarray(leaf)
            if array.dtype == object:
                yield from _contents(array.tolist(), attributes)
            else:
                yield array.tobytes()
        elif isinstance(leaf, str | bytes | int | float | PurePath):
            yield repr(leaf).encode()
        elif attributes:  # of the row's own objects only: deeper ones may be shared, or circular
            names = getattr(leaf, "__dict__", None) or getattr(leaf, "__slots__", ())
            yield from _contents([getattr(leaf, name, None) for name in names], False)


def _fingerprint(rows: list[Any]) -> str:
    digest = hashlib.sha256()
    for part in _contents(rows):
        digest.update(part)
    return digest.hexdigest()


def _chunks(dataset: Iterable[Any], plan: Plan) -> Generator[list[Any], None, None]:
    """The stream in chunks, with randomness that is the same in every process that reads it."""
    seeding.seed_all(seeding.ORDER, plan.seed, plan.epoch)
    rows = iter(dataset)
    for index in count():
        seeding.seed_all(seeding.ORDER, plan.seed, plan.epoch, index)
        chunk = list(islice(rows, _CHUNK))
        yield chunk
        if len(chunk) < _CHUNK:
            return


@dataclass
class _Chunk:
    """Paddle hands an object that it does not know from a worker to the parent as it is."""

    rows: list[Any]


@dataclass
class _WorkerChunks(IterableDataset):
    dataset: Iterable[Any]
    plan: Plan

    def __iter__(self) -> Iterator[Any]:
        worker = np.array([paddle.io.get_worker_info().id])
        for rows in _chunks(self.dataset, self.plan):
            yield [worker, _Chunk(tree.map_leaves(_portable, rows))]


def _portable(value: Any) -> Any:
    return value.numpy() if isinstance(value, paddle.Tensor) else value


class Stream(Reader):
    """Gives each row once per epoch, whether or not the stream splits itself.

    Ranks, and a DataLoader's workers, compare their first rows. If those are equal, each reads the
    whole stream, and we split it. If not, it has split itself. A stream with randomness of its own
    seeding can say which, in an attribute `sharded`.
    """

    def __init__(self, dataset: Any, group: Group, loader: DataLoader | None = None) -> None:
        self._dataset, self._group, self._loader = dataset, group, loader
        self.batch_size = loader.batch_size if loader is not None else None

    def batches(self, plan: Plan) -> Generator[Batch, None, None]:
        with closing(self._read(plan)) as chunks:
            first = next(chunks)
            sharded = getattr(self._dataset, "sharded", None)
            if sharded is None:
                sharded = (
                    plan.world_size > 1 and len(set(self._group.gather(_fingerprint(first)))) > 1
                )
            yield from self._cut(chain(first, chain.from_iterable(chunks)), plan, sharded)

    def _read(self, plan: Plan) -> Generator[list[Any], None, None]:
        if self._loader is None or not self._loader.num_workers:
            yield from _chunks(self._dataset, plan)
            return
        with closing(in_workers(_WorkerChunks(self._dataset, plan), self._loader)) as items:
            heads = list(islice(items, self._loader.num_workers))
            repeated = len({_fingerprint(chunk.rows) for _, chunk in heads}) == 1
            repeated = repeated or getattr(self._dataset, "sharded", None) is False
            for worker, chunk in chain(heads, items):
                if not repeated or worker.item() == 0:
                    yield chunk.rows

    def _cut(self, rows: Iterator[Any], plan: Plan, sharded: bool) -> Iterator[Batch]:
        loader = self._loader
        collate = loader.collate_fn if loader is not None else None
        batched = loader is not None and loader.batch_size is None
        drops = loader is not None and loader.drop_last and plan.training
        whole = plan.world_size if batched else plan.global_batch_size
        own = plan.share(whole)
        size = max(own.stop - own.start, 1) if sharded else whole
        passes = plan.start // plan.global_batch_size
        rows = islice(rows, passes * size if sharded or batched else plan.start, None)
        while (taken := list(islice(rows, size))) and not (drops and len(taken) < size):
            taken = taken if sharded else taken[plan.share(len(taken))]
            if collate:
                seeding.seed_all(seeding.ROW, plan.seed, plan.epoch, passes, plan.rank)
            passes += 1
            if batched:
                yield ready_made(taken[0], collate) if taken else EMPTY
            else:
                yield collated(taken, collate)
