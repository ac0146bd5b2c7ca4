"""Whole entities against a count by hand, and each class's value against scikit-learn."""

import numpy as np
import paddle
import pytest
from sklearn.metrics import f1_score, jaccard_score

from fleettrain import Trainer
from fleettrain.callbacks import EarlyStopping
from fleettrain.errors import ConfigError, DataError
from fleettrain.metrics import EntityF1, MeanIoU

TAGS = ["O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in ("PER", "NEW-CITY"))]


def entities(tags):
    found, start = set(), None
    for place, (before, tag) in enumerate(zip(["O", *tags], [*tags, "O"], strict=True)):
        if tag[0] in "IE" and before[0] in "BI" and tag[2:] == before[2:]:
            continue
        if before != "O":
            found.add((before[2:], start, place))
        start = place
    return found


@pytest.mark.parametrize("weighted", [False, True])
def test_entity_f1_counts_whole_entities(weighted):
    rng = np.random.default_rng(0)
    label = rng.integers(len(TAGS), size=(60, 9))
    scores = rng.normal(size=(60, 9, len(TAGS))) + 2.5 * np.eye(len(TAGS))[label]
    label[(rng.random(label.shape) < 0.2) | (np.arange(60) < 7)[:, None]] = -100
    weights = rng.random(60) if weighted else np.ones(60)
    right = count = 0
    for guess, truth, weight in zip(scores.argmax(2), label, weights, strict=True):
        ours, theirs = (entities([TAGS[n] for n in row[truth >= 0]]) for row in (guess, truth))
        right, count = right + weight * len(ours & theirs), count + weight * len([*ours, *theirs])
    data = {"x": scores, "label": label, **({"sample_weight": weights} if weighted else {})}
    results = Trainer(paddle.nn.Identity(), metrics=[EntityF1(TAGS)]).evaluate(data, 7)
    assert 0.3 < results["entity_f1"] == pytest.approx(2 * right / count)


def test_entity_f1_of_decoded_tags_and_of_tags_without_spans():
    metric = EntityF1(["O", "B-PER", "I-PER"])
    metric.update(np.array([[1, 0, 0, 1], [2, 2, 0, 0]]), np.array([[1, 2, 0, 1], [1, 2, 0, 0]]))
    assert metric.value() == pytest.approx(2 / 3)
    with pytest.raises(ConfigError, match="not 'NOUN'"):
        EntityF1(["NOUN", "VERB"])


def test_the_iou_of_each_class_and_dice():
    rng = np.random.default_rng(0)
    scores, mask = rng.normal(size=(9, 4, 5, 5)), rng.choice([0, 1, 3, 255], (9, 5, 5))
    scores[:, 2] = -9
    loss, metrics = paddle.nn.CrossEntropyLoss(ignore_index=255, axis=1), [MeanIoU(None), "dice"]
    results = Trainer(paddle.nn.Identity(), loss=loss, metrics=metrics).evaluate((scores, mask), 4)
    pair = mask[mask < 255], scores.argmax(1)[mask < 255]
    expected = np.insert(jaccard_score(*pair, average=None), 2, np.nan)
    np.testing.assert_allclose(results["miou"], expected)
    assert results["dice"] == pytest.approx(f1_score(*pair, average="macro"))
    trainer = Trainer(paddle.nn.Conv2D(4, 4, 1), loss=loss, metrics=metrics)
    assert trainer.fit((scores, mask))[-1].keys() == {"epoch", "step", "loss", "dice"}


def test_an_ignored_class_is_not_averaged_in():
    rng = np.random.default_rng(0)
    scores, mask = rng.normal(size=(9, 4, 5, 5)), rng.integers(4, size=(9, 5, 5))
    loss = paddle.nn.CrossEntropyLoss(ignore_index=0, axis=1)
    found = Trainer(paddle.nn.Identity(), loss=loss, metrics=["miou"]).evaluate((scores, mask), 4)
    pair = mask[mask > 0], scores.argmax(1)[mask > 0]
    assert found["miou"] == pytest.approx(jaccard_score(*pair, average="macro", labels=[1, 2, 3]))


@pytest.mark.parametrize(("monitor", "best"), [("val_dice", max), ("val_dice_loss", min)])
def test_dice_and_a_part_of_the_loss_can_be_monitored(monitor, best):
    stop, data = EarlyStopping(monitor), (np.random.rand(64, 2), np.arange(64) % 2)
    model, loss = paddle.nn.Linear(2, 2), {"dice": paddle.nn.CrossEntropyLoss()}
    optimizer = paddle.optimizer.Adam(0.1, parameters=model.parameters())
    trainer = Trainer(model, optimizer, loss=loss, metrics=["dice"], callbacks=[stop])
    values = [entry[monitor] for entry in trainer.fit(data, data, epochs=3)]
    assert stop.best == best(values) and len(set(values)) > 1


def test_a_scikit_metric_that_cannot_read_logits_fails_in_the_first_step():
    trainer = Trainer(paddle.nn.Linear(2, 2), metrics=[f1_score])
    with pytest.raises(DataError, match="gets the model's output as it is"):
        trainer.fit((np.random.rand(64, 2), np.arange(64) % 2), batch_size=8)
    assert trainer.state.step == 0
