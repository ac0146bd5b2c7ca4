"""Increments, object stores, and raw rows in a process without Paddle."""

import shutil

import fsspec
import numpy as np
import paddle
import pytest
import yaml
from pyarrow import parquet

from examples.ctr import write_click_log
from examples.nightly import generate
from fleettrain import Trainer
from fleettrain.callbacks import Checkpoint
from fleettrain.data import Criteo, Tabular
from fleettrain.errors import CheckpointError, ConfigError
from fleettrain.export import increments
from fleettrain.models import DeepFM, MultiSlotCTR, SparseEmbedding
from fleettrain.serving import Export, apply_increments
from tests import jobs
from tests.storage.s3 import bucket

ROWS = [{"user": user, "price": 1.5} for user in (0, 995, 1004, "unknown", None)]


class TwoTables(paddle.nn.Layer):
    """Their ids are equal."""

    loss = MultiSlotCTR.loss

    def __init__(self):
        super().__init__()
        self.left, self.right = SparseEmbedding(16), SparseEmbedding(3)
        self.out = paddle.nn.Linear(20, 1)

    def forward(self, dense, ids):
        return self.out(paddle.concat([self.left(ids)[:, 0], self.right(ids)[:, 0], dense], 1))


def users(numbers):
    rows = [{"user": n, "price": n % 7, "label": n % 2} for n in numbers]
    return Tabular(rows, "label", numeric="price", categorical="user")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Day 0 in full, days 1 and 2 as increments, and day 2 in full too. Each has a new model."""
    folder = tmp_path_factory.mktemp("exports")
    for day, numbers in enumerate([range(1000), range(990, 1010), range(1005, 1015)]):
        checkpoint = Checkpoint(folder / "run", new_data="continue")
        trainer = Trainer(TwoTables(), callbacks=[checkpoint], progress=False)
        trainer.fit(users(numbers), batch_size=1000)
        if day == 2:
            trainer.model.right.prune(max_age=2)
        trainer.export(folder / f"day{day}", since=folder / f"day{day - 1}" if day else None)
    trainer.export(folder / "full")
    return folder, trainer


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written[0], tmp_path / "moved")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_increment_holds_what_changed_or_left(folder):
    counts = [Export(folder / f"day{day}").manifest["increment"]["rows"] for day in (1, 2)]
    assert counts[0]["left"] == counts[0]["right"] == {"changed": 20, "removed": 0}
    assert counts[1]["left"] == {"changed": 10, "removed": 0}
    assert counts[1]["right"] == {"changed": 10, "removed": 990}
    graph = (folder / Export(folder / "full").manifest["files"][0]).stat().st_size
    size = (folder / "day1.increment").stat().st_size - graph
    assert size < (folder / "day0.pdiparams").stat().st_size / 10


def test_applied_at_once_or_in_place_they_equal_a_full_export(folder, written):
    apply_increments(folder / "day0", [folder / "day1", folder / "day2"], folder / "live" / "m")
    for day in 1, 2:
        apply_increments(folder / "day0", folder / f"day{day}")
    full = Export(folder / "full")
    expected = written[1].predict(Tabular(ROWS, numeric="price", categorical="user"))
    np.testing.assert_allclose(full.predict(ROWS), expected, atol=1e-6)
    for path in folder / "live" / "m", folder / "day0":
        np.testing.assert_array_equal(Export(path).predict(ROWS), full.predict(ROWS))
        assert Export(path).manifest["id"] == full.manifest["id"]
    written[1].export(folder / "day3", since=folder / "day2")  # whose base has moved on
    assert Export(folder / "day3").manifest["increment"]["rows"]["left"]["changed"] == 0


@pytest.mark.parametrize(
    "base, names, message",
    [
        ("day0", ["day2"], "increment to .*day1.*does not follow"),
        ("day0", ["day2", "day1"], "does not follow"),
        ("day0", ["day1", "day1"], "already"),
        ("full", ["day1"], "does not follow"),
        ("day1", ["day2"], "Give a full export first"),
        ("day0", ["full"], "no increment"),
        ("day0", ["day7"], "there is no export"),
    ],
)
def test_a_wrong_order_is_refused_and_writes_nothing(folder, base, names, message):
    before = contents(folder)
    with pytest.raises(CheckpointError, match=message):
        apply_increments(folder / base, [folder / name for name in names])
    assert contents(folder) == before


def test_foreign_missing_and_damaged_exports_are_refused(folder, written):
    trainer, other = written[1], Trainer(TwoTables(), progress=False)
    for path in "day0", "day1":
        with pytest.raises(CheckpointError, match="on which it builds"):
            trainer.export(folder / path, since=folder / "day1")
    with pytest.raises(CheckpointError, match="Serve what apply_increments gives"):
        Export(folder / "day1").predict(ROWS)
    (folder / "day2.increment").write_bytes(b"cut")
    with pytest.raises(CheckpointError, match="checksum"):
        apply_increments(folder / "day0", [folder / "day1", folder / "day2"])
    other.fit(users(range(1000)), batch_size=1000)
    other.export(folder / "day0")
    with pytest.raises(CheckpointError, match="does not follow"):
        apply_increments(folder / "day0", folder / "day1")
    with pytest.raises(CheckpointError, match="gone or has been replaced"):
        trainer.export(folder / "next", since=folder / "day1")


def test_an_export_of_the_first_release_runs_on_arrays(folder, written):
    export = Export(folder / "full")
    keys = "format", "fleettrain", "paddle", "files", "inputs", "outputs"
    (folder / "full.export.yaml").write_text(yaml.safe_dump({k: export.manifest[k] for k in keys}))
    old, inputs = Export(folder / "full"), export.inputs(ROWS)
    np.testing.assert_array_equal(old.run(inputs), export.predict(ROWS))
    with pytest.raises(ConfigError, match=r"'ids' as \[None, 1\]"):
        old.run({**inputs, "ids": np.zeros((5, 2))})
    with pytest.raises(ConfigError, match="does not record"):
        old.inputs(ROWS)
    with pytest.raises(CheckpointError, match="Write a full export first"):
        written[1].export(folder / "next", since=folder / "full")


@pytest.mark.parametrize("seed", range(20))
def test_any_table_follows_from_its_difference(seed):
    rng, edge = np.random.default_rng(seed), np.iinfo(np.int64)

    def table():
        pool = np.array([edge.min, -1, 0, 1, 5, edge.max])
        ids = np.append(pool[rng.random(6) < rng.random()], edge.max)
        rows = rng.choice(np.float32([0.0, -0.0, 1]), (len(ids) - 1, 1))
        return increments.ExportedRows(ids, np.pad(rows, [(0, 1), (0, 0)]))

    old, new = table(), table()
    changed, removed = increments._difference(old, new)
    found = increments._updated(old, increments.ExportedRows(*(a[changed] for a in new)), removed)
    assert [array.tobytes() for array in found] == [array.tobytes() for array in new]


WITHOUT_PADDLE = """
import sys
from fleettrain.serving import Export, apply_increments
apply_increments("day0", "day1")
print(Export("day0").inputs({"user": "995", "price": None})["ids"].item())
assert "paddle" not in sys.modules
"""


def test_inputs_and_increments_need_no_paddle(folder):
    ((_, output),) = jobs.run(["-c", WITHOUT_PADDLE], cwd=folder)
    assert int(output) == Export(folder / "full").inputs(ROWS)["ids"][1].item()


def test_a_click_logs_fields_go_by_place(tmp_path):
    class Renamed(MultiSlotCTR):
        def forward(self, counts, tokens):
            return self._logit(counts, self.embedding(tokens))

    write_click_log(tmp_path / "log", 20)
    trainer = Trainer(Renamed(hidden=(), embedding_dim=2), progress=False)
    trainer.fit(Criteo(tmp_path / "log"))
    trainer.export(tmp_path / "m")
    names = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
    lines = (tmp_path / "log").read_text().splitlines()
    rows = [dict(zip(names, line.split("\t"), strict=True)) for line in lines]
    expected = trainer.predict(Criteo(tmp_path / "log"))
    np.testing.assert_allclose(Export(tmp_path / "m").predict(rows), expected, atol=1e-5)


def test_the_nightly_job_on_an_object_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = generate(5, 0).to_pylist()
    columns = {"numeric": ["price"], "categorical": ["user", "item"], "lists": ["tags"]}
    with bucket() as url:
        for day in 1, 2:
            with fsspec.open(f"{url}/{day}/0.parquet", "wb") as file:
                parquet.write_table(generate(40, day), file)
        for day, since in (1, None), (2, f"{url}/serving/1/ctr"), (1, None):
            today = Tabular(f"{url}/{day}/*.parquet", label="click", **columns)
            checkpoint = Checkpoint("runs/ctr", new_data="continue")
            trainer = Trainer(DeepFM(today.num_slots, today.num_dense), callbacks=[checkpoint])
            trainer.fit(today)
            trainer.export(f"{url}/serving/{day}/ctr", since=since)
        assert trainer.state.step == 4
        live = f"{url}/serving/1/ctr"
        assert increments.chain_of(increments.Files(f"{url}/serving/2/ctr"))[0][0].exist()
        apply_increments(live, f"{url}/serving/2/ctr")
        expected = trainer.predict(Tabular(rows, **columns))
        np.testing.assert_allclose(Export(live).predict(rows), expected, atol=1e-5)
        store = fsspec.filesystem("s3")
        names = {path.rpartition("/")[2] for path in store.find(f"{url}/serving/1")}
        assert names == {*Export(live).manifest["files"], "ctr.export.yaml"}
        store.pipe(f"{url}/mine.pdiparams", b"mine")
        with pytest.raises(CheckpointError, match="not as an export left it"):
            trainer.export(f"{url}/mine")
        assert store.cat(f"{url}/mine.pdiparams") == b"mine"
