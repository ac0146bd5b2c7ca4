"""One job of three real ranks: the rows that they get, their schedule, AUC and resuming."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.io import DataLoader, IterableDataset
from PIL import Image
from sklearn.metrics import roc_auc_score

from fleettrain import Trainer
from fleettrain.callbacks import Checkpoint
from fleettrain.data import Criteo, MultiSlot, SlotText
from fleettrain.data.plan import Plan
from fleettrain.errors import DataError
from tests import jobs
from tests.callbacks import runs
from tests.data.clicks.text_formats import parse_criteo, save

ROWS = 97  # in passes of 12, the last has one row for three ranks
BY_RANK = np.tile([0, 1, 0], 20)  # in batches of one, no rank sees both classes
CRITEO_LINE = "\t".join(["1", *["0"] * 13, *["68fd1e64"] * 26])


class Witness(paddle.nn.Layer):
    """Notes the rows that it trains on. A row's label is its number."""

    def __init__(self):
        super().__init__()
        self.weight, self.numbers = self.create_parameter([1]), []

    def training_step(self, batch):
        self.numbers += batch[-1].tolist()
        return (self.weight * batch[-1].astype("float32")).mean()


@dataclass
class Example:
    number: int


#: How a row may hold its number, and how a collate function gets it out again.
WRAPPINGS = {
    "numbers": (int, int),
    "objects": (Example, lambda row: row.number),
    "arrays of objects": (lambda n: np.array([str(n) * 2, n], object), lambda row: row[1]),
    "images": (lambda n: Image.new("L", (1, 1), n), lambda row: row.getpixel((0, 0))),
    "paths": (lambda n: Path(str(n)), lambda row: int(row.name)),
}


class Numbers(IterableDataset):
    def __init__(self, wrap, by_rank, by_worker):
        self.wrap, self.by_rank, self.by_worker = wrap, by_rank, by_worker

    def __iter__(self):
        numbers = range(ROWS)
        if self.by_rank:
            numbers = numbers[int(os.environ["PADDLE_TRAINER_ID"]) :: 3]
        if self.by_worker:
            numbers = numbers[paddle.io.get_worker_info().id :: 2]
        return map(self.wrap, numbers)


def stream(rows="numbers", by_rank=False, by_worker=False, workers=0):
    wrap, unwrap = WRAPPINGS[rows]
    return DataLoader(
        Numbers(wrap, by_rank, by_worker),
        collate_fn=lambda rows: np.array(list(map(unwrap, rows))),
        num_workers=workers,
    )


def slot_text(*slots):
    return SlotText("slots", slots)


SOURCES = {
    "one file": lambda: MultiSlot("multislot", ["label", "id"], buffer_bytes=300),
    "one file with a slot in one row": partial(slot_text, "user", "coupon"),
    "a stream in workers": partial(stream, workers=2),
    "a stream in workers, split by rank": partial(stream, workers=2, by_rank=True),
    "a stream split by worker": partial(stream, workers=2, by_worker=True),
    "a stream split by both": partial(stream, workers=2, by_rank=True, by_worker=True),
    **{f"a stream of {rows}": partial(stream, rows) for rows in WRAPPINGS},
    **{f"a split stream of {rows}": partial(stream, rows, by_rank=True) for rows in WRAPPINGS},
}


def fit(data):
    model = Witness()
    Trainer(model, progress=False).fit(data, global_batch_size=12)
    return {"numbers": model.numbers, "weight": model.weight.item()}


def scenarios(folder):
    os.chdir(folder)
    results = {name: fit(source()) for name, source in SOURCES.items()}
    with pytest.raises(DataError) as misspelt:
        fit(slot_text("user", "cupon"))
    results["misspelt"] = str(misspelt.value)
    results["ids"] = next(Criteo("criteo").batches(Plan(1))).data[1][0].tolist()

    trainer = runs.trainer(metrics="auc")
    results["unbroken"] = runs.fit(trainer, epochs=2)
    results["auc"] = [trainer.evaluate((runs.X, y), 1)["auc"] for y in (BY_RANK, 0 * BY_RANK)]
    results["scores"] = np.diff(trainer.predict(runs.X))
    results["rate"] = trainer.optimizer.get_lr()
    with pytest.raises(runs.Crashed):
        runs.fit(runs.trainer(Checkpoint("run", every_steps=7), runs.At(9), metrics="auc"), 2)
    trainer = runs.trainer(Checkpoint("run"), steps := runs.Steps(), metrics="auc")
    return {**results, "resumed": runs.fit(trainer, epochs=2), "steps": steps.seen}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    save(folder / "multislot", [f"1 {number} 1 7" for number in range(ROWS)])
    lines = [f"click:{number} user:7" for number in range(ROWS)]
    # Blank lines put the one row with a coupon far from the start.
    save(folder / "slots", [*lines[:-1], *[" " * 2**20] * 5, f"{lines[-1]} coupon:1"])
    save(folder / "criteo", [CRITEO_LINE])
    variables = [{**v, "PYTHONHASHSEED": str(n)} for n, v in enumerate(jobs.rank_variables(3))]
    return jobs.call(scenarios, variables, str(folder))


@pytest.mark.parametrize("name", SOURCES)
def test_each_row_is_trained_on_once_and_every_rank_takes_part(ranks, name):
    shares = [results[name]["numbers"] for results in ranks]
    assert sorted(number for share in shares for number in share) == list(range(ROWS))
    assert [len(share) for share in shares] == [33, 32, 32]
    assert len({results[name]["weight"] for results in ranks}) == 1


def test_a_misspelt_slot_is_the_same_error_on_every_rank(ranks):
    (message,) = {results["misspelt"] for results in ranks}
    assert "no row has slot 'cupon'. Did you mean 'coupon'?" in message


def test_hashed_ids_are_fixed_under_any_hash_seed(ranks):
    assert [results["ids"] for results in ranks] == [parse_criteo(CRITEO_LINE)[1]] * 3


def test_auc_pools_the_ranks_and_is_nan_only_if_all_have_one_class(ranks):
    for results in ranks:
        pooled, one_class = results["auc"]
        assert pooled == pytest.approx(roc_auc_score(BY_RANK, results["scores"]), abs=1e-4)
        assert np.isnan(one_class)


def test_the_rate_moves_once_per_update_and_not_per_rank_or_in_evaluation(ranks):
    expected = pytest.approx(0.02 * 0.95 ** (2 * runs.STEPS))
    assert [results["rate"] for results in ranks] == [expected] * 3


def test_a_resume_in_mid_epoch_equals_the_unbroken_run_bit_for_bit(ranks):
    for results in ranks:
        assert results["steps"] == [8, 9, 10]
        np.testing.assert_equal(results["resumed"], results["unbroken"])
