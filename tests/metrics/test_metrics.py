import numpy as np
import paddle
import pytest
from sklearn import metrics as reference

from fleettrain import Trainer
from fleettrain.metrics import Accuracy, Auc
from tests import plain


@pytest.mark.parametrize("seed", range(8))
def test_auc_of_merged_parts_equals_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    label = rng.integers(0, 2, 500)
    scores = (rng.normal(size=500) + label).round(seed % 4) * 10.0 ** rng.integers(-6, 3)
    total = Auc()
    for rows in np.split(np.arange(500), np.sort(rng.choice(np.arange(1, 500), 3, False))):
        part = Auc()
        part.update(scores[rows].astype("float32"), label[rows])
        total.merge(part.state())
    total.merge(Auc().state())
    assert total.value() == pytest.approx(reference.roc_auc_score(label, scores), abs=1e-12)


def test_auc_keeps_flat_memory_on_many_distinct_scores():
    rng = np.random.default_rng(0)
    label = rng.integers(0, 2, 600_000)
    scores = (rng.normal(size=len(label)) + label).astype("float32")
    auc = Auc()
    for rows in np.split(np.arange(len(label)), 6):
        auc.update(scores[rows], label[rows])
    assert auc.value() == pytest.approx(reference.roc_auc_score(label, scores), abs=1e-6)
    assert len(auc.state()[0]) <= Auc.LIMIT


def test_auc_of_one_class_is_nan():
    auc = Auc()
    auc.update(np.arange(4.0), np.ones(4))
    assert np.isnan(auc.value())


@pytest.mark.parametrize("k", [1, 5])
def test_top_k_equals_scikit_learn_and_ties_earn_nothing(k):
    rng = np.random.default_rng(k)
    scores, label = rng.normal(size=(300, 20)), np.arange(300) % 20
    metric, tied = Accuracy(k), Accuracy(k)
    metric.update(scores, label)
    tied.update(np.zeros_like(scores), label)
    assert metric.value() == reference.top_k_accuracy_score(label, scores, k=k)
    assert tied.value() == k / 20


@pytest.mark.parametrize(
    ("scores", "logits"), [([2.0, -1.0, 0.3, -0.2], True), ([0.9, 0.3, 0.6, 0.4], False)]
)
def test_accuracy_of_one_column_of_logits_or_probabilities(scores, logits):
    metric = Accuracy(from_logits=logits)
    for score, label in zip(scores, [1, 0, 1, 1], strict=True):
        metric.update(np.array([[score]]), np.array([label]))
    assert metric.value() == 0.75


def test_every_kind_of_metric_is_the_same_at_any_batch_size():
    def margin(output, label):
        return (output[:, 1] - output[:, 0]).mean()

    class Positives(paddle.metric.Precision):
        def compute(self, output, label):
            return (output[:, 1] > output[:, 0]).astype("float32"), label

    x, y = plain.classes()
    y = (y == 0).astype("int64")
    kinds = ["accuracy", "auc", margin, Positives(), paddle.metric.Accuracy((1, 2))]
    trainer = Trainer(plain.mlp(outputs=2), metrics=kinds)
    scores = trainer.predict(x)
    expected = {
        "loss": reference.log_loss(y, 1 / (1 + np.exp(-np.diff(scores)[:, 0]))),
        "accuracy": reference.accuracy_score(y, scores.argmax(1)),
        "auc": reference.roc_auc_score(y, scores[:, 1] - scores[:, 0]),
        "margin": margin(scores, y),
        "acc_top1": reference.accuracy_score(y, scores.argmax(1)),
        "acc_top2": 1.0,
        "precision": reference.precision_score(y, scores.argmax(1)),
    }
    for batch_size in (1, 7, len(y)):
        assert trainer.evaluate((x, y), batch_size) == pytest.approx(expected, abs=1e-6)


def test_training_and_validation_do_not_share_counts():
    x, y = plain.classes()
    model = plain.mlp(outputs=2)
    trainer = Trainer(model, plain.momentum(model, 0.0), metrics="auc")
    (entry,) = trainer.fit((x, (y == 0) * 1), (x, (y != 0) * 1))
    assert entry["auc"] + entry["val_auc"] == pytest.approx(1)
    assert entry["auc"] != pytest.approx(0.5)
