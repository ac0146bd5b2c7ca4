"""The built-in metrics read an output as its loss does, and meet the right label."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F
from sklearn import metrics as reference

from fleettrain import Trainer
from fleettrain.errors import ConfigError
from fleettrain.metrics import Accuracy, Auc

rng = np.random.default_rng(0)
SMALL = rng.uniform(0.05, 0.95, (40, 3)).astype("float32")  # logits or probabilities, who can say
FLAGS = rng.integers(2, size=(40, 3)).astype("float32")
WEIGHTS = rng.uniform(0, 3, 40).astype("float32")
LOGIT, CLICK = rng.normal(size=(40, 1)).astype("float32"), FLAGS[:, :1]
BCE = F.binary_cross_entropy_with_logits


def evaluate(data, loss, metrics="accuracy"):
    return Trainer(nn.Identity(), loss=loss, metrics=metrics).evaluate(data, 7)


def hinge(output, label):
    return F.relu(1 - output * (2 * label - 1)).mean()


@pytest.mark.parametrize(
    ("loss", "threshold"),
    [
        (nn.BCEWithLogitsLoss(), 0),
        (nn.BCELoss(), 0.5),
        (F.sigmoid_focal_loss, 0),
        (lambda o, y: BCE(o.flatten(), y.flatten()), 0),
        (lambda o, y: F.binary_cross_entropy(F.sigmoid(o), y), 0),
        (lambda o, y: -(y * paddle.log(o + 1e-7)).mean(), 0.5),
    ],
)
@pytest.mark.parametrize("columns", [1, 3])
def test_logit_or_probability_follows_from_the_loss(loss, threshold, columns):
    output, label = SMALL[:, :columns], FLAGS[:, :columns]
    wanted = ((output > threshold) == label).mean()
    assert evaluate((output, label), loss)["accuracy"] == pytest.approx(wanted)


def test_a_loss_that_does_not_show_it_needs_the_option():
    with pytest.raises(ConfigError, match="from_logits=True"):
        evaluate((SMALL, FLAGS), hinge)
    found = evaluate((SMALL, FLAGS), hinge, Accuracy(from_logits=True))
    assert found["accuracy"] == pytest.approx(FLAGS.mean())


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(axis=1, ignore_index=255),
        lambda o, y: F.cross_entropy(o.transpose([0, 2, 3, 1]), y, ignore_index=255),
        lambda o, y: F.nll_loss(F.log_softmax(o, 1), y, ignore_index=255),
    ],
)
def test_class_maps_whose_shape_fits_either_axis(loss):
    maps = rng.normal(size=(9, 4, 4, 4)).astype("float32")
    label = rng.choice([0, 1, 2, 3, 255], (9, 4, 4))
    wanted = (maps.argmax(1) == label)[label != 255].mean()
    assert evaluate((maps, label), loss)["accuracy"] == pytest.approx(wanted)


def test_sample_weights_equal_scikit_learn():
    data = {"input": LOGIT, "label": CLICK, "sample_weight": WEIGHTS}
    found = evaluate(data, BCE, {"accuracy": "accuracy", "auc": "auc", "ap": Auc("PR")})
    weighted = {"sample_weight": WEIGHTS}
    assert found == pytest.approx(
        {
            "loss": reference.log_loss(CLICK, 1 / (1 + np.exp(-LOGIT)), **weighted),
            "accuracy": reference.accuracy_score(CLICK, LOGIT > 0, **weighted),
            "auc": reference.roc_auc_score(CLICK, LOGIT, **weighted),
            "ap": reference.average_precision_score(CLICK, LOGIT, **weighted),
        },
        1e-5,
    )
    for metric in hinge, paddle.metric.Precision():
        with pytest.raises(ConfigError, match="argument named sample_weight"):
            evaluate(data, BCE, [metric])


def test_paddles_metrics_keep_their_arguments_and_get_probabilities():
    coarse, chance = paddle.metric.Auc(num_thresholds=4), 1 / (1 + np.exp(-LOGIT))
    coarse.update(np.c_[1 - chance, chance], CLICK)
    metrics = {"coarse": coarse, "p": paddle.metric.Precision(), "r": paddle.metric.Recall()}
    found = evaluate((LOGIT, CLICK), BCE, metrics)
    assert found["coarse"] == pytest.approx(coarse.accumulate())
    assert found["p"] == pytest.approx(reference.precision_score(CLICK, LOGIT > 0))
    assert found["r"] == pytest.approx(reference.recall_score(CLICK, LOGIT > 0))
    found = evaluate((SMALL, FLAGS.argmax(1)), None, {"a": paddle.metric.Accuracy((1, 2))})
    assert list(found) == ["loss", "a_acc_top1", "a_acc_top2"]


def test_a_metric_objects_dict_goes_by_name():
    class Two(paddle.metric.Precision):
        def name(self):
            return ["low", "high"]

        def accumulate(self):
            return {"high": 2, "low": 1}

    found = evaluate((LOGIT, CLICK), BCE, [Two()])
    assert (found["low"], found["high"]) == (1, 2)


@pytest.mark.parametrize(
    ("keyed", "metrics", "wanted"),
    [
        (
            True,
            {"cvr": "auc", "ctr": ["auc", "accuracy"]},
            {"cvr": 0, "ctr_auc": 1, "ctr_accuracy": 1},
        ),
        (True, ["auc"], {"auc": 1, "auc_ctr": 1, "auc_cvr": 0}),
        (False, {"a": "accuracy", "b": "accuracy"}, {"a": 1, "b": 0}),
        (False, [Auc(output=1)], {"auc": 0}),
    ],
)
def test_several_outputs_meet_their_labels(keyed, metrics, wanted):
    class Tasks(nn.Layer):
        def forward(self, x):
            return {"ctr": x, "cvr": x * 2} if keyed else (x, x * 2)

        def loss(self, output, label):
            return sum(BCE(output[key], label[key]) for key in (output if keyed else (0, 1)))

    right, wrong = (LOGIT > 0).astype("float32"), (LOGIT < 0).astype("float32")
    data = LOGIT, {"cvr": wrong, "ctr": right} if keyed else (right, wrong)
    found = Trainer(Tasks(), metrics=metrics).evaluate(data)
    del found["loss"]
    assert found == wanted
