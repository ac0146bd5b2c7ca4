"""A user's DataLoader over indexable data."""

import zlib
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from paddle.io import BatchSampler, DataLoader, Dataset

from fleettrain.core import seeding
from fleettrain.data.adapters import order as orders
from fleettrain.data.adapters.collate import collated, ready_made
from fleettrain.data.adapters.contents import set_epoch
from fleettrain.data.adapters.dataset import RowFetcher, dataset_fingerprint
from fleettrain.data.adapters.hugging_face import is_hugging_face
from fleettrain.data.adapters.rows import plain_row
from fleettrain.data.adapters.workers import call_like, in_workers
from fleettrain.data.digests import checksum
from fleettrain.data.plan import EMPTY, Batch, Plan, Reader
from fleettrain.data.sampler import ShardSampler
from fleettrain.distributed.group import Group
from fleettrain.errors import DataError

SAMPLED_ROWS = "the rows of the sampler"


class Loader(Reader):
    """Keeps the loader's dataset, batch size, order, collate function and workers.

    Paddle's samplers are replaced by ours. A sampler of the user's own is run on every rank with
    one seed: if the ranks get the same rows we shard them, and if not, it has done so itself.
    """

    def __init__(self, loader: DataLoader, group: Group, keep_batches: bool, ordered: bool) -> None:
        self._loader, self._group, self._ordered = loader, group, ordered
        self._sampler = sampler = loader.batch_sampler
        self._length = len(loader.dataset)
        self._fetcher = RowFetcher(loader.dataset)
        self._shuffle = orders.plain_shuffle(sampler, self._length)
        self._own_batches = keep_batches and type(sampler) is not BatchSampler
        self.batch_size = getattr(sampler, "batch_size", None)

    def count(self) -> int | None:
        drops = getattr(self._sampler, "drop_last", False)
        return self._length if self._shuffle is not None and not drops else None

    def fingerprint(self) -> dict[str, Any]:
        dataset = self._loader.dataset
        found = {
            "rows": self._length,
            **call_like(self._loader, partial(dataset_fingerprint, dataset)),
        }
        if self._shuffle is not None:
            found[SAMPLED_ROWS] = checksum(np.arange(self._length))
        elif type(self._sampler) is BatchSampler or not getattr(self._sampler, "drop_last", False):
            trials = (
                orders.trial_orders(self._sampler, dataset) if self._sampler is not None else []
            )
            if trials and orders.same_rows(trials):
                found[SAMPLED_ROWS] = checksum(np.unique(trials[0]))
        return found

    def batches(self, plan: Plan) -> Generator[Batch, None, None]:
        set_epoch(self._loader.dataset, plan.epoch)  # before the workers copy it
        batches = _Batches(self._shares(plan), self._fetcher, self._loader, plan)
        if not self._loader.num_workers or not len(batches):
            return (batches[index] for index in range(len(batches)))
        return in_workers(batches, self._loader)

    def _shares(self, plan: Plan) -> list[Any]:
        """This rank's rows in each remaining batch."""
        done = plan.start // plan.global_batch_size
        if self._sampler is None:
            return [[item] for item in range(plan.rank, self._length, plan.world_size)][done:]
        if self._shuffle is not None:
            return self._cut(replace(plan, shuffle=self._shuffle and plan.training), None)
        shuffles = self._ordered and self._shuffles()
        batches = orders.draw(self._sampler, plan)
        order = orders.flat(batches)
        if len(set(self._group.gather(zlib.crc32(order.tobytes())))) > 1:
            ranks = self._group.gather(order)
            if orders.same_rows(ranks):  # it shuffles with a generator of its own
                batches, shuffles = self._group.broadcast(batches), self._ordered
                order = ranks[0]
            else:
                longest = max(
                    self._group.gather(self.batch_size or max(map(len, batches), default=0))
                )
                orders.check_shares(self._sampler, ranks, longest * plan.world_size)
                if self._ordered or not (plan.training or self._own_batches):
                    return self._cut(plan, np.unique(np.concatenate(ranks)))
                return batches[done:]
        if self._own_batches and not shuffles:
            return batches[plan.rank :: plan.world_size][done:]
        return self._cut(plan, np.sort(order) if shuffles else order)

    def _shuffles(self) -> bool:
        """Whether the sampler's order is one that the script could not draw again."""
        trials = orders.trial_orders(self._sampler, self._loader.dataset)
        if not orders.same_rows(trials):
            raise DataError(
                "the loader's sampler picks rows at random, so the predictions could not be "
                "matched to them. Pass loader.dataset, or a loader without that sampler."
            )
        return any(not np.array_equal(trial, trials[0]) for trial in trials)

    def _cut(self, plan: Plan, order: np.ndarray | None) -> list[Any]:
        sampler = ShardSampler(self._length, plan, order)
        drops = plan.training and getattr(self._sampler, "drop_last", False)
        short = drops and (len(sampler.order) - plan.start) % plan.global_batch_size > 0
        return list(sampler)[: -1 if short else None]


@dataclass
class _Batches(Dataset):
    """A dataset whose items are whole batches."""

    shares: list[Sequence[int]]
    fetcher: RowFetcher
    loader: DataLoader
    plan: Plan

    def __len__(self) -> int:
        return len(self.shares)

    def __getitem__(self, index: int) -> Batch:
        rows = [int(row) for row in self.shares[index]]
        if not rows:
            return EMPTY
        items, collate = self.fetcher.fetch(rows, self.plan), self.loader.collate_fn
        if collate:
            self.plan.seed_globals(seeding.ORDER, rows[0])
        elif is_hugging_face(self.loader.dataset, "Dataset"):
            items = list(map(plain_row, items))
        if self.loader.batch_sampler is None:
            return ready_made(items[0], collate)
        return collated(items, collate)
