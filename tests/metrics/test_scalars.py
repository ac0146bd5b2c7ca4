"""Scalars from steps and from `state.log`. `on_any_number_of_ranks` also runs in test_ranks.py."""

import contextlib

import numpy as np
import paddle
import pytest
from paddle import nn

from fleettrain import Callback, Trainer
from fleettrain.callbacks import Checkpoint, EarlyStopping, Logger
from fleettrain.errors import ConfigError
from tests import plain
from tests.callbacks import runs

X, Y = plain.classes(17)  # steps of 8, 8 and 1 rows


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = plain.mlp()

    def training_step(self, batch):
        x, y = batch
        self.log("second", x[:, 1].mean())
        return {"loss": nn.functional.cross_entropy(self.body(x), y), "first": x[:, 0].mean()}


class Logs(Callback):
    def on_step_end(self, state):
        state.log("number", state.step)
        if state.step % 3 == 1 and state.rank == state.world_size - 1:
            state.log("rare", paddle.to_tensor([float(state.step)]))

    def on_eval_end(self, state):
        state.log("late", 5)

    def on_epoch_end(self, state):
        if state.is_main:
            state.log("error", state.epoch)


class Points(Logger):
    def __init__(self):
        super().__init__(every_steps=2)
        self.points = {}

    def write(self, values, step):
        for tag, value in values.items():
            self.points.setdefault(tag, []).append((step, value))


def fit(*callbacks, **options):
    trainer = Trainer(Model(), callbacks=[*callbacks, Logs()], progress=False)
    trainer.model.log = trainer.state.log
    options = {"epochs": 2, "global_batch_size": 8, "shuffle": False, **options}
    return trainer.fit((X, Y), (X[:5], Y[:5]), **options)


def on_any_number_of_ranks(folder):
    history = fit(log := Points())
    expected = {
        "first": X[:, 0].mean(),
        "second": X[:, 1].mean(),
        "val_first": X[:5, 0].mean(),
        "val_second": X[:5, 1].mean(),
        "number": (4 * 8 + 5 * 8 + 6) / 17,
        "rare": 4,
        "val_late": 5,
        "error": 1,
    }
    assert history[1].keys() == {"epoch", "step", "loss", "val_loss", *expected}
    assert {name: history[1][name] for name in expected} == pytest.approx(expected, abs=1e-6)
    if log.points:  # on the main rank
        assert log.points["train/rare"] == [(1, 1), (4, 4)]
        assert log.points["train/first"][1] == (2, pytest.approx(X[8:16, 0].mean()))
        assert log.points["epoch/error"] == [(3, 0), (6, 1)]
    assert fit(*[log] * bool(log.points)) == history  # a logger on the main rank alone
    with contextlib.suppress(runs.Crashed):
        fit(Checkpoint(folder, 1), runs.At(5))
    assert fit(Checkpoint(folder, 1)) == [pytest.approx(entry, rel=1e-12) for entry in history]


def test_scalars_are_averaged_logged_and_resumed(tmp_path):
    on_any_number_of_ranks(tmp_path)


def test_a_scalar_of_an_epochs_end_can_be_monitored():
    history = fit(EarlyStopping("error", patience=1), epochs=9, val_every_steps=2)
    assert history[-1]["step"] == 6


@pytest.mark.parametrize("name, value", [("loss", 1), ("accuracy", 1), ("table", np.eye(2))])
def test_a_taken_name_or_several_values_are_refused(name, value):
    with pytest.raises(ConfigError, match=name):
        runs.run(runs.At(1, lambda state: state.log(name, value)))
