"""What holds for every built-in callback, alone and on two ranks."""

import contextlib
import os
import threading

import numpy as np
import pytest

from fleettrain import callbacks
from fleettrain.callbacks import Callback, Checkpoint, make_callback
from tests import jobs
from tests.callbacks import runs

CLASSES = [getattr(callbacks, name) for name in callbacks.__all__]
NAMES = [c.__name__ for c in CLASSES if isinstance(c, type) and issubclass(c, Callback)]
NAMES = [name for name in NAMES if name not in ("Callback", "Logger", "MLflow")]  # see test_loggers
NEEDED = {"Checkpoint": "dir", "CSV": "path", "TensorBoard": "logdir", "VisualDL": "logdir"}


def exercise(name, folder):
    """Run with the callback unbroken, and again with a crash in the middle of the second epoch."""

    def made(run):
        arguments = {NEEDED[name]: f"{folder}/{name}/{run}"} if name in NEEDED else {}
        return make_callback(name, **arguments)

    def finished(*callbacks):
        trainer = runs.trainer(*callbacks)
        return {**runs.fit(trainer), "predictions": trainer.predict(runs.X)}

    def resumable():
        return made("broken"), Checkpoint(f"{folder}/{name}/resume", every_steps=2)

    whole = finished(made("whole"))
    with contextlib.suppress(runs.Crashed):
        runs.run(*resumable(), runs.At(9))
    resumed = finished(*resumable(), steps := runs.Steps())
    return {"whole": whole, "resumed": resumed, "steps": steps.seen}


def exercise_all(folder):
    folder = f"{folder}/{os.environ.get('PADDLE_TRAINER_ID', 0)}"  # ranks share no disk
    plain = runs.run()
    before = threading.active_count()
    results = {name: exercise(name, folder) for name in NAMES}
    results["plain"] = plain
    results["wrote"] = os.path.exists(folder)
    results["threads"] = threading.active_count() - before
    return results


@pytest.fixture(scope="module", params=[1, 2], ids=["alone", "two ranks"])
def ranks(request, tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("contract"))
    return [exercise_all(folder)] if request.param == 1 else jobs.call(exercise_all, 2, folder)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "MixUp"])
def test_training_is_unchanged(ranks, name):
    for results in ranks:
        np.testing.assert_equal(results[name]["whole"]["weights"], ranks[0]["plain"]["weights"])
        np.testing.assert_equal(results[name]["whole"], ranks[0][name]["whole"])


@pytest.mark.parametrize("name", NAMES)
def test_a_resumed_run_equals_the_unbroken_one(ranks, name):
    for results in ranks:
        assert results[name]["steps"] == list(range(9, 16))
        np.testing.assert_equal(results[name]["resumed"], results[name]["whole"])


def test_only_the_main_rank_writes_and_no_thread_is_left(ranks):
    assert [results["wrote"] for results in ranks] == [True, False][: len(ranks)]
    assert all(results["threads"] <= 1 for results in ranks)  # tqdm's monitor
