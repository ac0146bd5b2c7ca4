import errno
import os
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import paddle
import pytest

from fleettrain import storage
from fleettrain.callbacks import EMA, Checkpoint
from fleettrain.errors import CheckpointError, ConfigError, NonFiniteError
from fleettrain.storage import Series
from tests.callbacks import runs
from tests.callbacks.runs import At, Crashed, Steps, run
from tests.storage import s3

FORMAT_1 = Path(__file__).with_name("format-1")


@pytest.fixture(scope="module")
def unbroken():
    return run()


def crash(step, *callbacks):
    with pytest.raises(Crashed):
        run(*callbacks, At(step))


@pytest.mark.parametrize("step", [1, 2, 5, 6, 7, 15])
def test_resume_is_exact_from_any_step(tmp_path, unbroken, step, capsys):
    crash(step, Checkpoint(tmp_path, every_steps=1))
    np.testing.assert_equal(run(Checkpoint(tmp_path), steps := Steps()), unbroken)
    assert steps.seen == list(range(step, 16))
    assert ("resuming from" in capsys.readouterr().err) == (step > 1)


@pytest.mark.parametrize("max_steps", [7, 10])
def test_a_stopped_run_can_be_repeated_or_extended(tmp_path, unbroken, max_steps):
    first = run(Checkpoint(tmp_path), max_steps=max_steps)
    np.testing.assert_equal(run(Checkpoint(tmp_path), steps := Steps(), max_steps=max_steps), first)
    assert steps.seen == []
    np.testing.assert_equal(run(Checkpoint(tmp_path)), unbroken)


def test_rows_before_the_position_are_not_read_again(tmp_path):
    read = []

    class Rows(paddle.io.Dataset):
        def __len__(self):
            return 1000

        def __getitem__(self, index):
            read.append(index)
            return runs.X[index % 60], runs.Y[index % 60]

    class Start(runs.Callback):
        def on_fit_start(self, state):
            self.sampled = read.copy()  # to recognise the data
            read.clear()

    runs.trainer(Checkpoint(tmp_path)).fit(Rows(), batch_size=8, shuffle=False, max_steps=3)
    read.clear()
    runs.trainer(Checkpoint(tmp_path), start := Start()).fit(Rows(), batch_size=8, shuffle=False)
    assert sorted(read) == list(range(24, 1000))
    assert len(start.sampled) <= 64


def test_a_script_that_calls_fit_twice_resumes_in_the_second_call(tmp_path):
    def script(*callbacks):
        trainer = runs.trainer(*callbacks)
        runs.fit(trainer, epochs=1)
        return runs.fit(trainer, epochs=2)

    with pytest.raises(Crashed):
        script(Checkpoint(tmp_path, every_steps=4), At(14))
    np.testing.assert_equal(script(Checkpoint(tmp_path), steps := Steps()), script())
    assert steps.seen == [13, 14, 15]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [5, 10, 15]),
        ({"every_steps": 4, "keep": None}, [4, 5, 8, 10, 12, 15]),
        ({"every_minutes": 1e-9, "keep": None}, [2, 4, 5, 7, 9, 10, 12, 14, 15]),
        ({"every_minutes": 60}, [5, 10, 15]),
        ({"keep": 1, "monitor": "val_loss", "mode": "max"}, [5, 15]),
    ],
)
def test_when_it_saves_and_what_it_keeps(tmp_path, options, steps):
    run(Checkpoint(tmp_path, **options))
    assert sorted(os.listdir(tmp_path)) == [f"step-{step:08}" for step in steps]


@pytest.mark.parametrize("max_steps", [7, 15])
def test_the_best_checkpoint_gives_the_best_score(tmp_path, max_steps):
    history = run(Checkpoint(tmp_path, keep=1), max_steps=max_steps)["history"]
    trainer = runs.trainer()
    trainer.load(tmp_path / "best")
    best = min(entry["val_loss"] for entry in history)
    assert trainer.evaluate(runs.VALID)["loss"] == pytest.approx(best)


def test_training_goes_on_during_a_write_which_sees_none_of_it(tmp_path, monkeypatch):
    later, add = threading.Event(), Series.add
    monkeypatch.setattr(Series, "add", lambda *given: later.wait(30) and add(*given))
    run(Checkpoint(tmp_path), At(8, lambda state: later.set()))
    saved = storage.read(tmp_path / "step-00000005")[0]["model"]
    np.testing.assert_equal(saved, run(epochs=1)["weights"])


@pytest.mark.parametrize("step", [8, 14])
def test_a_full_disk_raises_and_leaves_earlier_checkpoints(tmp_path, monkeypatch, unbroken, step):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    run(Checkpoint(tmp_path), max_steps=step - 1)
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="No space left"):
        run(Checkpoint(tmp_path), At(step, lambda state: patch.setattr(os, "fsync", full)))
    assert Series(tmp_path).steps()[-1] == step - 1
    np.testing.assert_equal(run(Checkpoint(tmp_path)), unbroken)


def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(tmp_path, unbroken, capsys):
    crash(12, Checkpoint(tmp_path))
    os.truncate(next(tmp_path.glob("step-*10/main-*")), 100)
    np.testing.assert_equal(run(Checkpoint(tmp_path), steps := Steps()), unbroken)
    assert steps.seen[0] == 6
    assert "step-00000010 is damaged" in capsys.readouterr().err


def test_a_checkpoint_of_another_model_is_refused(tmp_path):
    run(Checkpoint(tmp_path), epochs=1)
    with pytest.raises(CheckpointError, match=r"0\.weight was saved as \[6, 8\] but is \[6, 4\]"):
        runs.fit(runs.trainer(Checkpoint(tmp_path), model=runs.Model(width=4)))
    assert Series(tmp_path).steps() == [5]


def test_poisoned_weights_replace_no_checkpoint_but_a_mask_may_be_infinite(tmp_path):
    def poison(state):
        state.model[0].bias.set_value(np.full(8, np.nan, "float32"))

    model = runs.Model()
    model.register_buffer("mask", paddle.full([2], float("-inf")))
    trainer = runs.trainer(Checkpoint(tmp_path, keep=1), At(10, poison), model=model)
    with pytest.raises(NonFiniteError, match=r"0\.bias holds NaN or infinity after step 10"):
        runs.fit(trainer, epochs=2)
    assert Series(tmp_path).steps() == [5]


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_signal_saves_everywhere_before_it_ends_the_run(tmp_path, unbroken, number, error):
    def send(state):
        for _ in range(3):
            signal.raise_signal(number)

    original = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(error):
            run(Checkpoint(tmp_path / "a"), Checkpoint(tmp_path / "b"), At(7, send))
    finally:
        assert signal.signal(number, original) is signal.default_int_handler
    assert Series(tmp_path / "a").steps() == Series(tmp_path / "b").steps() == [5, 7]
    np.testing.assert_equal(run(Checkpoint(tmp_path / "b")), unbroken)


def test_resume_from_s3(unbroken):
    with s3.bucket() as url:
        crash(9, Checkpoint(f"{url}/run", every_steps=4))
        np.testing.assert_equal(run(Checkpoint(f"{url}/run", keep=1), steps := Steps()), unbroken)
        assert steps.seen[0] == 9
        assert Series(f"{url}/run").steps() == [15]
        with pytest.raises(CheckpointError, match="no-such-bucket"):
            run(Checkpoint("s3://no-such-bucket/run"), At(1))


def test_format_1_still_resumes(tmp_path):
    """Paddle 3.3 wrote step 7 of this run, which has no dropout, and the weights at its end."""
    shutil.copytree(FORMAT_1 / "checkpoints", tmp_path / "run")
    model = runs.Model(width=3, noisy=False)
    result = runs.fit(runs.trainer(Checkpoint(tmp_path / "run"), steps := Steps(), model=model))
    assert steps.seen[0] == 8
    for name, weight in storage.read(FORMAT_1 / "final")[0]["model"].items():
        np.testing.assert_allclose(result["weights"][name], weight, atol=1e-5)


def test_format_1_still_resumes_in_a_second_call_and_again_after_that(tmp_path):
    """Version 0.1 wrote step 8 of this script, and the model that it ends with."""

    def script(*callbacks):
        model = runs.Model(width=3, noisy=False)
        trainer = runs.trainer(EMA(0.5), Checkpoint(tmp_path / "run"), *callbacks, model=model)
        assert runs.fit(trainer, epochs=1)["history"] == []
        trainer.evaluate(runs.VALID)
        runs.fit(trainer, epochs=2)
        return trainer

    shutil.copytree(FORMAT_1 / "second-call", tmp_path / "run")
    with pytest.raises(Crashed):
        script(At(12))
    expected = runs.trainer(model=runs.Model(width=3, noisy=False))
    expected.load(FORMAT_1 / "second-call-final")
    np.testing.assert_allclose(script(At(10)).predict(runs.X), expected.predict(runs.X), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 0}, "keep must be a whole number of 1 or more"),
        ({"every_steps": 0.5}, "every_steps must be"),
        ({"monitor": "val_acuracy"}, "Did you mean 'val_accuracy'"),
        ({"mode": "best"}, "mode='min' or mode='max'"),
    ],
)
def test_wrong_options_are_refused_before_training(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        run(Checkpoint(tmp_path, **options), At(1))
