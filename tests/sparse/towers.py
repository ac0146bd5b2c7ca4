"""A small model with `nn.Embedding` layers, and a plain Paddle loop to compare the Trainer with."""

import numpy as np
import paddle
from paddle import nn

from fleettrain.core.weights import get_weights

VOCABULARY = 6


class Towers(nn.Layer):
    """Two tables, of which one has a padding row and is called twice."""

    def __init__(self, sparse, **first):
        super().__init__()
        paddle.seed(1)
        self.first = nn.Embedding(VOCABULARY, 3, padding_idx=-1, sparse=sparse, **first)
        self.second = nn.Embedding(VOCABULARY, 2, sparse=sparse)
        self.out = nn.Linear(5, 1)

    def forward(self, ids):
        mixed = self.first(ids).mean(1) * (1 + self.first(ids[:, -1]))
        return self.out(paddle.concat([mixed, self.second(ids[:, 1:]).mean(1)], 1))

    def loss(self, output, label):
        return nn.functional.mse_loss(output, label)


def rows(count=23):
    """Every row holds every id, so that updating only the rows seen changes nothing."""
    rng = np.random.default_rng(0)
    ids = np.column_stack(
        [rng.integers(VOCABULARY, size=(count, 3)), np.tile(np.arange(VOCABULARY), (count, 1))]
    )
    return rng.permuted(ids, axis=1)[:, [0, *range(9)]], rng.normal(size=(count, 1)).astype("f4")


def plain_loop(model, optimizer, data, batch_size, epochs=1, scheduler=None):
    for _ in range(epochs):
        for start in range(0, len(data[0]), batch_size):
            ids, label = (paddle.to_tensor(field[start : start + batch_size]) for field in data)
            model.loss(model(ids), label).backward()
            optimizer.step()
            optimizer.clear_grad()
            if scheduler:
                scheduler.step()
    return get_weights(model)


def assert_close(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], 0, tolerance, err_msg=name)
