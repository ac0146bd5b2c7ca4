"""Every kind of data gives each row to one rank, in batches that the world size does not change."""

import random
import threading
from dataclasses import replace

import numpy as np
import paddle
import psutil
import pytest
from paddle.io import BatchSampler, DataLoader, DistributedBatchSampler

from fleettrain.data.adapters.adapt import as_reader
from fleettrain.data.plan import Plan
from fleettrain.data.sampler import ShardSampler
from fleettrain.distributed.group import Group
from tests import plain


class Backwards(paddle.io.Sampler):
    def __iter__(self):
        return reversed(range(len(self.data_source)))


class SplitByWorker(plain.RowStream):
    def __iter__(self):
        worker = paddle.io.get_worker_info()
        return iter(list(super().__iter__())[worker.id :: worker.num_workers])


class Shuffled(plain.RowStream):
    def __iter__(self):
        rows = list(super().__iter__())
        random.shuffle(rows)
        return iter(rows)


def loader(ids, **options):
    return DataLoader(plain.Rows(ids), **options)


KINDS = {
    "arrays": lambda ids: (ids,),
    "dataset": plain.Rows,
    "stream": plain.RowStream,
    "shuffled stream": Shuffled,
    "loader": lambda ids: loader(ids, shuffle=True),
    "distributed sampler": lambda ids: loader(
        ids, batch_sampler=DistributedBatchSampler(ids, 4, 2, 1, shuffle=True)
    ),
    "own sampler": lambda ids: loader(ids, batch_sampler=BatchSampler(sampler=Backwards(ids))),
    "stream loader": lambda ids: DataLoader(plain.RowStream(ids)),
}
WITH_WORKERS = {
    "loader": lambda ids: loader(ids, num_workers=2),
    "repeated stream": lambda ids: DataLoader(Shuffled(ids), num_workers=2),
    "split stream": lambda ids: DataLoader(SplitByWorker(ids), num_workers=2),
}


def batches_of(data, plan, world_size=1, field=0):
    """The rows of each batch, joined over the ranks."""
    ranks = [
        [
            np.asarray(batch.data[field]).tolist() if batch.rows else []
            for batch in as_reader(data, Group()).batches(
                replace(plan, rank=rank, world_size=world_size)
            )
        ]
        for rank in range(world_size)
    ]
    return [[row for share in shares for row in share] for shares in zip(*ranks, strict=True)]


def flat(lists):
    return [item for items in lists for item in items]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(6))
def test_each_row_once_at_any_world_size_and_from_any_batch(kind, seed):
    rng = np.random.default_rng(seed)
    rows, size, world_size = (int(n) for n in rng.integers(1, [200, 20, 6]))
    data, plan = KINDS[kind](np.arange(rows)), Plan(size, shuffle=True, seed=seed, training=True)
    alone = batches_of(data, plan)
    assert sorted(flat(alone)) == list(range(rows))
    assert {len(rows) for rows in alone[:-1]} <= {size}
    assert batches_of(data, plan, world_size) == alone
    done = int(rng.integers(len(alone) + 1))
    assert batches_of(data, replace(plan, start=done * size), world_size) == alone[done:]


@pytest.mark.parametrize("kind", WITH_WORKERS)
def test_loader_workers_give_each_row_once_and_end_when_closed(kind):
    data, plan = WITH_WORKERS[kind](np.arange(301)), Plan(100, training=True)
    threads, children = set(threading.enumerate()), len(psutil.Process().children())
    assert sorted(flat(batches_of(data, plan, world_size=2))) == list(range(301))
    batches = as_reader(data, Group()).batches(Plan(2))
    next(batches)
    batches.close()
    for thread in set(threading.enumerate()) - threads:
        thread.join(30)  # Paddle's thread notices at its next poll
        assert not thread.is_alive()
    assert len(psutil.Process().children()) <= children


def test_the_order_follows_the_seed_and_the_epoch():
    plans = [Plan(50, shuffle=True, seed=s, epoch=e) for s, e in ((0, 0), (0, 0), (1, 0), (0, 1))]
    first, same, *others = (next(iter(ShardSampler(50, plan))).tolist() for plan in plans)
    assert first == same and first not in others
    assert isinstance(ShardSampler(50, plans[0]), DistributedBatchSampler)


def test_a_loader_keeps_its_collate_function_workers_and_drop_last():
    def collate(rows):
        return [np.array([row[0] * 2 for row in rows]), np.array([paddle.io.get_worker_info().id])]

    data = loader(np.arange(11), batch_size=3, drop_last=True, collate_fn=collate, num_workers=2)
    assert as_reader(data, Group()).batch_size == 3
    assert flat(batches_of(data, Plan(3, training=True))) == list(range(0, 18, 2))
    assert flat(batches_of(data, Plan(3), field=1)) == [0, 1, 0, 1]  # evaluation drops nothing


def test_a_batch_sampler_of_its_own_is_dealt_out_whole():
    buckets = [[4, 0, 2], [1], [3, 5]]
    reader = as_reader(loader(np.arange(6), batch_sampler=buckets), Group())
    shares = [
        [batch.data[0].tolist() for batch in reader.batches(Plan(8, rank, 2, training=True))]
        for rank in range(2)
    ]
    assert shares == [[[4, 0, 2], [3, 5]], [[1]]]


def test_ready_made_batches_are_not_batched_again():
    data = DataLoader(plain.Rows(np.arange(12).reshape(4, 3)), batch_size=None)
    assert batches_of(data, Plan(64), world_size=2) == [list(range(6)), list(range(6, 12))]


@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize("draw", [random.random, np.random.random, lambda: paddle.rand([]).item()])
def test_augmentation_depends_only_on_seed_epoch_and_row(draw, workers):
    class Noisy(plain.Rows):
        def __getitem__(self, row):
            return (np.float64(draw()),)

    dataset = Noisy(np.arange(12))
    data = DataLoader(dataset, num_workers=workers) if workers else dataset
    noise = flat(batches_of(data, Plan(5)))
    assert len(set(noise)) == 12
    assert flat(batches_of(dataset, Plan(4), world_size=3)) == noise
    assert not set(flat(batches_of(dataset, Plan(5, epoch=1)))) & set(noise)
    assert not set(flat(batches_of(dataset, Plan(5, seed=1)))) & set(noise)


def test_resuming_does_not_read_the_rows_before():
    class Tail(plain.Rows):
        def __getitem__(self, row):
            assert row >= 8
            return super().__getitem__(row)

    assert batches_of(Tail(np.arange(10)), Plan(4, start=8)) == [[8, 9]]
