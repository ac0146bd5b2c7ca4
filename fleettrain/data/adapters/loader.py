"""A user's DataLoader over indexable data."""

import zlib
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from paddle.io import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedBatchSampler,
    RandomSampler,
    SequenceSampler,
)

from fleettrain.core import seeding
from fleettrain.data.adapters.collate import collated, ready_made
from fleettrain.data.adapters.dataset import RowFetcher
from fleettrain.data.adapters.workers import in_workers
from fleettrain.data.plan import EMPTY, Batch, Plan, Reader
from fleettrain.data.sampler import ShardSampler
from fleettrain.distributed.group import Group


def _plain_shuffle(batch_sampler: Any, rows: int) -> bool | None:
    """Whether one of Paddle's samplers of every row shuffles. None for any other sampler."""
    if getattr(type(batch_sampler), "__iter__", None) is DistributedBatchSampler.__iter__:
        return bool(batch_sampler.shuffle)
    if type(batch_sampler) is BatchSampler:
        sampler = batch_sampler.sampler
        if type(sampler) is SequenceSampler and len(sampler) == rows:
            return False
        if type(sampler) is RandomSampler and len(sampler) == rows and not sampler.replacement:
            return True if sampler.generator is None else None
    return None


class Loader(Reader):
    """Keeps the loader's dataset, batch size, order, collate function and workers.

    Paddle's samplers are replaced by ours. A sampler of the user's own is run on every rank with
    one seed: if the ranks get the same rows we shard them, and if not, it has done so itself.
    """

    def __init__(self, loader: DataLoader, group: Group, keep_batches: bool) -> None:
        self._loader, self._group = loader, group
        self._sampler = sampler = loader.batch_sampler
        self._length = len(loader.dataset)
        self._fetcher = RowFetcher(loader.dataset)
        self._shuffle = _plain_shuffle(sampler, self._length)
        self._own_batches = keep_batches and type(sampler) is not BatchSampler
        self.batch_size = getattr(sampler, "batch_size", None)

    def count(self) -> int | None:
        drops = getattr(self._sampler, "drop_last", False)
        return self._length if self._shuffle is not None and not drops else None

    def batches(self, plan: Plan) -> Generator[Batch, None, None]:
        passes = _Passes(self._shares(plan), self._fetcher, self._loader, plan)
        if not self._loader.num_workers:
            return (passes.read(index) for index in range(len(passes)))
        return passes.in_workers()

    def _shares(self, plan: Plan) -> list[Any]:
        """This rank's rows in each remaining pass."""
        order = None
        if self._shuffle is not None:
            plan = replace(plan, shuffle=self._shuffle and plan.training)
        else:
            batches = self._own_order(plan)
            order = np.concatenate([np.empty(0, np.int64), *batches])
            done = plan.start // plan.global_batch_size
            if len(set(self._group.gather(zlib.crc32(order.tobytes())))) > 1:
                return batches[done:]
            if self._own_batches or self._sampler is None:
                return batches[plan.rank :: plan.world_size][done:]
            order = order if plan.training else np.sort(order)
        sampler = ShardSampler(self._length, plan, order)
        drops = plan.training and getattr(self._sampler, "drop_last", False)
        short = drops and (len(sampler.order) - plan.start) % plan.global_batch_size > 0
        return list(sampler)[: -1 if short else None]

    def _own_order(self, plan: Plan) -> list[Any]:
        if self._sampler is None:
            return [[item] for item in range(self._length)]
        seeding.seed_all(seeding.ORDER, plan.seed, plan.epoch)
        for sampler in (self._sampler, getattr(self._sampler, "sampler", None)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(plan.epoch)  # type: ignore[union-attr]
        return [list(batch) for batch in self._sampler]


@dataclass
class _Passes(Dataset):
    """A dataset whose items are whole batches."""

    shares: list[Sequence[int]]
    fetcher: RowFetcher
    loader: DataLoader
    plan: Plan

    def __len__(self) -> int:
        return len(self.shares)

    def read(self, index: int) -> Batch:
        rows = [int(row) for row in self.shares[index]]
        if not rows:
            return EMPTY
        items, collate = self.fetcher.fetch(rows, self.plan), self.loader.collate_fn
        if collate:
            seeding.seed_all(seeding.ORDER, self.plan.seed, self.plan.epoch, rows[0])
        if self.loader.batch_sampler is None:
            return ready_made(items[0], collate)
        return collated(items, collate)

    def __getitem__(self, index: int) -> Any:
        data, rows = self.read(index)
        return [np.array([rows]), data]  # Paddle needs an array in every item

    def in_workers(self) -> Generator[Batch, None, None]:
        for rows, data in in_workers(self, self.loader) if len(self) else ():
            yield Batch(data, rows.item())
