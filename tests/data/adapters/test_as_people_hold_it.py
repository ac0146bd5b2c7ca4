"""Lists of rows, plain classes and Hugging Face data sets train as the same arrays do."""

import os

import numpy as np
import paddle
import pytest

from fleettrain import Trainer
from fleettrain.callbacks import Checkpoint
from fleettrain.errors import CheckpointError, DataError
from tests import plain
from tests.callbacks import runs

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
X, Y = plain.classes()


class Plain:
    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row].tolist(), int(Y[row])


def hub(x=X, y=Y):
    import datasets

    words = [["a"] * (1 + row % 3) for row in range(len(x))]
    columns = {"input": x.tolist(), "label": y, "id": list(map(str, range(len(x)))), "words": words}
    return datasets.Dataset.from_dict(columns)


def doubled(batch):
    return {"input": [np.float32(row) * 2 for row in batch["input"]], "label": batch["label"]}


KINDS = {
    "tuples": lambda: list(zip(X, Y, strict=True)),
    "lists": lambda: [[x.tolist(), int(y)] for x, y in zip(X, Y, strict=True)],
    "dicts": lambda: hub().to_list(),
    "fields": lambda: [X, Y],
    "unzipped": lambda: [tuple(X), tuple(Y)],
    "class": Plain,
    "hub": hub,
    "hub, selected": lambda: hub(X[::-1], Y[::-1]).select(range(len(X) - 1, -1, -1)),
    "hub, numpy": lambda: hub().with_format("numpy", ["input", "label"]),
    "hub, transformed": lambda: hub(X / 2).with_transform(doubled),
    "hub, in a loader": lambda: paddle.io.DataLoader(hub(), batch_size=8),
    "hub, stream": lambda: hub().to_iterable_dataset(3),
}


def trained(data, *callbacks, shuffle=False):
    trainer = Trainer(plain.mlp(), callbacks=callbacks, progress=False)
    trainer.fit(data, epochs=2, global_batch_size=8, shuffle=shuffle)
    return trainer


@pytest.mark.parametrize("kind", KINDS)
def test_the_result_is_that_of_arrays(kind):
    expected, trainer = trained((X, Y)), trained(KINDS[kind]())
    plain.assert_close(plain.weights(trainer.model), plain.weights(expected.model), 0)
    np.testing.assert_allclose(trainer.predict(KINDS[kind]()), expected.predict(X), atol=1e-6)


@pytest.mark.parametrize("stream", [False, True])
def test_hugging_face_data_resumes_and_is_told_from_other_data(tmp_path, stream):
    def data(x=X):
        return hub(x).to_iterable_dataset(3).shuffle(0, buffer_size=9) if stream else hub(x)

    with pytest.raises(runs.Crashed):
        trained(data(), Checkpoint(tmp_path, 3), runs.At(11), shuffle=True)
    resumed = trained(data(), Checkpoint(tmp_path, 3), steps := runs.Steps(), shuffle=True)
    assert steps.seen == list(range(10, 15))
    whole = trained(data(), shuffle=True)
    plain.assert_close(plain.weights(resumed.model), plain.weights(whole.model), 0)
    with pytest.raises(CheckpointError, match="other data"):
        trained(data(X + 1), Checkpoint(tmp_path, 3), shuffle=True)


def test_a_list_is_rows_or_fields_only_beyond_doubt():
    trainer = Trainer(plain.mlp())
    for rows in (list(X), X.tolist(), [(row,) for row in X[:2]], [{"input": X[0]}]):
        np.testing.assert_array_equal(trainer.predict(rows), trainer.predict(X[: len(rows)]))
    for unclear in ([X[0], X[1]], [X], X[:3].tolist(), [X[:6], X[6:12]]):
        with pytest.raises(DataError, match=r"could be \d rows, or \d fields"):
            trainer.predict(unclear)


def test_what_cannot_be_read_says_why():
    import datasets

    faults = {
        "Pass one": datasets.DatasetDict(train=hub()),
        "'input' differ in length": datasets.Dataset.from_dict({"input": [[1.0], [1.0, 2.0]]}),
        "differ in their fields": [{"input": X[0]}, {"other": X[1]}],
        "cannot read a str": "train.csv",
        "empty": [],
    }
    for message, data in faults.items():
        with pytest.raises(DataError, match=message):
            Trainer(plain.mlp()).predict(data)
