"""A metric function gives its value over all rows, and keeps them only if it has to."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F
from sklearn import metrics as reference

from fleettrain import Trainer
from fleettrain.errors import ConfigError
from fleettrain.metrics import BatchMean, function
from fleettrain.metrics.function import FunctionMetric

T = paddle.to_tensor
rng = np.random.default_rng(0)
OUTPUT = rng.normal(size=(900, 3)).astype("float32")
LABEL = np.where(rng.random(900) < 0.6, OUTPUT.argmax(1), rng.integers(3, size=900))


def f1(output, label):
    guess = output.numpy().argmax(-1).ravel()
    return reference.f1_score(label.numpy().ravel(), guess, average="macro")


def hits(output, label):
    return (output.argmax(-1) == label).astype("float32")


def recall(output, label):
    positive = (label == 1).astype("float32")
    return (hits(output, label) * positive).sum() / positive.sum()


#: Each function, and whether it is a mean or a sum.
FUNCTIONS = {
    "mean": (lambda o, y: hits(o, y).mean(), True),
    "float": (lambda o, y: float(hits(o, y).mean()) * 100, True),
    "numpy": (lambda o, y: (o.numpy().argmax(-1) == y.numpy()).mean(), True),
    "masked": (recall, True),
    "sum": (lambda o, y: hits(o, y).sum(), True),
    "rmse": (lambda o, y: o.square().mean().sqrt(), False),
    "variance": (lambda o, y: (o - o.mean()).square().mean(), False),
    "max": (lambda o, y: o.max(), False),
    "f1": (f1, False),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_many_rows_give_the_whole_value_through_a_resume(name, monkeypatch):
    monkeypatch.setattr(function, "KEPT_VALUES", 600)
    call, is_mean = FUNCTIONS[name]
    metric = FunctionMetric(name, call)
    for start in range(0, 900, 100):
        metric.add([(OUTPUT[start : start + 100], LABEL[start : start + 100], None)], [100])
        if start == 400:
            state, metric = metric.state(), FunctionMetric(name, call)
            metric.merge(state)
    kept = sum(len(label) for _, label, _ in metric.state()["kept"])
    assert kept < 200 if is_mean else kept == 900
    assert metric.value() == pytest.approx(float(call(T(OUTPUT), T(LABEL))), 1e-5)


@pytest.mark.parametrize("name", ["mean", "numpy", "masked", "f1"])
def test_batches_of_different_lengths(name):
    metric = FunctionMetric(name, FUNCTIONS[name][0])
    for rows, length in (slice(100), 5), (slice(100, 900), 50):
        batch = OUTPUT[rows].reshape(-1, length, 3), LABEL[rows].reshape(-1, length), None
        metric.add([batch], [len(batch[0])])
    assert metric.value() == pytest.approx(float(FUNCTIONS[name][0](T(OUTPUT), T(LABEL))), 1e-5)


def test_a_function_that_stops_being_a_mean_is_an_error(monkeypatch):
    monkeypatch.setattr(function, "KEPT_VALUES", 600)
    metric = FunctionMetric("recall", lambda o, y: hits(o, y).numpy()[y.numpy() == 1].mean())
    metric.add([(OUTPUT, np.ones(900, int), None)], [900])
    with pytest.raises(ConfigError, match="BatchMean"):
        metric.add([(OUTPUT, np.r_[OUTPUT[:300].argmax(1), np.ones(600, int)], None)], [900])


def test_scikit_learns_own_functions_and_a_stated_mean_of_batches():
    output, label = OUTPUT[:10, 0], OUTPUT[:10, 1] * 3
    metrics = {"r2": reference.r2_score, "top": BatchMean(lambda o, y: o.max())}
    found = Trainer(nn.Identity(), loss=F.mse_loss, metrics=metrics).evaluate((output, label), 8)
    assert found["r2"] == pytest.approx(reference.r2_score(label, output))
    assert found["top"] == pytest.approx(0.8 * output[:8].max() + 0.2 * output[8:].max())
