"""Admission, eviction and pretrained rows, in one process and on shards."""

import copy
from collections import Counter

import numpy as np
import paddle
import pytest
from paddle import nn

from fleettrain import Trainer
from fleettrain.callbacks import Checkpoint
from fleettrain.core.ragged import Ragged
from fleettrain.errors import CheckpointError, ConfigError, DataError
from fleettrain.models import SparseEmbedding
from fleettrain.sparse.service.remote import RemoteTable
from fleettrain.sparse.table.protocol import Spec
from fleettrain.sparse.table.rules import Rule
from fleettrain.sparse.table.table import Table
from tests.sparse.service import connected, serving

RNG = np.random.default_rng(0)
IDS, LABELS = RNG.zipf(1.2, (61, 3)) % 50, RNG.integers(2, size=61)


def network(**table):
    paddle.seed(0)
    return nn.Sequential(SparseEmbedding(2, **table), nn.Flatten(), nn.Linear(6, 2))


def contents(table):
    rows = {i: w for run in table.chunks() for i, w in zip(run.ids, run.weights[:, 0], strict=True)}
    return rows, {i: n for run in table.waiting() for i, n in zip(run.ids, run.counts, strict=True)}


@pytest.mark.parametrize("max_age", [None, 3, 9])
def test_local_and_sharded_tables_follow_a_plain_model_of_the_rules(max_age, monkeypatch):
    monkeypatch.setattr("fleettrain.sparse.table.table.CHUNK_BYTES", 20_000)
    rng, spec = np.random.default_rng(1), Spec(1, min_count=3, max_age=max_age)
    rows, waiting, seen = {}, Counter(), {}
    with serving(2) as servers, connected(servers) as client:
        tables = [Table(spec), RemoteTable(client, "t", spec)]
        for clock in range(1, 26):
            drawn = (rng.integers(5000, size=rng.integers(1500)) - 99) << 40
            ids = np.unique(drawn)
            for table in tables:
                table.count(drawn, np.ones(len(drawn), np.uint32))
                table.update(ids, np.ones((len(ids), 1), "f4"), Rule("sgd", 1.0))
            waiting.update(i for i in drawn if i not in rows)
            for i in ids:
                seen[i] = clock
                if i in rows or waiting[i] >= 3:
                    rows[i] = rows.get(i, 0) - 1
                    del waiting[i]
            if max_age and clock % max(1, max_age // 4) == 0:
                for i in [i for i in seen if clock - seen[i] >= max_age]:
                    del seen[i], waiting[i]
                    rows.pop(i, None)
            if clock == 12:
                tables += map(copy.deepcopy, tables[:])
        for table in tables:
            assert table.status().waiting == len(waiting) > 0
            assert contents(table) == (rows, waiting)


def test_waiting_ids_count_towards_a_tables_limit():
    table = Table(Spec(4, max_bytes=1000, min_count=2))
    with pytest.raises(MemoryError, match="100 waiting ids"):
        table.count(np.arange(100), np.ones(100, np.uint32))


@pytest.mark.parametrize("optimizer", [paddle.optimizer.Adagrad, paddle.optimizer.RMSProp])
def test_an_id_gives_zeros_until_it_has_occurred_often_enough(optimizer):
    model, outputs = network(min_count=4, padding_idx=1), []
    model[0].register_forward_post_hook(lambda _, __, rows: outputs.append(rows.numpy()))
    trainer = Trainer(model, optimizer(0.1, parameters=model.parameters()), progress=False)
    trainer.fit((IDS, LABELS), batch_size=8, shuffle=False)
    for step, rows in enumerate(outputs):
        ids, before = IDS[8 * step : 8 * step + 8], np.bincount(IDS[: 8 * step].ravel(), None, 50)
        assert np.array_equal(rows.any(-1), (before[ids] >= 4) & (ids != 1))
    trainer.evaluate((IDS, LABELS))  # which counts nothing
    counts = Counter(IDS[IDS != 1].tolist())
    assert model[0].rows()[0].tolist() == sorted(i for i in counts if counts[i] >= 4)
    assert contents(model[0].lookup.table)[1] == {i: n for i, n in counts.items() if n < 4}
    assert model[0].num_waiting == len(counts) - model[0].num_rows


def test_counts_and_ages_last_through_a_resume_and_a_save(tmp_path):
    def fit(steps, *callbacks):
        trainer = Trainer(network(min_count=3, max_age=8), callbacks=callbacks, progress=False)
        trainer.fit((IDS, LABELS), batch_size=4, max_steps=steps)
        return trainer, contents(trainer.model[0].lookup.table)

    trainer, whole = fit(25)
    assert whole[1] and len(whole[0]) + len(whole[1]) < len(np.unique(IDS))
    fit(11, Checkpoint(tmp_path / "run"))
    assert fit(25, Checkpoint(tmp_path / "run"))[1] == whole
    trainer.save(tmp_path / "saved")
    for min_count, expected in (5, whole), (1, (whole[0], {})):
        Trainer(model := network(min_count=min_count)).load(tmp_path / "saved")
        assert contents(model[0].lookup.table) == expected


def test_pretrained_rows_are_used_frozen_and_copied():
    vectors = RNG.normal(size=(50, 2)).astype("f4")
    frozen = paddle.ParamAttr(trainable=False)
    model = network(min_count=9, padding_idx=0, weight_attr=frozen)
    model[0].set_rows(np.arange(50), paddle.to_tensor(vectors))
    Trainer(model, progress=False).fit((IDS, LABELS))
    assert np.array_equal(model[0].rows()[1], vectors[1:])

    slots, twin = SparseEmbedding(2, per_slot=True), SparseEmbedding(2, per_slot=True)
    slots.set_rows([7], [[1, 2]], slot=1)
    twin.set_rows(*slots.rows(), slot=0)
    ids = Ragged(np.array([7, 7]), np.array([[1, 1]]))
    assert twin(ids).tolist() == [[[0, 0], [1, 2]]]


def test_pretrained_rows_start_young():
    model = network(max_age=4)
    trainer = Trainer(model, progress=False)
    trainer.fit((IDS, LABELS), batch_size=8)
    model[0].set_rows([99], [[1, 1]])
    for kept in (True, False):
        trainer.fit((IDS[:3], LABELS[:3]), batch_size=1)
        assert (99 in model[0].rows()[0]) == kept


def test_a_checkpoint_belongs_to_the_pretrained_rows_that_it_began_with(tmp_path):
    def fit(value, epochs):
        (model := network())[0].set_rows([1], [[value, value]])
        trainer = Trainer(model, callbacks=[Checkpoint(tmp_path)], progress=False)
        trainer.fit((IDS, LABELS), epochs=epochs)

    fit(1, 1)
    fit(1, 2)
    with pytest.raises(CheckpointError, match="weights"):
        fit(2, 3)


def test_bad_arguments_are_refused():
    for options in ({"min_count": 0}, {"min_count": 2**16}, {"min_count": 1.5}, {"max_age": 0}):
        with pytest.raises(ConfigError, match=next(iter(options))):
            SparseEmbedding(2, **options)
    table = SparseEmbedding(1)
    for ids, weights, message in [
        ([1, 2], [[1]], r"\[2\] and \[1, 1\]"),
        ([1, 1], [[1], [2]], "several vectors for the id 1"),
        ([1], [[np.nan]], "finite"),
        ([1.5], [[1]], "integers"),
    ]:
        with pytest.raises(DataError, match=message):
            table.set_rows(ids, weights)
    with pytest.raises(ConfigError, match="drop slot="):
        table.set_rows([1], [[1]], slot=0)
    with pytest.raises(ConfigError, match="a slot="):
        SparseEmbedding(1, per_slot=True).set_rows([1], [[1]])
    assert table.num_rows == 0
