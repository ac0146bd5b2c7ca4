"""Built-in metrics against scikit-learn. `on_any_number_of_ranks` also runs in test_ranks.py."""

import contextlib
import json
import tracemalloc
from functools import partial

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F
from scipy.special import expit, softmax
from sklearn import metrics as reference

from fleettrain import Callback, Trainer, metrics
from fleettrain.callbacks import CSV, Checkpoint, EarlyStopping
from fleettrain.core.loss import Loss, StepOutput
from fleettrain.distributed.group import Group
from fleettrain.errors import ConfigError
from fleettrain.metrics import classes, tracker
from tests import jobs, simulated
from tests.callbacks import runs

ROWS = 41
rng = np.random.default_rng(0)
WEIGHTS = rng.integers(4, size=ROWS).astype("float32")
BY_CLASS = {
    "f1": reference.f1_score,
    "precision": reference.precision_score,
    "recall": reference.recall_score,
    "miou": reference.jaccard_score,
}


class Same(nn.Layer):
    def __init__(self):
        super().__init__()
        self.zero = self.create_parameter([1], is_bias=True)

    def forward(self, x):
        return x + 0 * self.zero


def normal(*shape):
    return rng.normal(size=(ROWS, *shape)).round(1).astype("float32")  # with ties


def found(names, output, label, weights=None, loss=None, device="cpu", **fields):
    data = {"x": output, "label": label, **fields}
    data.update({} if weights is None else {"sample_weight": weights})
    trainer = Trainer(Same(), loss=loss, metrics=names, device=device)
    results = trainer.evaluate(data, global_batch_size=10)
    del results["loss"]
    return results


def by_class(label, guess, weights, average="macro"):
    options = {"average": average, "sample_weight": weights, "zero_division": 0}
    return {name: score(label, guess, **options) for name, score in BY_CLASS.items()}


@pytest.fixture(params=[None, WEIGHTS], ids=["plain", "weighted"])
def weights(request):
    return request.param


@pytest.fixture(params=[tracker._LARGE, 0], ids=["small", "large"])
def either_size(request, monkeypatch):
    monkeypatch.setattr(tracker, "_LARGE", request.param)
    monkeypatch.setattr(classes, "_AT_ONCE", request.param or 13)


def check_classes(shape, axis, weights, device="cpu"):
    logits = normal(*shape)
    np.moveaxis(logits, axis, -1)[..., 3] = -9  # a class that never turns up
    flat = np.moveaxis(logits, axis, -1).reshape(-1, 6)
    label = rng.choice([0, 1, 2, 4, 5, -100], size=np.delete(logits.shape, axis))
    names = [*BY_CLASS, "log_loss", "confusion_matrix", "accuracy", metrics.Accuracy(2)]
    results = found(names, logits, label, weights, device=device)
    real = label.ravel() >= 0
    each = None if weights is None else weights.repeat(label.size // ROWS)[real]
    flat, label = flat[real], label.ravel()[real]
    guess, options = flat.argmax(1), {"labels": range(6), "sample_weight": each}
    matrix = reference.confusion_matrix(label, guess, **options)
    np.testing.assert_array_equal(results.pop("confusion_matrix"), matrix)
    two = (np.argsort(-flat, kind="stable")[:, :2] == label[:, None]).any(1)
    assert results == pytest.approx(
        {
            **by_class(label, guess, each),
            "log_loss": reference.log_loss(label, softmax(flat.astype(float), 1), **options),
            "accuracy": reference.accuracy_score(label, guess, sample_weight=each),
            "top2": np.average(two, weights=each),
        }
    )


SHAPES = [((6,), -1), ((4, 6), -1), ((6, 3, 2), 1)]


@pytest.mark.parametrize("shape, axis", SHAPES)
def test_rows_tokens_and_class_maps(shape, axis, weights, either_size):
    check_classes(shape, axis, weights)


def test_large_logits_are_not_copied_on_the_cpu(monkeypatch):
    logits, label = np.zeros((8, 64, 4000), "float32"), np.zeros((8, 64), int)
    outcome = StepOutput(None, paddle.to_tensor(logits), paddle.to_tensor(label))
    counts = tracker.MetricTracker(["accuracy", "top5", "f1", "log_loss"], Group(), Loss(None))
    stock = paddle.Tensor.numpy
    monkeypatch.setattr(paddle.Tensor, "numpy", lambda t: stock(t) if t.ndim < 3 else 1 / 0)
    tracemalloc.start()
    counts.add(outcome, 8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < logits.nbytes / 4
    assert counts.values()["log_loss"] == pytest.approx(np.log(4000))


def on_the_device():
    """The most values that one read brings to the host."""
    tracker.fetched = lambda values: values  # which would join the reads
    tracker._LARGE, sizes, stock = 0, [], paddle.Tensor.numpy
    paddle.Tensor.numpy = lambda tensor: (sizes.append(int(np.prod(tensor.shape))), stock(tensor))[
        1
    ]
    for shape, axis in SHAPES:
        check_classes(shape, axis, WEIGHTS, "sim")
    return max(sizes)


def test_a_device_sends_one_value_for_each_label():
    assert jobs.call(on_the_device, [simulated.variables()]) == [10 * 3 * 2]


@pytest.mark.parametrize("average", ["macro", "micro", "weighted", "binary"])
@pytest.mark.parametrize("columns", [1, 3])
def test_yes_or_no_labels(columns, average, weights):
    logits, label = normal(columns), (normal(columns) > 0.3).astype("float32")
    kinds = metrics.F1, metrics.Precision, metrics.Recall, metrics.MeanIoU
    names, loss = [kind(average) for kind in kinds], nn.BCEWithLogitsLoss()
    if (columns, average) == (3, "binary"):
        with pytest.raises(ConfigError, match="two classes"):
            found(names, logits, label, weights, loss)
    else:
        expected = by_class(label.squeeze(), (logits > 0).squeeze(), weights, average)
        assert found(names, logits, label, weights, loss) == pytest.approx(expected)


def test_masks_and_their_classes(either_size):
    logits, label = normal(2, 3, 3), (normal(2, 3, 3) > 0).astype("float32")
    measure = partial(found, loss=nn.BCEWithLogitsLoss())
    one = by_class(label[:, 0].ravel(), logits[:, 0].ravel() > 0, None)["miou"]
    for part in (np.s_[:, 0], np.s_[:, :1]):
        assert measure(["miou"], logits[part], label[part])["miou"] == pytest.approx(one)
    flat = [np.moveaxis(each, 1, -1).reshape(-1, 2) for each in (label, logits > 0)]
    each = measure([metrics.MeanIoU(axis=1)], logits, label)["miou"]
    assert each == pytest.approx(by_class(*flat, None)["miou"])
    with pytest.raises(ConfigError, match="axis=1"):
        measure(["miou"], logits, label)


def test_soft_labels_count_in_the_log_loss(either_size):
    logits, label = normal(4), softmax(normal(4), 1)
    loss = partial(F.cross_entropy, soft_label=True)
    expected = loss(paddle.to_tensor(logits), paddle.to_tensor(label)).item()
    assert found(["log_loss"], logits, label, loss=loss)["log_loss"] == pytest.approx(expected)


@pytest.mark.parametrize("shapes", [((1,), ()), ((3,), (3,))])
def test_errors(shapes, weights):
    output, label = map(lambda shape: normal(*shape), shapes)  # noqa: C417
    expected = {
        "mae": reference.mean_absolute_error(label, output, sample_weight=weights),
        "rmse": reference.mean_squared_error(label, output, sample_weight=weights) ** 0.5,
    }
    assert found(list(expected), output, label, weights, nn.MSELoss()) == pytest.approx(expected)


def of_clicks(chance, label, users, weights):
    weights = np.ones(ROWS) if weights is None else weights.astype(float)
    groups = [(users == user) & (weights > 0) for user in np.unique(users)]
    groups = [rows for rows in groups if len(set(label[rows])) == 2]
    each = [reference.roc_auc_score(label[g], chance[g], sample_weight=weights[g]) for g in groups]
    return {
        "gauc": np.average(each, weights=[weights[rows].sum() for rows in groups]),
        "calibration": chance @ weights / (label @ weights),
        "log_loss": reference.log_loss(label, chance, sample_weight=weights),
    }


@pytest.mark.parametrize("form", ["logit", "probability", "two columns"])
def test_clicks(form, weights, either_size):
    logit, label, users = normal(), rng.integers(2, size=ROWS), rng.integers(9, size=ROWS)
    output, labels, loss, groups = {
        "logit": (logit, label * 1.0, nn.BCEWithLogitsLoss(), users.astype("uint64") + 2**63),
        "probability": (expit(logit), label * 1.0, nn.BCELoss(), users.astype(str).astype(object)),
        "two columns": (np.c_[0 * logit, logit], label, None, users[:, None]),
    }[form]
    results = found(
        ["gauc:user", "calibration", "log_loss"], output, labels, weights, loss, user=groups
    )
    assert results == pytest.approx(of_clicks(expit(logit.astype(float)), label, users, weights))


def test_gauc_says_how_to_name_its_groups():
    with pytest.raises(ConfigError, match="gauc:user"):
        found(["gauc"], normal(2), rng.integers(2, size=ROWS), user=np.arange(ROWS))


def on_any_number_of_ranks(folder):
    own = np.random.default_rng(1)
    logits, label = own.normal(size=(ROWS, 2)).astype("float32"), own.integers(2, size=ROWS)
    users, matrices = own.integers(5, size=ROWS), []
    data = {"x": logits, "label": label, "group": users, "sample_weight": WEIGHTS}

    class Looks(Callback):
        def on_results(self, state):
            matrices.extend(state.metrics[f"{at}confusion_matrix"] for at in ("", "val_"))

    def fit(*more):
        names = [*BY_CLASS, "gauc", "calibration", "log_loss", "confusion_matrix"]
        callbacks = [Checkpoint(f"{folder}/run", 1), CSV(f"{folder}/log.csv"), Looks(), *more]
        return Trainer(Same(), metrics=names, callbacks=callbacks).fit(
            data, data, global_batch_size=10
        )

    with contextlib.suppress(runs.Crashed):
        fit(runs.At(3))
    (entry,) = json.loads(json.dumps(fit()))
    expected = by_class(label, logits.argmax(1), WEIGHTS)
    expected.update(of_clicks(softmax(logits.astype(float), 1)[:, 1], label, users, WEIGHTS))
    for prefix in ("", "val_"):
        assert {name: entry[prefix + name] for name in expected} == pytest.approx(expected)
    matrix = reference.confusion_matrix(label, logits.argmax(1), sample_weight=WEIGHTS)
    np.testing.assert_array_equal(matrices, [matrix, matrix])


def test_all_hold_through_a_resume_and_the_history_has_only_numbers(tmp_path):
    on_any_number_of_ranks(tmp_path)


def test_a_matrix_cannot_be_monitored():
    stop = EarlyStopping("val_confusion_matrix", mode="max")
    with pytest.raises(ConfigError, match="no single number"):
        runs.fit(runs.trainer(stop, metrics=["confusion_matrix"]))
