import pytest

from examples import transformer
from tests import jobs, plain

LINES = [" ".join(str(n * n) for n in range(row % 17 + 5)) for row in range(59)]


def train_transformer(accumulate):
    model, history = transformer.train(LINES, rows_per_step=16, accumulate=accumulate, epochs=2)
    return plain.weights(model), history


def test_the_transformer_equals_one_big_batch_on_ranks_with_accumulation():
    expected, expected_history = train_transformer(1)
    assert expected_history[1]["val_loss"] < expected_history[0]["val_loss"]
    for weights, history in [train_transformer(4), *jobs.call(train_transformer, 3, 2)]:
        plain.assert_close(weights, expected)
        assert history[1] == pytest.approx(expected_history[1], abs=1e-5)
