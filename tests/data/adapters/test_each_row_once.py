"""Workers and ranks read each row once, or refuse the data with the way out."""

import os

import numpy as np
import pytest
from paddle.io import BatchSampler, DataLoader, IterableDataset, Subset, get_worker_info
from paddle.nn import Identity

from fleettrain import Trainer
from fleettrain.data import SlotText
from fleettrain.data.adapters.adapt import as_reader
from fleettrain.data.adapters.overlap import RowSample, overlap
from fleettrain.data.identity import identify
from fleettrain.data.plan import Plan
from fleettrain.errors import DataError
from tests import jobs
from tests.data.adapters.test_sharding import batches_of, flat
from tests.data.samplers import Given
from tests.plain import Rows
from tests.test_three_ranks import Witness

ALL = list(range(300))


class Numbers(IterableDataset):
    def __init__(self, numbers, sharded=None):
        self.numbers, self.sharded = numbers, sharded

    def __iter__(self):
        return ((np.int64(number),) for number in self.numbers())


def unseeded(numbers=ALL):
    return np.random.default_rng().permutation(numbers).tolist()


def parts_late():
    return ALL[:150] + unseeded(ALL[150:])


def by_worker():
    return ALL[get_worker_info().id :: get_worker_info().num_workers]


def split_at_start(worker):
    get_worker_info().dataset.numbers = lambda: ALL[worker::2]


def in_workers(numbers, sharded=None, **options):
    return DataLoader(Numbers(numbers, sharded), num_workers=2, **options)


RIGHT_IN_WORKERS = {
    "split and shuffled": in_workers(lambda: unseeded(by_worker())),
    "split by worker_init_fn": in_workers(lambda: ALL, worker_init_fn=split_at_start),
    "split, but not by rank": in_workers(by_worker, False),
    "unseeded and whole": in_workers(unseeded, False),
    "all in one worker": in_workers(lambda: ALL * get_worker_info().id),
}
REFUSED_IN_WORKERS = {
    "unseeded": in_workers(unseeded),
    "parts late": in_workers(parts_late),
    "seeded by worker": in_workers(
        lambda: np.random.default_rng(get_worker_info().id).permutation(300)
    ),
    "not whole": in_workers(lambda: ALL[get_worker_info().id :: 2], False),
}


@pytest.mark.parametrize("name", RIGHT_IN_WORKERS)
def test_workers_give_each_row_once(name):
    assert sorted(flat(batches_of(RIGHT_IN_WORKERS[name], Plan(50, training=True)))) == ALL


@pytest.mark.parametrize("name", REFUSED_IN_WORKERS)
def test_or_the_error_names_the_attribute(name):
    with pytest.raises(DataError, match="sharded="):
        batches_of(REFUSED_IN_WORKERS[name], Plan(50, training=True))


@pytest.mark.parametrize("seed", range(3))
def test_duplicates_in_the_data_are_no_overlap(seed):
    def tables(*shares):
        samples = [RowSample() for _ in shares]
        for sample, share in zip(samples, shares, strict=True):
            sample.add(share.tolist())
        return [sample.table() for sample in samples]

    rows = np.random.default_rng(seed).integers(60_000, size=30_000)
    assert not overlap(tables(rows[::3], rows[1::3], rows[2::3]))
    assert overlap(tables(rows[:18_000], rows[12_000:]))
    assert all(len(table) <= 4097 for table in tables(rows))


def rank():
    return int(os.environ["PADDLE_TRAINER_ID"])


def own_order():
    return np.random.default_rng(rank()).permutation(300).tolist()


def sampled(rows):
    return DataLoader(Rows(ALL), batch_sampler=BatchSampler(sampler=Given(rows), batch_size=8))


def own_file():
    with open(f"part{rank()}", "w") as file:
        file.write(f"click:{rank()} user:1\n")
    return SlotText(f"part{rank()}", ["user"])


def with_generator(seed, numbers):
    rng = np.random.default_rng(seed)
    return lambda: numbers(rng)


RIGHT = {
    "split by rank and seeded": lambda: Numbers(
        with_generator(0, lambda rng: rng.permutation(300)[rank() :: 2])
    ),
    "split by rank": lambda: Numbers(lambda: ALL[: 10 + 290 * rank()][10 * rank() :]),
    "says that it is split": lambda: Numbers(lambda: unseeded(ALL[rank() :: 2]), True),
    "says that it is whole": lambda: Numbers(lambda: np.random.permutation(300), False),
    "a sampler with its own generator": lambda: sampled(own_order()),
    "a sampler that shards": lambda: sampled(ALL[rank() :: 2]),
}
REFUSED = {
    "noisy in workers": lambda: in_workers(
        with_generator(None, lambda rng: ALL + rng.integers(999, size=300) * 1000)
    ),
    "unseeded": lambda: Numbers(unseeded),
    "noisy": lambda: Numbers(lambda: ALL + np.random.default_rng().integers(9, size=300) * 1000),
    "parts late": lambda: Numbers(parts_late),
    "ends early": lambda: Numbers(lambda: ALL[: 128 + 172 * rank()]),
    "shuffled once": lambda: Numbers(own_order),
    "says falsely that it is whole": lambda: Numbers(lambda: ALL[rank() :: 2], False),
    "unseeded in the workers of one rank": lambda: in_workers(
        lambda: unseeded() if rank() else ALL
    ),
    "arrays in other orders": lambda: (own_order(),),
    "arrays that the script sharded": lambda: (ALL[rank() :: 2],),
    "an unseeded split": lambda: Subset(Rows(ALL), own_order()[:240]),
    "an unseeded split in a sampler": lambda: sampled(own_order()[:240]),
    "other files": own_file,
}


def fit(data, **options):
    trainer = Trainer(Witness(), progress=False)
    try:
        trainer.fit(data, batch_size=25, **options)
    except DataError as error:
        return str(error)
    return trainer.model.numbers


def scenarios():
    found = {name: fit(data()) for name, data in {**RIGHT, **REFUSED}.items()}
    found["stopped"] = fit(Numbers(lambda: range(10**9)), max_steps=3)
    trainer = Trainer(Identity(), progress=False)
    fold = [40, 3, 3, 17, 9]
    found["predicted"] = [trainer.predict(sampled(rows)) for rows in (fold, ALL[rank() :: 2])]
    group = trainer.state.group
    found["identities"] = [identify(as_reader(data(), group), group) for data in RIGHT.values()]
    return found


@pytest.fixture(scope="module")
def ranks():
    return jobs.call(scenarios, 2, timeout=120)


@pytest.mark.parametrize("name", RIGHT)
def test_ranks_train_on_each_row_once(ranks, name):
    assert sorted(flat(found[name] for found in ranks)) == ALL


@pytest.mark.parametrize("name", REFUSED)
def test_or_all_raise_one_error_with_the_way_out(ranks, name):
    assert ranks[0][name] == ranks[1][name] and "sharded=" in ranks[0][name]


def test_an_endless_stream_can_stop(ranks):
    assert sorted(flat(found["stopped"] for found in ranks)) == list(range(150))


def test_prediction_has_the_order_of_one_process(ranks):
    for found in ranks:
        assert [rows.tolist() for rows in found["predicted"]] == [[40, 3, 3, 17, 9], ALL]


def test_identities_are_the_same_on_every_rank(ranks):
    assert ranks[0]["identities"] == ranks[1]["identities"]
