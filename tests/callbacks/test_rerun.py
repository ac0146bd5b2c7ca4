"""A script that is run again in the same folder, as it was or changed."""

import os
import shutil
import signal

import numpy as np
import paddle
import pytest
from paddle import nn, optimizer
from paddle.optimizer import lr

from fleettrain import Callback, Trainer, storage
from fleettrain.callbacks import EMA, Checkpoint, EarlyStopping
from fleettrain.core.weights import get_weights
from fleettrain.errors import CheckpointError, ConfigError
from fleettrain.models import DeepFM, Word2Vec
from fleettrain.storage import Series
from tests import jobs, plain
from tests.callbacks import runs
from tests.callbacks.runs import TRAIN, VALID, At, Crashed, Steps

OTHER = runs.X[22:], runs.Y[22:]  # as many rows as TRAIN


class Rates(Callback):
    def __init__(self):
        self.seen = []

    def on_step_start(self, state):
        self.seen.append(state.optimizer.get_lr())


def train(folder, *callbacks, data=TRAIN, model=None, rate=0.1, seed=0, epochs=1, **options):
    """Returns the rate of each step that was taken. The first weights are not seeded."""
    model, rates = model or nn.Linear(6, 2), Rates()
    checkpoint = Checkpoint(folder, new_data=options.pop("new_data", "refuse"))
    interval = options.pop("lr_interval", "step")
    own = plain.momentum(model, rate, **options)
    callbacks = [checkpoint, rates, *callbacks]
    trainer = Trainer(model, own, callbacks=callbacks, seed=seed, lr_interval=interval)
    trainer.fit(data, VALID, epochs=epochs, batch_size=8)
    return rates.seen


def loaded(value, how="set_state_dict", folder=None):
    model = nn.Linear(6, 2)
    weights = {"weight": np.full((6, 2), value, "float32"), "bias": np.zeros(2, "float32")}
    if how == "load":
        storage.write(folder / "weights", {"model": weights})
        Trainer(model).load(folder / "weights")
    else:
        getattr(model, how)(weights)
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": OTHER}, "other data"),
        ({"data": (TRAIN[0], 1 - TRAIN[1])}, "other data"),
        ({"seed": 1}, "seed=0, and this run has seed=1"),
    ],
)
def test_another_run_is_refused_and_changes_nothing(tmp_path, change, message):
    train(tmp_path)
    with pytest.raises(CheckpointError, match=f"{message}.*another folder.*new_data='continue'"):
        train(tmp_path, At(6), epochs=2, **change)
    assert len(train(tmp_path, epochs=2)) == 5


@pytest.mark.parametrize("how", ["load", "set_state_dict", "set_dict"])
def test_other_loaded_weights_are_refused_and_the_same_ones_resume(tmp_path, how):
    train(tmp_path / "run", model=loaded(1, how, tmp_path))
    with pytest.raises(CheckpointError, match="weights that the script has loaded"):
        train(tmp_path / "run", model=loaded(2, how, tmp_path))
    assert len(train(tmp_path / "run", epochs=2)) == 5
    assert len(train(tmp_path / "run", model=loaded(1, how, tmp_path), epochs=3)) == 5


def test_a_script_may_load_its_own_checkpoint_or_copy_random_weights_within_the_model(tmp_path):
    def twins():
        model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
        model[1].set_state_dict(model[0].state_dict())
        return model

    train(tmp_path, model=twins())
    assert len(train(tmp_path, model=twins(), epochs=2)) == 5
    Trainer(model := twins()).load(tmp_path)
    assert len(train(tmp_path, model=model, epochs=3)) == 5


def test_other_loaded_tables_are_refused(tmp_path):
    def data(first):
        return first + np.arange(8), np.arange(16).reshape(8, 2), np.eye(2)[np.arange(8) % 2]

    def script(source):
        trainer = Trainer(Word2Vec(4), callbacks=[Checkpoint(tmp_path / "run")])
        trainer.load(tmp_path / source)
        trainer.fit(data(0))

    for name, first in ("a", 0), ("b", 100):
        (trainer := Trainer(Word2Vec(4))).fit(data(first))
        trainer.save(tmp_path / name)
    script("a")
    script("a")
    with pytest.raises(CheckpointError, match="weights that the script has loaded"):
        script("b")


def day(number):
    ids = 10 * number + np.arange(40)[:, None] % 15
    return np.zeros((40, 0)), ids, np.arange(40) % 2


def nightly(folder, number, *callbacks, trainer=None):
    paddle.seed(0)
    checkpoint = Checkpoint(folder, every_steps=2, new_data="continue")
    trainer = trainer or Trainer(DeepFM(1, 0, hidden=(4,)), callbacks=[checkpoint, *callbacks])
    history = trainer.fit(day(number), epochs=2, global_batch_size=8)
    return trainer, (get_weights(trainer.model), trainer.model.embedding.rows(), history)


def nights_with_a_crash(folder):
    nightly(f"{folder}/nights", 0, EMA())
    for step in (11, 17):  # before the night's first checkpoint, and after it
        with pytest.raises(Crashed):
            nightly(f"{folder}/nights", 1, EMA(), At(step))
    nightly(f"{folder}/nights", 1, EMA())
    nightly(f"{folder}/nights", 2, EMA())
    _, found = nightly(f"{folder}/nights", 2, EMA(), At(31))  # a night that is done stays so
    trainer = None
    for number in range(3):
        trainer, expected = nightly(f"{folder}/at-once", number, EMA(), trainer=trainer)
    np.testing.assert_equal(found, expected)
    return found[1]


def test_nights_that_continue_equal_one_process_that_fits_each_day(tmp_path):
    nights_with_a_crash(tmp_path)
    assert Series(tmp_path / "nights").steps() == [26, 28, 30]


def test_new_data_gets_its_own_patience_and_default_schedule(tmp_path):
    class Recipe(nn.Linear):
        def make_optimizer(self, schedule):
            rate = lr.PolynomialDecay(0.1, schedule.total_steps, 0.0)
            return optimizer.SGD(rate, self.parameters())

    seen = []
    for data in (TRAIN, OTHER):
        stop = EarlyStopping(patience=1, min_delta=9)
        callbacks = [Checkpoint(tmp_path, new_data="continue"), stop, rates := Rates()]
        Trainer(Recipe(6, 2), callbacks=callbacks).fit(data, VALID, epochs=4, batch_size=8)
        seen.append(rates.seen)
    assert seen[0] == seen[1] and len(seen[0]) == 10


SCHEDULES = {
    "cosine": lambda size: lr.CosineAnnealingDecay(0.1, size),
    "lambda": lambda size: lr.LambdaDecay(0.1, lambda step: 1 - step / size),
    "linear": lambda size: lr.LinearLR(0.1, size),
    "restarts": lambda size: lr.CosineAnnealingWarmRestarts(0.1, size // 4, 2),
    "warm-up": lambda size: lr.LinearWarmup(lr.PolynomialDecay(0.1, size), 2, 0.0, 0.1),
    "constant": lambda size: 1 / size,
}


@pytest.mark.parametrize("before", ["cosine", "constant", None])
@pytest.mark.parametrize("name", SCHEDULES)
def test_the_scripts_present_schedule_wins_at_the_saved_position(tmp_path, name, before, capsys):
    train(tmp_path / "run", rate=SCHEDULES[before or name](8))
    expected = train(tmp_path / "whole", rate=SCHEDULES[name](16), epochs=3)[5:]
    assert train(tmp_path / "run", rate=SCHEDULES[name](16), epochs=3) == expected
    assert "learning_rate was" in capsys.readouterr().err


def test_a_schedule_that_now_counts_epochs_is_at_the_saved_epoch(tmp_path):
    train(tmp_path, rate=lr.ExponentialDecay(0.1, 0.5))
    rates = train(tmp_path, rate=lr.ExponentialDecay(0.1, 0.5), epochs=2, lr_interval="epoch")
    assert rates == [0.05] * 5


def test_a_plateau_keeps_its_cuts_under_a_new_rate(tmp_path):
    def plateau(rate):
        return lr.ReduceOnPlateau(rate, factor=0.5, patience=0, threshold=9.0, threshold_mode="abs")

    train(tmp_path, rate=plateau(0.1), epochs=2)
    assert train(tmp_path, rate=plateau(0.02), epochs=3) == pytest.approx([0.01] * 5)


def test_a_rate_that_a_callback_set_resumes_and_other_settings_are_reported(tmp_path, capsys):
    train(tmp_path, At(2, lambda state: state.optimizer.set_lr(0.03)))
    assert train(tmp_path, epochs=2) == [0.03] * 5
    assert " was " not in capsys.readouterr().err
    assert train(tmp_path, epochs=3, momentum=0.5) == [0.03] * 5
    assert "momentum was 0.9 in the checkpoint; going on with" in capsys.readouterr().err


def test_a_finished_run_says_that_it_trains_no_further(tmp_path, capsys):
    train(tmp_path)
    assert train(tmp_path) == []
    assert "fit took no step" in capsys.readouterr().err


def stages(folder, *callbacks, first=None):
    """Two calls of `fit`, and all that a script may do between them."""
    trainer = runs.trainer(Checkpoint(f"{folder}/run", 2, keep=1), EMA(0.5), *callbacks)
    found = [runs.fit(trainer, **(first or {"epochs": 3})), trainer.predict(runs.X)]
    trainer.save(f"{folder}/first")
    trainer.load(f"{folder}/run/best")
    found += [get_weights(trainer.model), trainer.fit(OTHER, TRAIN, epochs=3, global_batch_size=8)]
    trainer.load(f"{folder}/run/best")
    return [*found, get_weights(trainer.model)]


def stages_with_a_crash(folder, first=None):
    with pytest.raises(Crashed):
        stages(f"{folder}/broken", At(27), first=first)
    expected = stages(f"{folder}/whole", first=first)
    for steps in ([27], []):
        np.testing.assert_equal(stages(f"{folder}/broken", seen := Steps(), first=first), expected)
        assert seen.seen[:1] == steps


@pytest.mark.parametrize("first", [{"epochs": 3}, {"max_steps": 13}])
def test_a_call_that_is_passed_over_leaves_its_own_weights_history_and_best(tmp_path, first):
    stages_with_a_crash(tmp_path, first)
    saved = (storage.read(tmp_path / name / "first")[0] for name in ("broken", "whole"))
    np.testing.assert_equal(*saved)


def test_a_call_that_cannot_be_passed_over_faithfully_saves_nothing(tmp_path):
    stages(tmp_path)
    with pytest.raises(CheckpointError, match="epochs=4, but ran with epochs=3"):
        stages(tmp_path, first={"epochs": 4})
    shutil.rmtree(tmp_path / "run/step-00000015")
    with pytest.raises(CheckpointError, match="weights of a later call"):
        stages(tmp_path)


class Scores(Callback):
    def __init__(self, **values):
        self.values = values

    def on_eval_end(self, state):
        state.metrics.update({name: each[state.epoch] for name, each in self.values.items()})


def test_best_follows_early_stopping_and_belongs_to_the_latest_fit(tmp_path):
    scores = Scores(val_loss=[1, 2, 3, 4, 5, 6], val_accuracy=[1, 9, 2, 3, 5, 4])
    trainer = runs.trainer(Checkpoint(tmp_path, keep=1), EarlyStopping("val_accuracy", 9), scores)
    runs.fit(trainer)
    assert Series(tmp_path).best() == 10
    runs.fit(trainer)
    assert (Series(tmp_path).best(), Series(tmp_path).steps()) == (25, [10, 15, 25, 30])
    with pytest.raises(ConfigError, match="monitor="):
        runs.run(Checkpoint(tmp_path / "two"), EarlyStopping("val_accuracy"), EarlyStopping())


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_folders_the_newest_wins(tmp_path, order):
    def both():
        return [Checkpoint(tmp_path / "often", 1), Checkpoint(tmp_path / "rarely")][::order]

    with pytest.raises(Crashed):
        runs.run(*both(), At(9))
    np.testing.assert_equal(runs.run(*both(), steps := Steps()), runs.run())
    assert steps.seen[0] == 9


class Watched(plain.Rows):
    """Validation rows, which call `action` at the tenth."""

    def __init__(self, action):
        super().__init__(*(np.concatenate([field] * 100) for field in VALID))
        self.action, self.last = action, 0

    def __getitem__(self, row):
        if row == 9 and self.state.validating:
            self.action()
        self.last = row if self.state.validating else 0
        return super().__getitem__(row)


def interrupted_validation(folder, action, error):
    data, trainer = Watched(action), runs.trainer(Checkpoint(folder), EMA())
    data.state = trainer.state
    with pytest.raises(error):
        trainer.fit(TRAIN, data, epochs=3, global_batch_size=8)
    assert data.last < 100
    np.testing.assert_equal(runs.run(Checkpoint(folder), EMA(), steps := Steps()), runs.run(EMA()))
    assert steps.seen[0] == 6


def test_a_failed_validation_loses_no_training(tmp_path):
    interrupted_validation(tmp_path, lambda: 1 / 0, ZeroDivisionError)


def test_sigterm_does_not_wait_for_validation(tmp_path):
    interrupted_validation(tmp_path, lambda: signal.raise_signal(signal.SIGTERM), SystemExit)


def test_save_replaces_no_checkpoint_and_cannot_pass_for_one(tmp_path):
    runs.fit(trainer := runs.trainer(Checkpoint(tmp_path / "run")), epochs=1)
    shutil.copytree(tmp_path / "run/step-00000005", tmp_path / "copy")
    for name in ("run", "run/step-00000005", "run/step-00000009", "copy"):
        with pytest.raises(CheckpointError):
            trainer.save(tmp_path / name)
    assert os.listdir(tmp_path / "run") == ["step-00000005"]
    trainer.save(tmp_path / "saves/step-00000005")
    with pytest.raises(CheckpointError, match="is a saved model"):
        runs.run(Checkpoint(tmp_path / "saves"))


def on_two_ranks(folder):
    stages_with_a_crash(folder)
    train(f"{folder}/refused")
    for change in ({"data": OTHER}, {"model": loaded(1)}):
        with pytest.raises(CheckpointError, match="new_data"):
            train(f"{folder}/refused", **change)
    interrupted_validation(f"{folder}/term", lambda: os.kill(os.getpid(), 15), SystemExit)
    return nights_with_a_crash(folder)


def test_the_same_holds_on_two_ranks(tmp_path):
    ids, rows = nights_with_a_crash(tmp_path / "alone")
    for found in jobs.call(on_two_ranks, 2, str(tmp_path)):
        np.testing.assert_array_equal(found[0], ids)
        np.testing.assert_allclose(found[1], rows, atol=1e-5)


@pytest.mark.parametrize(
    ("decay", "rows", "cause"), [(0.5, 8, "gamma=0.95.*gamma=0.5"), (0.95, 4, "of 8 rows, not 4")]
)
def test_a_search_in_one_folder_does_not_get_the_first_trials_results(tmp_path, decay, rows, cause):
    def trial(decay, rows, epochs=1):
        trainer = runs.trainer(Checkpoint(tmp_path), decay=decay)
        return trainer.fit(runs.TRAIN, runs.VALID, epochs=epochs, global_batch_size=rows)

    first = trial(0.95, 8)
    for _ in range(2):
        with pytest.raises(CheckpointError, match=f"finished run with other settings .*{cause}"):
            trial(decay, rows)
    assert trial(0.95, 8) == first
    assert trial(decay, rows, epochs=2)[:1] == first
