"""Validation by step and on several sets, the best weights, and `find_lr`."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.optimizer import lr

from fleettrain import Callback, Trainer, Validation
from fleettrain.callbacks import EMA, Checkpoint, EarlyStopping
from fleettrain.core.weights import get_weights
from fleettrain.errors import ConfigError, DataError
from fleettrain.models import DeepFM
from fleettrain.storage import Series
from tests import jobs, plain
from tests.callbacks import runs
from tests.callbacks.runs import TRAIN, VALID, At, Crashed

WRONG = VALID[0], 1 - VALID[1]
SETS = [Validation("right", VALID), Validation("wrong", WRONG, ["auc"])]


def by_step(*callbacks, noisy=True, val_data=SETS, every=2, **options):
    trainer = runs.trainer(*callbacks, model=runs.Model(noisy=noisy))
    options = {"epochs": 2, "global_batch_size": 8, "val_every_steps": every, **options}
    history = trainer.fit(TRAIN, val_data, **options)
    return {
        "history": history,
        "weights": get_weights(trainer.model),
        "seen": trainer.predict(runs.X),
    }


def test_each_validation_has_an_entry_and_changes_no_training():
    found = by_step()
    assert [entry["step"] for entry in found["history"]] == [2, 4, 5, 6, 8, 10]
    np.testing.assert_equal(found["weights"], runs.run(epochs=2)["weights"])
    for entry in found["history"]:
        trainer = runs.trainer(metrics=["accuracy", "auc"])
        (*_, last) = trainer.fit(TRAIN, max_steps=entry["step"], global_batch_size=8)
        right, wrong = trainer.evaluate(VALID), trainer.evaluate(WRONG)
        del last["auc"], right["auc"], wrong["accuracy"]
        last |= {f"val_right_{name}": value for name, value in right.items()}
        last |= {f"val_wrong_{name}": value for name, value in wrong.items()}
        assert entry == pytest.approx(last, abs=1e-6)


@pytest.mark.parametrize("step", [3, 5, 6, 7])
def test_it_resumes_exactly(tmp_path, step):
    with pytest.raises(Crashed):
        by_step(Checkpoint(tmp_path, monitor="val_wrong_loss"), At(step))
    np.testing.assert_equal(by_step(Checkpoint(tmp_path, monitor="val_wrong_loss")), by_step())


def stopped_early(folder, *callbacks):
    stop = EarlyStopping("val_wrong_loss", 2, restore_best_weights=True)
    return by_step(*callbacks, stop, Checkpoint(folder, keep=1), noisy=False, epochs=9)


@pytest.mark.parametrize("averaged", [False, True])
def test_early_stopping_counts_validations_and_restores_the_best(tmp_path, averaged):
    def more():
        return [EMA(0.5)] * averaged

    with pytest.raises(Crashed):
        stopped_early(tmp_path, *more(), At(5))
    found = stopped_early(tmp_path, *more())
    losses = {entry["step"]: entry["val_wrong_loss"] for entry in found["history"]}
    best = min(losses, key=losses.get)
    assert list(losses)[-3] == best == Series(tmp_path).best()
    np.testing.assert_equal(found["seen"], by_step(*more(), noisy=False, max_steps=best)["seen"])
    np.testing.assert_equal(stopped_early(tmp_path, *more()), found)


def test_early_stopping_copies_the_weights_only_at_a_new_best(monkeypatch):
    copies, model = [], plain.mlp(outputs=2)
    monkeypatch.setattr(
        "fleettrain.callbacks.early_stopping.get_weights", lambda _: copies.append(1) or {"": 0}
    )
    monkeypatch.setattr("fleettrain.callbacks.early_stopping.set_weights", lambda *_: None)
    stop = EarlyStopping(min_delta=9, restore_best_weights=True)
    history = Trainer(model, callbacks=[stop]).fit(TRAIN, TRAIN, epochs=9)
    assert (len(history), len(copies)) == (4, 1)


def test_a_plateau_follows_each_validation_of_the_one_set():
    model = plain.mlp(outputs=2)
    rate = lr.ReduceOnPlateau(0.1, factor=0.5, patience=0, threshold=9.0, threshold_mode="abs")
    trainer = Trainer(model, plain.momentum(model, rate))
    history = trainer.fit(TRAIN, SETS[0], batch_size=8, val_every_steps=2)
    assert (rate(), rate.best) == (0.025, history[0]["val_right_loss"])


@pytest.mark.parametrize(
    ("options", "callbacks", "message"),
    [
        ({"val_data": (TRAIN[0][:0], TRAIN[1][:0])}, [], "val_loss has no rows"),
        ({"val_data": [SETS[0], Validation("a", plain.RowStream([]))]}, [], "val_a_loss has no"),
        ({"val_data": None}, [], "needs val_data"),
        ({"val_data": [SETS[0], VALID]}, [], "make each one a Validation"),
        ({"val_data": [SETS[0], SETS[0]]}, [], "two results are called"),
        ({}, [EarlyStopping()], "unknown monitor 'val_loss'"),
        ({}, [EarlyStopping("val_right_acc")], "Did you mean 'val_right_accuracy'"),
    ],
)
def test_mistakes_are_refused_before_training(options, callbacks, message):
    with pytest.raises((ConfigError, DataError), match=message):
        by_step(*callbacks, At(1), **options)


def test_what_is_ambiguous_or_too_large_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="which of val_right_loss, val_wrong_loss"):
        by_step(Checkpoint(tmp_path))
    with pytest.raises(ConfigError, match="unknown monitor 'spread'"):
        by_step(EarlyStopping("spread", mode="min"))
    clicks = np.zeros((4, 0)), np.arange(4)[:, None], np.arange(4) % 2
    stop = EarlyStopping(restore_best_weights=True)
    with pytest.raises(ConfigError, match="sparse table"):
        Trainer(DeepFM(1, 0), callbacks=[stop]).fit(clicks, clicks)
    with pytest.raises(ConfigError, match="sparse table"):
        Trainer(DeepFM(1, 0)).find_lr(clicks)


def evaluated_from_hooks():
    class Peek(Callback):
        def on_step_end(self, state):
            losses[state.step] = trainer.evaluate(VALID)["loss"]

        def on_eval_end(self, state):
            assert trainer.evaluate(VALID)["loss"] == pytest.approx(state.metrics["val_loss"])

    losses, trainer = {}, runs.trainer(EMA(0.5), Peek())
    found = runs.fit(trainer, epochs=2)
    np.testing.assert_equal(found, runs.run(EMA(0.5), epochs=2))
    assert [losses[5], losses[10]] == pytest.approx([e["val_loss"] for e in found["history"]])


def test_a_hook_can_evaluate():
    evaluated_from_hooks()


def found_rate():
    data, model = plain.classes(600), plain.mlp(nn.Tanh())
    return Trainer(model, paddle.optimizer.SGD(1e-4, model.parameters())).find_lr(
        data, global_batch_size=30, steps=60, max_lr=1000
    )


def test_the_rate_that_is_found_trains_well(tmp_path, capsys):
    rate, losses = found_rate(), []
    assert f"suggested: {rate:.2g}" in capsys.readouterr().err
    for each in (rate, rate / 100, rate * 100):
        model = plain.mlp(nn.Tanh())
        trainer = Trainer(model, paddle.optimizer.SGD(each, model.parameters()))
        losses.append(trainer.fit(plain.classes(600), epochs=3)[-1]["loss"])
    assert losses[0] < 0.7 * min(losses[1:])
    rate.plot(tmp_path / "lr.png")
    assert (tmp_path / "lr.png").read_bytes().startswith(b"\x89PNG")


def test_find_lr_leaves_no_trace(tmp_path):
    trainer = runs.trainer(Checkpoint(tmp_path), EMA())
    runs.fit(trainer, epochs=1)
    trainer.find_lr(TRAIN, steps=30)
    np.testing.assert_equal(runs.fit(trainer, epochs=2)["weights"], runs.run()["weights"])
    assert Series(tmp_path).steps() == [5, 10, 15]


def on_ranks(folder):
    evaluated_from_hooks()
    return stopped_early(folder), float(found_rate())


def test_three_ranks_give_the_same(tmp_path):
    expected, rate = on_ranks(tmp_path / "alone")
    for found, found_at in jobs.call(on_ranks, 3, str(tmp_path / "ranks")):
        plain.assert_close(found["weights"], expected["weights"])
        assert found["history"] == [pytest.approx(e, abs=1e-5) for e in expected["history"]]
        assert found_at == rate
