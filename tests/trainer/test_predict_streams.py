"""Prediction batch by batch, and into files."""

import csv
import random
import tracemalloc

import fsspec
import numpy as np
import paddle
import pyarrow.parquet as pq
import pytest

from fleettrain import Trainer
from fleettrain.callbacks import EMA
from fleettrain.data import ImageFolder, Tabular
from fleettrain.data.adapters.arrays import Arrays
from fleettrain.errors import ConfigError, DataError
from fleettrain.models import DeepFM
from tests import plain
from tests.callbacks import runs
from tests.data.images import pictures
from tests.trainer.test_predict import IDS, OUTPUTS, Gives, X, numbers, plainly


@pytest.mark.parametrize("size", [1, 3, 5])
def test_each_batch_is_laid_out_as_the_model_gives_it(size):
    for name in OUTPUTS.keys() - {"squeezed"}:
        found = list(Trainer(Gives(OUTPUTS[name])).predict_batches(X, size))
        expected = [OUTPUTS[name](paddle.to_tensor(X[n : n + size])) for n in range(0, 12, size)]
        assert plainly(found) == plainly(expected), name


def test_between_batches_all_is_as_the_script_had_it():
    def draws():
        return random.random(), np.random.random(), paddle.rand([1]).item()

    def seed():
        random.seed(1), np.random.seed(1), paddle.seed(1)

    trainer = runs.trainer(EMA(0.9))
    weights = runs.fit(trainer, epochs=1)["weights"]
    seed()
    expected = [draws() for _ in range(3)]
    seed()
    batches = []
    for batch, numbers_drawn in zip(trainer.predict_batches(runs.X, 20), expected, strict=True):
        assert trainer.model[1][2].training and paddle.is_grad_enabled()
        assert draws() == numbers_drawn
        np.testing.assert_equal(plain.weights(trainer.model), weights)
        batches.append(batch)
    np.testing.assert_array_equal(np.concatenate(batches), trainer.predict(runs.X, 20))


def test_a_model_that_samples_gives_what_predict_does():
    trainer = Trainer(Gives(lambda x: paddle.rand(x.shape)))
    batches = np.concatenate(list(trainer.predict_batches(X, 4)))
    np.testing.assert_array_equal(batches, trainer.predict(X, 4))
    assert len(np.unique(batches)) == batches.size


def test_an_abandoned_generator_closes_its_reader():
    closed = []

    class Noting(Arrays):
        def batches(self, plan):
            try:
                yield from super().batches(plan)
            finally:
                closed.append(True)

    for _ in Trainer(Gives(lambda x: x)).predict_batches(Noting((X,)), 2):
        break
    assert closed == [True]


@pytest.mark.parametrize("size", [3, 5])
def test_parquet_has_a_row_for_each_row(tmp_path, size):
    def model(x):
        names = ("text", "ragged", "detector", "words")
        return {"steps": paddle.stack([x, x + 1], 1).transpose([1, 0, 2])} | {
            name: OUTPUTS[name](x) for name in names
        }

    data = {"x": X, "id": IDS, "at": np.arange(12) + 1e9 + 0.5, "picture": np.zeros((12, 2, 2))}
    assert Trainer(Gives(model)).predict(data, size, to=tmp_path / "new/out.parquet") is None
    rows = pq.read_table(tmp_path / "new/out.parquet").to_pylist()
    assert len(rows) == 12
    assert rows[5] == {
        "id": 2**63 + 5,
        "at": 1e9 + 5.5,
        "steps": [[15, 16, 17], [16, 17, 18]],
        "text_0": "r5",
        "text_1": [15, 16, 17],
        "ragged": [5, 5],
        "detector": {"boxes": [[5] * 4] * 3},
        "words": ["w"],
    }


def test_csv_has_the_readers_names_and_no_formula(tmp_path):
    class Named(Arrays):
        def row_names(self):
            return {"path": [f"={n},.jpg" for n in range(12)]}

    model = Gives(lambda x: (x[:, :2] / 7, x[:, :1], [["a"] * n for n in numbers(x)]))
    Trainer(model).predict(Named((X,)), 5, to=tmp_path / "out.csv")
    with open(tmp_path / "out.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["path"] for row in rows] == [f"'={n},.jpg" for n in range(12)]
    scores = np.float32([[row["prediction_0_0"], row["prediction_0_1"]] for row in rows])
    np.testing.assert_array_equal(scores, Trainer(model).predict(X)[0])
    assert (float(rows[2]["prediction_1"]), rows[2]["prediction_2"]) == (6, '["a", "a"]')


def test_keep_names_further_fields_and_a_url_works():
    trainer = Trainer(Gives(lambda x: x[:, 0]), labels=1)
    trainer.predict((X, IDS), to="memory://predicted/out.parquet", keep=[1])
    with fsspec.open("memory://predicted/out.parquet") as file:
        assert pq.read_table(file)["field_1"].to_pylist() == IDS.tolist()
    with pytest.raises(DataError, match="keep= names 'id'"):
        trainer.predict(X, to="memory://predicted/out.parquet", keep=["id"])
    with pytest.raises(ConfigError, match=r"\.parquet or \.csv"):
        trainer.predict(X, to="out.npy")


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, name, monkeypatch):
    monkeypatch.setattr("fleettrain.trainer.predict.file._GROUP_BYTES", 0)
    (tmp_path / name).write_text("old")
    with pytest.raises(ZeroDivisionError):
        Trainer(Gives(lambda x: x * (1 // (8 - numbers(x)[0])))).predict(X, 2, to=tmp_path / name)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(name, "old")]


@pytest.mark.parametrize("kind", [lambda x: x, plain.RowStream])
def test_predict_needs_little_more_memory_than_its_result(kind):
    trainer = Trainer(Gives(lambda x: {"wide": x.tile([1, 1000]), "count": len(x)}))
    data = kind(np.ones((2000, 2), "float32"))
    tracemalloc.start()
    result = trainer.predict(data)["wide"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.shape == (2000, 2000) and result.all()
    assert peak < 1.3 * result.nbytes


def test_a_table_model_scores_its_file_under_the_files_ids(tmp_path):
    lines = [f"{2**63 + n},{n % 2},{n},u{n % 3}" for n in range(12)]
    (tmp_path / "day.csv").write_text("\n".join(["id,click,price,user", *lines]))
    columns = {"label": "click", "numeric": ["price"], "categorical": ["user"]}
    day = Tabular(tmp_path / "day.csv", **columns, keep=["id", "user"])
    trainer = Trainer(DeepFM(day.num_slots, day.num_dense), metrics=["gauc:user"])
    assert 0 <= trainer.fit(day, day)[0]["val_gauc"] <= 1
    trainer.predict(day, 5, to=tmp_path / "out.parquet")
    written, scores = pq.read_table(tmp_path / "out.parquet").to_pydict(), trainer.predict(day, 5)
    assert list(written) == ["id", "user", "prediction"]
    assert written["id"] == [str(2**63 + n) for n in range(12)]
    assert written["prediction"] == scores.ravel().tolist()
    np.testing.assert_array_equal(np.concatenate(list(trainer.predict_batches(day, 5))), scores)


def test_a_predict_step_has_its_ids_carried(tmp_path):
    class Generates(Gives):
        def predict_step(self, batch):
            return {"id": batch["id"], "text": [f"r{n}" for n in numbers(batch["x"])]}

    Trainer(Generates(None)).predict({"x": X, "id": np.arange(12)}, 5, to=tmp_path / "out.parquet")
    written = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert written == {"id": list(range(12)), "text": [f"r{n}" for n in range(12)]}


def test_pictures_are_written_with_their_paths(tmp_path):
    for name in ("cat/1.jpg", "dog/2.jpg", "dog/3.jpg"):
        pictures.save(tmp_path / "pets" / name)
    model = Gives(lambda x: x.flatten(1)[:, :2])
    Trainer(model).predict(ImageFolder(tmp_path / "pets"), 2, to=tmp_path / "out.parquet")
    paths = pq.read_table(tmp_path / "out.parquet")["path"].to_pylist()
    assert [path[-9:] for path in paths] == ["cat/1.jpg", "dog/2.jpg", "dog/3.jpg"]
