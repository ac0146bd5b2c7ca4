import copy

import numpy as np
import pytest

from fleettrain.sparse.table import kernels, table
from fleettrain.sparse.table.protocol import Spec
from fleettrain.sparse.table.rules import Rule
from fleettrain.sparse.table.table import Table

SGD = Rule("sgd", 1.0)
EDGES = np.array([0, 1, -1, 2**63 - 1, -(2**63), 2**32], np.int64)


def push(rows, ids, value=1.0):
    rows.update(np.array(ids, np.int64), np.full((len(ids), rows.spec.dim), value, "f4"), SGD)


def ids_of(rows):
    return sorted(int(i) for chunk in rows.chunks() for i in chunk.ids)


@pytest.mark.parametrize("seed", range(3))
def test_it_behaves_like_a_dict_while_it_grows_and_is_pruned(seed, monkeypatch):
    monkeypatch.setattr(table, "CHUNK_BYTES", 4000)
    rng = np.random.default_rng(seed)
    pool = np.r_[EDGES, rng.integers(-(2**63), 2**63, 2000), np.arange(2, 1000) << 33]
    rows, expected, counts = Table(Spec(3)), {}, {}
    for step in range(40):
        ids = np.unique(rng.choice(pool, rng.integers(300)))
        grads = rng.integers(-9, 9, (len(ids), 3)).astype("f4")
        rows.update(ids, grads, SGD)
        for key, grad in zip(ids, grads, strict=True):
            expected[key], counts[key] = expected.get(key, 0) - grad, counts.get(key, 0) + 1
        if step % 15 == 14:
            rows.prune(min_count=2)
            counts = {key: count for key, count in counts.items() if count >= 2}
            expected = {key: expected[key] for key in counts}
    assert ids_of(rows) == sorted(expected)
    for holder in (rows, copy.deepcopy(rows)):
        assert np.array_equal(holder.read(pool), [expected.get(i, np.zeros(3)) for i in pool])


def test_a_first_value_depends_only_on_the_seed_and_the_id():
    spec = Spec(64, seed=7, init_scale=0.5)
    first, used = Table(spec).read(EDGES, training=True), Table(spec)
    push(used, [5, 6, 7])
    push(used, EDGES[::-1], 0.0)
    assert np.array_equal(used.read(EDGES), first)
    assert not (Table(spec._replace(seed=8)).read(EDGES, training=True) == first).any()
    many = Table(spec).read(np.arange(2000), training=True)
    assert abs(many).max() <= 0.5
    assert many.std() == pytest.approx(0.5 / 3**0.5, rel=0.01)
    assert abs(np.corrcoef(many.T) - np.eye(64)).max() < 0.1


def test_reading_adds_no_rows_and_gives_zeros_outside_training():
    rows = Table(Spec(2, init_scale=1.0))
    assert rows.read(EDGES, training=True).all()
    assert not rows.read(EDGES).any()
    assert len(rows) == 0


def test_stale_rows_can_be_dropped():
    rows = Table(Spec(1))
    for ids in ([1, 2], [3], [2], [4]):
        push(rows, ids)
    rows.prune(max_age=2)
    assert ids_of(rows) == [2, 4]


def test_a_full_table_says_so_and_stays_whole(monkeypatch):
    rows = Table(Spec(4, "clicks", max_bytes=1000))
    push(rows, range(20))
    with pytest.raises(MemoryError, match=r"'clicks' is full.*1,000 bytes.*prune"):
        push(rows, range(30))
    assert np.array_equal(rows.read(np.arange(21))[:, 0], [-1] * 20 + [0])

    monkeypatch.setattr(table, "budget", lambda: 1000)
    with pytest.raises(MemoryError):
        push(Table(Spec(4)), range(20))


@pytest.mark.parametrize("shards", [1, 2, 3, 7])
def test_regular_ids_spread_evenly_over_shards(shards):
    for ids in (np.arange(21000), np.arange(21000) << 40):
        counts = np.bincount(kernels.shard_of(ids, shards))
        assert counts == pytest.approx([21000 / shards] * shards, rel=0.06)


@pytest.mark.parametrize("size", [0, 1, 2, 3, 1000])
def test_distinct_agrees_with_numpy(size):
    ids = np.random.default_rng(size).integers(-300, 300, size)
    keys, inverse = kernels.distinct(ids)
    assert np.array_equal(np.sort(keys), np.unique(ids))
    assert np.array_equal(keys[inverse], ids)
