"""DCN, DIN, MMoE and TwoTower: they learn, weigh rows, and serve raw rows as they predict."""

import numpy as np
import paddle
import pytest
from sklearn.metrics import log_loss, mean_squared_error, roc_auc_score

from fleettrain import Trainer
from fleettrain.errors import ConfigError, DataError
from fleettrain.models import DCN, DIN, DeepFM, MMoE, TwoTower
from fleettrain.serving import Export
from fleettrain.utils import tree
from tests import jobs
from tests.models.clicks import KINDS, PAIRS, model, rows, table
from tests.strategies.ps_jobs import colocated

TRAIN, VALID = rows(2000), rows(300, 1)


def trained(kind, label=None, **options):
    paddle.seed(0)
    labels = {"weight": "weight", **({"label": label} if label else {})}
    net = model(kind, data := table(kind, TRAIN, **labels), **options)
    trainer = Trainer(net, paddle.optimizer.Adam(0.03, parameters=net.parameters()), progress=False)
    trainer.fit(data, epochs=3, batch_size=100)
    return trainer, table(kind, VALID, **labels)


def chance(logit):
    return 1 / (1 + np.exp(-logit[:, 0].astype(float)))


@pytest.mark.parametrize("kind", KINDS[1:])
def test_it_learns_reports_weighted_results_and_serves_raw_rows(kind, tmp_path):
    label = "again" if kind == "DIN" else None
    trainer, valid = trained(kind, label, dropout=0.1)
    results, predicted = trainer.evaluate(valid, 64), trainer.predict(valid, 64)
    if kind == "MMoE":
        logits = {(task, f"{task}_auc"): predicted[task] for task in ("click", "buy")}
    else:
        logits = {
            (label or "click", "auc"): predicted["score"] if kind == "TwoTower" else predicted
        }
    weights, loss = {"sample_weight": VALID["weight"]}, 0
    for (task, metric), logit in logits.items():
        auc = roc_auc_score(VALID[task], logit[:, 0], **weights)
        assert results[metric] == pytest.approx(auc, abs=1e-4) and auc > 0.85
        loss += log_loss(VALID[task], chance(logit), **weights)
    assert results["loss"] == pytest.approx(loss, abs=1e-4)

    trainer.export(tmp_path / "m")
    export = Export(tmp_path / "m")
    strange = [{"user": "new", "item": None, "seen": [], "price": None}]
    for raw, expected in (
        (VALID, predicted),
        (strange, trainer.predict(table(kind, strange, label=None))),
    ):
        found = export.predict(raw)
        assert not isinstance(found, dict) or list(found) == list(expected)
        for own, other in zip(tree.leaves(found), tree.leaves(expected), strict=True):
            np.testing.assert_allclose(own, other, atol=1e-4)


def test_dcn_crosses_the_features_as_in_the_paper():
    dense, ids = np.float32([[0.5], [-2]]), np.array([[1, 2], [2, 1]])
    trainer = Trainer(net := DCN(2, 1, embedding_dim=3, hidden=(), cross_layers=2, init_scale=1.0))
    trainer.fit((dense, ids, np.arange(2)))
    x = first = np.hstack([net.embedding(ids).numpy().reshape(2, -1), dense])
    for layer in net.cross:
        x = first * (x @ layer.weight.numpy() + layer.bias.numpy()) + x
    expected = x @ net.deep[0].weight.numpy() + net.deep[0].bias.numpy()
    np.testing.assert_allclose(trainer.predict((dense, ids)), expected, atol=1e-5)


def test_mmoe_weighs_its_tasks_and_takes_numbers():
    tasks = {"minutes": 0.5, "click": 2}
    trainer, valid = trained("MMoE", ["click", "minutes"], tasks=tasks, regression=["minutes"])
    results, found = trainer.evaluate(valid), trainer.predict(valid)
    weights = {"sample_weight": VALID["weight"]}
    error = mean_squared_error(VALID["minutes"], found["minutes"], **weights)
    assert results["minutes_rmse"] == pytest.approx(error**0.5, abs=1e-4) and error < 0.2
    loss = 0.5 * error + 2 * log_loss(VALID["click"], chance(found["click"]), **weights)
    assert results["loss"] == pytest.approx(loss, abs=1e-4)


def test_each_tower_reads_only_its_own_columns():
    trainer, valid = trained("TwoTower")
    before = trainer.predict(valid)
    for changed, same, columns in ("item", "user", ["item", "price"]), ("user", "item", ["user"]):
        other = {**VALID, **{name: VALID[name][::-1] for name in columns}}
        after = trainer.predict(table("TwoTower", other))
        np.testing.assert_array_equal(after[same], before[same])
        assert not np.allclose(after[changed], before[changed])


def in_batch(labelled):
    paddle.seed(0)
    options = {"weight": "weight"} if labelled else {"label": None}
    net = model("TwoTower", data := table("TwoTower", rows(45), **options), negatives="batch")
    optimizer = paddle.optimizer.SGD(0.05, net.parameters())
    trainer = Trainer(net, optimizer, labels=None if labelled else 0, progress=False)
    trainer.fit(data, epochs=3, global_batch_size=11)  # the last batch has one row
    return trainer.evaluate(data, global_batch_size=45)["loss"], trainer.predict(data)


def test_in_batch_negatives_are_those_of_all_ranks():
    for labelled in False, True:
        loss, found = in_batch(labelled)
        scores = found["user"] @ found["item"].T / 0.2
        losses, data = np.log(np.exp(scores).sum(1)) - scores.diagonal(), rows(45)
        expected = np.average(losses * data["click"], weights=data["weight"])
        assert loss == pytest.approx(expected if labelled else losses.mean(), abs=1e-4)
    for own, predicted in jobs.call(in_batch, colocated(2), True):
        assert own == pytest.approx(loss, abs=1e-4)
        np.testing.assert_allclose(predicted["score"], found["score"], atol=1e-3)


def test_dropout_acts_only_in_training_and_renames_no_weight():
    net, plain = DeepFM(1, 1, dropout=0.5), DeepFM(1, 1)
    assert list(net.state_dict()) == list(plain.state_dict())
    inputs = paddle.ones([4, 1]), paddle.ones([4, 1], "int64")
    assert len(set(net(*inputs).numpy()[:, 0])) > 1
    net.eval()
    assert np.ptp(net(*inputs).numpy()) < 1e-6


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: DeepFM(dropout=1), "dropout must be"),
        (lambda: DIN(3, 0, PAIRS), "list of the columns' names"),
        (lambda: DIN(["items", "seen"], 0, PAIRS), "'item'.*items"),
        (lambda: MMoE(1, 0, ["a"], regression=["b"]), "regression names 'b'"),
        (lambda: MMoE(1, 0, {"a": "binary"}), "a weight for each"),
        (lambda: TwoTower(["a", "b"], user=["a", "b"]), "each tower needs a column"),
    ],
)
def test_wrong_options_are_named(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


@pytest.mark.parametrize(
    "kind, other, message", [("MMoE", "DCN", "each task"), ("DCN", "MMoE", "use MMoE")]
)
def test_the_wrong_number_of_labels_is_named(kind, other, message):
    data = table(other, VALID)
    with pytest.raises(DataError, match=message):
        Trainer(model(kind, data), progress=False).fit(data)
