"""Picked slots, unpooled histories and slots with their own dimensions, also in an export."""

import numpy as np
import paddle
import pytest
from paddle import inference, nn

from fleettrain import Trainer
from fleettrain.core.ragged import Ragged
from fleettrain.errors import ConfigError, DataError
from fleettrain.models import SlotEmbedding, SparseEmbedding

POOL = np.array([0, 5, -1, 2**62, 2**62 + 1, 2**63 - 1, -(2**63)])


def ragged(rows, most=3, seed=0, pool=POOL):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(most + 1, size=(rows, 3))
    return Ragged(rng.choice(pool, lengths.sum()), lengths)


def lists(ids):
    flat, lengths = map(np.asarray, ids)
    cells = np.empty(lengths.size, object)
    cells[:] = [each.tolist() for each in np.split(flat, lengths.cumsum())[:-1]]
    return cells.reshape(lengths.shape)


@pytest.mark.parametrize("convert", [np.asarray, paddle.to_tensor])
@pytest.mark.parametrize("slots", [1, -1, slice(0, 2), [2, 0, 2]])
def test_picking_is_indexing_a_matrix_of_lists(slots, convert):
    whole = ragged(9)
    picked = Ragged(*map(convert, whole)).pick(slots)
    assert lists(picked).tolist() == lists(whole)[:, slots].tolist()
    padded, mask = np.asarray(picked.padded()), np.asarray(picked.mask())
    assert np.array_equal(padded[mask], np.asarray(picked.ids))
    assert np.array_equal(mask.sum(-1), np.asarray(picked.lengths))
    assert not padded[~mask].any()


def test_slots_that_are_not_there_are_refused():
    for slots in (3, [], slice(3, 4), "user"):
        with pytest.raises(DataError, match="slots 0 to 2"):
            ragged(2).pick(slots)
    with pytest.raises(DataError, match=r"\[rows, slots\]"):
        ragged(2).pick(0).pick(0)
    with pytest.raises(DataError, match="built for 2 slots"):
        SlotEmbedding([2, 3])(ragged(2))
    with pytest.raises(ConfigError, match="must pool"):
        SlotEmbedding([2], pooling=None)


def test_an_unpooled_history_learns_as_a_pooled_one_does():
    class Summed(nn.Layer):
        def __init__(self, pooling):
            super().__init__()
            self.table = SparseEmbedding(2, pooling=pooling, per_slot=True, padding_idx=5)

        def forward(self, ids):
            rows = self.table(ids)
            if self.table.pooling is None:
                assert np.array_equal(self.table.mask(ids).numpy(), rows.numpy().any(-1))
                rows = rows.sum(2)
            return rows.flatten(1)

    models = Summed("sum"), Summed(None)
    for model in models:
        Trainer(model, progress=False).fit((ragged(12), np.arange(12) % 6), batch_size=4)
    for pooled, unpooled in zip(*(model.table.rows() for model in models), strict=True):
        np.testing.assert_allclose(unpooled, pooled, 1e-5)


class Mixed(nn.Layer):
    def __init__(self):
        super().__init__()
        self.slots = SlotEmbedding([2, 3, 2], init_scale=1)
        self.history = SparseEmbedding(2, pooling=None, per_slot=True, padding_idx=5, init_scale=1)
        self.out = nn.Linear(13, 2)

    def forward(self, ids, plain):
        last, others = ids.pick(-1), ids.pick(slice(0, 2))
        mask = self.history.mask(last).astype("float32")
        history = ((self.history(last) + 1) * mask.cumsum(1).unsqueeze(2) * mask.unsqueeze(2)).sum(
            1
        )
        own = self.slots(ids) + self.slots(plain) * self.history.mask(plain)[:, :1].astype(
            "float32"
        )
        return self.out(paddle.concat([own, history, self.history(others).sum(2).flatten(1)], 1))


def test_an_export_answers_as_the_model_does(tmp_path):
    plain, model = np.random.default_rng(0).choice(POOL, (12, 3)), Mixed()
    trainer = Trainer(model, progress=False)
    trainer.fit((ragged(12), plain, np.arange(12) % 2), batch_size=4)
    assert {name: table.dim for name, table in model.slots.tables.items()} == {"2": 2, "3": 3}
    rows = dict(zip(*model.slots.tables["3"].rows(), strict=True))
    model.eval()
    assert np.array_equal(model.slots(plain)[:, 2:5].numpy(), [rows[i] for i in plain[:, 1]])

    trainer.export(tmp_path / "model")
    graph = next(path for path in tmp_path.iterdir() if path.suffix in (".json", ".pdmodel"))
    config = inference.Config(str(graph), str(tmp_path / "model.pdiparams"))
    config.disable_glog_info()
    predictor = inference.create_predictor(config)
    for count, most in (5, 6), (1, 1), (2, 0):
        ids = ragged(count, most, 1, np.append(POOL, 77))
        for name, value in zip(predictor.get_input_names(), (*ids, plain[:count]), strict=True):
            predictor.get_input_handle(name).copy_from_cpu(value)
        predictor.run()
        found = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
        np.testing.assert_allclose(found, trainer.predict((ids, plain[:count])), 1e-5, 1e-5)
