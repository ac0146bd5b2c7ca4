"""Ragged ids, strings and namedtuples reach the model as they were, in a known order."""

import random
from collections import namedtuple

import numpy as np
import paddle
import pytest
from paddle.io import BatchSampler, DataLoader, IterableDataset, Subset, WeightedRandomSampler

from fleettrain.data import Ragged
from fleettrain.data.adapters.adapt import as_reader
from fleettrain.data.plan import Plan
from fleettrain.distributed.group import Group
from fleettrain.errors import DataError
from tests.data.adapters.test_sharding import batches_of, flat
from tests.data.samplers import Given
from tests.plain import Rows, RowStream

LENGTHS = np.random.default_rng(0).integers(3, size=(23, 2)) * (np.arange(23) > 4)[:, None]
IDS = np.arange(LENGTHS.sum()) + 2**40
BY_ROW = np.split(IDS, LENGTHS.sum(1).cumsum()[:-1])
RAGGED_ROWS = [Ragged(ids.tolist(), lengths) for ids, lengths in zip(BY_ROW, LENGTHS, strict=True)]
NUMBERS = np.arange(23)


def collate(rows):
    return np.array(rows)[:, 0], Ragged(
        np.concatenate([BY_ROW[row] for (row,) in rows]), LENGTHS[[row for (row,) in rows]]
    )


RAGGED = {
    "arrays": lambda: (NUMBERS, Ragged(IDS, LENGTHS)),
    "dataset": lambda: Rows(NUMBERS, RAGGED_ROWS),
    "stream": lambda: RowStream(NUMBERS, RAGGED_ROWS),
    "dataset in workers": lambda: DataLoader(Rows(NUMBERS, RAGGED_ROWS), num_workers=2),
    "stream in workers": lambda: DataLoader(RowStream(NUMBERS, RAGGED_ROWS), num_workers=2),
    "collated in workers": lambda: DataLoader(Rows(NUMBERS), collate_fn=collate, num_workers=2),
}


@pytest.mark.parametrize("kind", RAGGED)
def test_ragged_ids_stay_with_their_rows(kind):
    seen = []
    for batch in as_reader(RAGGED[kind](), Group()).batches(Plan(5, shuffle=True, training=True)):
        numbers, ragged = np.asarray(batch.data[0]), batch.data[1]
        assert type(ragged) is Ragged and np.asarray(ragged.ids).dtype == np.int64
        assert ragged.ids.tolist() == flat(BY_ROW[row].tolist() for row in numbers)
        assert ragged.lengths.tolist() == LENGTHS[numbers].tolist()
        seen += numbers.tolist()
    assert sorted(seen) == NUMBERS.tolist()


def test_a_ragged_is_one_field_and_must_add_up():
    ragged = Ragged(np.arange(3), np.array([1, 2]))
    ready_made = DataLoader(Subset([ragged], [0]), batch_size=None)
    for data in (ragged, ready_made):
        (batch,) = as_reader(data, Group()).batches(Plan(8))
        assert batch.rows == 2 and batch.data[0].ids.tolist() == [0, 1, 2]
    with pytest.raises(DataError, match="add up to 2"):
        as_reader({"ids": Ragged([1, 2, 3], [1, 1])}, Group())


@pytest.mark.parametrize("stream", [False, True])
def test_workers_keep_strings_namedtuples_and_unsigned_numbers(stream):
    Row = namedtuple("Row", "name tags count")
    rows = [Row(f"_paddle_field_{n}", np.array(["a", "b"]), np.uint16(n)) for n in range(3)]
    loader = DataLoader((RowStream if stream else Rows)(rows), num_workers=1)
    (((batch,), _),) = as_reader(loader, Group()).batches(Plan(3))
    assert batch.name == [row.name for row in rows] and batch.tags.tolist() == [["a", "b"]] * 3
    assert batch.count.dtype == np.uint16 and batch.count.tolist() == [0, 1, 2]


class Mixed(paddle.io.Sampler):
    def __iter__(self):
        return iter(random.sample(self.data_source, len(self.data_source)))


class MixedBatches:
    def __iter__(self):
        return iter(random.sample([[9, 4], [7], [1, 2], [20, 0]], 4))


def predicted(batch_sampler):
    reader = as_reader(
        DataLoader(Rows(NUMBERS), batch_sampler=batch_sampler), Group(), ordered=True
    )
    return flat(batches_of(reader, Plan(4)))


def test_prediction_follows_a_fixed_sampler_and_else_the_dataset():
    fold = [9, 3, 3, 20, 1]
    fixed = BatchSampler(sampler=Given(fold), batch_size=2, drop_last=True)
    assert predicted(fixed) == fold
    assert flat(batches_of(DataLoader(Rows(NUMBERS), batch_sampler=fixed), Plan(4), 3)) == fold
    assert predicted([[9, 4], [7]]) == [9, 4, 7]
    assert predicted(BatchSampler(sampler=Mixed(fold))) == sorted(fold)
    assert predicted(MixedBatches()) == [0, 1, 2, 4, 7, 9, 20]
    with pytest.raises(DataError, match="picks rows at random"):
        predicted(BatchSampler(sampler=WeightedRandomSampler(np.ones(23), 23)))


class Drawn(Rows):
    def __getitem__(self, row):
        return (np.random.random(),)


class DrawnStream(IterableDataset):
    def __iter__(self):
        return ((random.random(),) for _ in range(9))


@pytest.mark.parametrize(
    "data",
    [
        Drawn(NUMBERS),
        DrawnStream(),
        DataLoader(Rows(NUMBERS), collate_fn=lambda rows: np.random.random(len(rows))),
        DataLoader(RowStream(NUMBERS), collate_fn=lambda rows: np.random.random(len(rows))),
    ],
)
def test_validation_draws_its_own_numbers_each_time_the_same(data):
    validation = flat(batches_of(data, Plan(4)))
    assert flat(batches_of(data, Plan(4))) == validation
    assert not set(flat(batches_of(data, Plan(4, training=True)))) & set(validation)


def test_training_draws_what_format_1_checkpoints_were_written_with():
    plan = Plan(2, seed=3, epoch=1, training=True)
    assert plan.rng(5).random() == 0.179628056085669
    assert batches_of(Drawn(NUMBERS), plan)[0][1] == 0.36416111960929287
    assert batches_of(DrawnStream(), plan)[0][1] == 0.30341994293220687


@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize("kind", [Rows, RowStream])
def test_set_epoch_reaches_the_data_wherever_it_is_read(kind, workers):
    class Dated(kind):
        def set_epoch(self, epoch):
            self.fields = ([epoch] * 3,)

    data = Subset(Dated([0] * 3), range(3)) if kind is Rows else Dated([0] * 3)
    data = DataLoader(data, num_workers=workers) if workers else data
    assert batches_of(data, Plan(3, epoch=7, training=True)) == [[7, 7, 7]]
