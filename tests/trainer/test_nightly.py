"""A day that is run again, and a model that grows between two days."""

import numpy as np
import paddle
import pyarrow
import pytest
from paddle import nn
from pyarrow import parquet

from fleettrain import Trainer, storage
from fleettrain.callbacks import EMA, Checkpoint
from fleettrain.core.weights import get_weights
from fleettrain.data import Tabular
from fleettrain.errors import CheckpointError, DataError
from fleettrain.models import DeepFM, SparseEmbedding
from fleettrain.trainer.persistence import learned
from tests.callbacks.runs import At, Crashed
from tests.models.clicks import KINDS, model, rows, table


def day(number, kind="DeepFM", more=False):
    return table(kind, rows(24, number), more)


def script(folder, days, *callbacks, kind="DeepFM", more=False, seed=0, net=None, **limits):
    """One run of a script, with a call of fit for each of `days`."""
    paddle.seed(0)
    checkpoint = Checkpoint(folder, every_steps=1, new_data="continue")
    net = net or model(kind, day(0, kind, more))
    trainer = Trainer(net, callbacks=[checkpoint, *callbacks], seed=seed, progress=False)
    for number in days:
        trainer.history = trainer.fit(day(number, kind, more), batch_size=8, **limits)
    return trainer


def learned_by(trainer):
    return get_weights(trainer.model), trainer.model.embedding.rows(), trainer.state.step


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_earlier_day_changes_no_checkpoint_and_no_export(tmp_path, capsys):
    first = script(tmp_path / "run", [0])
    (newest := script(tmp_path / "run", [1])).export(tmp_path / "m")
    before = contents(tmp_path)
    (again := script(tmp_path / "run", [0])).export(tmp_path / "m")
    assert contents(tmp_path) == before
    assert again.history == first.history
    np.testing.assert_equal(learned_by(again), learned_by(newest))
    said = capsys.readouterr().err
    assert "learned in steps 1 to 3. The model has the newest" in said and "leaving the" in said
    assert script(tmp_path / "run", [0], seed=1).state.step == 9


@pytest.mark.parametrize(
    "runs",
    [
        [[0], [1], [0], [2], [1], [2], [3]],
        [[0], [1], [0, 1, 2], [0, 1, 2], [3]],  # a loop that makes up for missed nights
        [[0, 1], [1, 2], [2, 3], [1]],  # the last two days, each night
        [[0, 1, 2], [1], [2], [3], [0]],
    ],
)
def test_each_day_is_learned_once_however_the_runs_overlap(tmp_path, runs):
    for days in runs:
        trainer = script(tmp_path / "run", days)
    np.testing.assert_equal(learned_by(trainer), learned_by(script(tmp_path / "once", range(4))))


def test_a_call_that_is_passed_over_leaves_the_newer_export(tmp_path):
    script(tmp_path / "run", [0, 1]).export(tmp_path / "m")
    before = contents(tmp_path)
    (again := script(tmp_path / "run", [0])).export(tmp_path / "m")
    assert contents(tmp_path) == before
    again.load(tmp_path / "run" / "step-00000003")  # now the script asks for these weights
    again.export(tmp_path / "m")
    assert contents(tmp_path) != before


def test_a_day_that_was_left_unfinished_is_reported(tmp_path, capsys):
    with pytest.raises(Crashed):
        script(tmp_path, [0], At(2))
    step = script(tmp_path, [1]).state.step
    assert "stays unlearned" in capsys.readouterr().err
    assert script(tmp_path, [0]).state.step == step
    assert "in part" in capsys.readouterr().err


def test_a_file_is_the_same_day_to_a_script_with_one_more_slot(tmp_path):
    for number, more in (0, False), (1, True), (0, True):
        parquet.write_table(pyarrow.table(rows(8, number)), tmp_path / "day.parquet")
        data = table("DeepFM", tmp_path / "day.parquet", more)
        callbacks = [Checkpoint(tmp_path / "run", new_data="continue")]
        (trainer := Trainer(model("DeepFM", data), callbacks=callbacks, progress=False)).fit(data)
    assert trainer.state.step == 2


def test_the_record_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(learned, "REMEMBERED", 2)
    script(tmp_path, range(4), max_steps=1)
    assert [each["steps"] for each in storage.read(tmp_path)[0]["learned"]] == [[2, 2], [3, 3]]


@pytest.mark.parametrize("kind", KINDS)
def test_one_more_slot_and_column_start_with_no_effect(tmp_path, kind, capsys):
    before = script(tmp_path, [0], EMA(), kind=kind).predict(day(9, kind))
    grown = script(tmp_path, [1], EMA(), kind=kind, more=True, max_steps=0)
    assert "the model has grown" in capsys.readouterr().err
    after = grown.predict(day(9, kind, more=True))
    for key in before if isinstance(before, dict) else [...]:
        np.testing.assert_allclose(after[key], before[key], atol=1e-5)


def test_a_grown_model_keeps_its_optimizer_resumes_and_exports(tmp_path):
    for name in "ab":
        script(tmp_path / name, [0])
    moments = storage.read(tmp_path / "a")[0]["optimizer"]["slots"]["deep.0.weight"]["moment2"]
    whole = script(tmp_path / "a", [1], more=True)
    now = storage.read(tmp_path / "a")[0]["optimizer"]["slots"]["deep.0.weight"]["moment2"]
    assert (np.delete(now, [12, 13, 14, 15, 17], 0) >= moments * 0.996).all()
    assert whole.model.deep[0].weight.numpy()[[12, 17]].any(1).all()
    with pytest.raises(Crashed):
        script(tmp_path / "b", [1], At(5), more=True)
    resumed = script(tmp_path / "b", [1], more=True)
    np.testing.assert_equal(learned_by(resumed), learned_by(whole))
    resumed.export(tmp_path / "m")


class WithShops(DeepFM):
    def __init__(self):
        super().__init__(3, 1, embedding_dim=4, hidden=(16,), init_scale=0.3)
        self.shops = SparseEmbedding(1, weight_attr=nn.initializer.Constant(0))

    def forward(self, dense, ids):
        return super().forward(dense, ids) + self.shops(ids).sum(1)


def test_one_more_table(tmp_path):
    before = script(tmp_path, [0]).predict(day(9))
    np.testing.assert_array_equal(
        script(tmp_path, [1], net=WithShops(), max_steps=0).predict(day(9)), before
    )
    assert script(tmp_path, [1], net=WithShops()).model.shops.rows()[1].any()


def test_what_is_no_growth_is_refused(tmp_path):
    script(tmp_path, [0], more=True)
    for net in model("DeepFM", day(0)), model("DeepFM", day(0, more=True), hidden=(17,)):
        with pytest.raises(CheckpointError, match="another model"):
            script(tmp_path, [1], net=net)
    data = Tabular(
        rows(8),
        "click",
        numeric=["price", "age"],
        categorical=["user", "buy", "item"],
        lists=["seen", "shop"],
    )
    callbacks = [Checkpoint(tmp_path, new_data="continue")]
    with pytest.raises(DataError, match="New ones go at the end"):
        Trainer(model("DeepFM", data), callbacks=callbacks).fit(data)
