"""`predict` gives one result for each row, whatever the model returns."""

from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle
import pyarrow.parquet as pq
import pytest
from paddle import nn

from fleettrain import Trainer
from fleettrain.core.ragged import Ragged
from fleettrain.errors import DataError
from tests import jobs

X = np.arange(36, dtype="float32").reshape(12, 3)
IDS = np.arange(12, dtype="uint64") + np.uint64(2**63)
Pair = namedtuple("Pair", "low high")


@dataclass
class Scores:
    logits: paddle.Tensor


class Gives(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, self.create_parameter([1])

    def forward(self, x, more=None):
        return self.function(x if more is None else x + more)


def numbers(x):
    return [int(value) // 3 for value in x.numpy()[:, 0]]


def ragged(x):
    lengths = np.array(numbers(x)) % 3
    return Ragged(paddle.to_tensor(np.repeat(numbers(x), lengths)), paddle.to_tensor(lengths))


OUTPUTS = {
    "several": lambda x: [x, x + 1, x * 2],
    "one in a list": lambda x: [x],
    "tensor a row": lambda x: list(x),
    "square a row": lambda x: [row.tile([3, 1]) for row in x],
    "detector": lambda x: [{"boxes": paddle.full([1 + n % 3, 4], n)} for n in numbers(x)],
    "text": lambda x: ([f"r{n}" for n in numbers(x)], x),
    "text array": lambda x: np.array([f"r{n}" for n in numbers(x)]),
    "words": lambda x: [["w"] * (n % 4) for n in numbers(x)],
    "files": lambda x: {"path": [Path(str(n)) for n in numbers(x)], "raw": [b"\xff"] * len(x)},
    "nested": lambda x: {"pair": Pair(x, {"sum": x.sum(1)}), "nothing": None},
    "ragged": ragged,
    "state": lambda x: (x, paddle.stack([x, x + 1, x + 2])),
    "constant": lambda x: (x, paddle.eye(3)),
    "squeezed": lambda x: x.unsqueeze(1).squeeze(),
    "none": lambda x: None,
}


def plainly(node):
    """`node` with its types spelled out, to compare with ==."""
    if isinstance(node, (np.ndarray, paddle.Tensor)):
        return "array", node.tolist()
    if isinstance(node, dict):
        return {key: plainly(item) for key, item in node.items()}
    if isinstance(node, (tuple, list)):
        return type(node).__name__, [plainly(item) for item in node]
    return repr(node)


def differing(rows, batch_size):
    """The outputs for which `predict` is not what the model gives for all rows at once."""
    return [
        name
        for name, function in OUTPUTS.items()
        if plainly(Trainer(Gives(function)).predict(X[:rows], global_batch_size=batch_size))
        != plainly(function(paddle.to_tensor(X[:rows])))
    ]


@pytest.mark.parametrize("batch_size", [1, 2, 3, 5, 11, 12])
def test_any_output_equals_that_of_one_big_batch(batch_size):
    assert differing(12, batch_size) == []


def on_ranks(folder):
    wrong = [differing(rows, size) for rows, size in [(12, 9), (11, 3), (2, 3)]]
    trainer = Trainer(Gives(lambda x: x), loss=lambda out, y: out.mean(), progress=False)
    trainer.evaluate((X[:1], X[:1], X[:1, 0]))  # only one rank has a row
    doubled = trainer.predict((X, X))
    plain = Trainer(Gives(lambda x: x + 1))
    plain.predict({"x": X[:11], "id": IDS[:11]}, global_batch_size=5, to=f"{folder}/all.parquet")
    next(plain.predict_batches(X, 1))  # abandoned
    return wrong, doubled, list(plain.predict_batches(X[:11], global_batch_size=5))


def test_three_ranks_give_the_same(tmp_path):
    for wrong, doubled, batches in jobs.call(on_ranks, 3, str(tmp_path)):
        np.testing.assert_equal(batches, np.split(X[:11] + 1, [5, 10]))
        written = pq.read_table(tmp_path / "all.parquet").to_pydict()
        assert written == {"id": IDS[:11].tolist(), "prediction": (X[:11] + 1).tolist()}
        assert wrong == [[], [], []]
        np.testing.assert_array_equal(doubled, X * 2)


def test_a_value_for_a_whole_batch_is_given_to_each_of_its_rows():
    model = Gives(lambda x: {"most": x.max(), "kind": "logits", "scores": Scores(x)})
    found = Trainer(model).predict(X, batch_size=5)
    assert found["most"].tolist() == [14] * 5 + [29] * 5 + [35] * 2
    assert found["kind"] == ["logits"] * 12
    np.testing.assert_array_equal(found["scores"]["logits"], X)


def test_rows_of_other_lengths_or_without_a_result_come_in_a_list():
    model = Gives(lambda x: x[:, : numbers(x)[0] // 4] if numbers(x)[0] else None)
    found = Trainer(model).predict(X, batch_size=4)
    assert plainly(found) == plainly([None] * 4 + [*X[4:8, :1], *X[8:, :2]])


@pytest.mark.parametrize("batch_size", [3, 5, 12])
@pytest.mark.parametrize("function", [lambda x: x.flatten(), lambda x: (x, x.mean(0))])
def test_an_output_that_is_not_by_rows_is_refused(function, batch_size):
    with pytest.raises(DataError, match="one result for each row, but the output"):
        Trainer(Gives(function)).predict(X, batch_size)


def test_a_list_that_no_trial_can_explain_is_refused():
    model = Gives(lambda x: [x.reshape([3, 3])] * 3)
    with pytest.raises(DataError, match="Return a tuple"):
        Trainer(model).predict(X, batch_size=3)
