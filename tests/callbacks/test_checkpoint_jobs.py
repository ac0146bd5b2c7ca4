"""Checkpoints with several processes."""

import atexit
import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import numpy as np
import paddle
import pytest

from fleettrain.callbacks import Checkpoint
from fleettrain.errors import CheckpointError
from fleettrain.storage import Series
from fleettrain.utils import signals
from tests import jobs
from tests.callbacks import kill_and_resume, runs


def without_noise(*callbacks):
    return runs.fit(runs.trainer(*callbacks, model=runs.Model(noisy=False)))


def two_rank_cases(folder):
    results = {"grown": without_noise(Checkpoint(f"{folder}/from-one"))}
    with contextlib.suppress(runs.Crashed):
        without_noise(Checkpoint(f"{folder}/from-two", every_steps=7), runs.At(9))

    def obstruct(state):
        if state.is_main:
            os.mknod(f"{folder}/blocked/step-00000005")

    with pytest.raises(CheckpointError) as failure:
        runs.run(Checkpoint(f"{folder}/blocked"), runs.At(1, obstruct))
    results["failure"] = str(failure.value)

    def terminate(state):
        if state.rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit) as exit:
        runs.run(Checkpoint(f"{folder}/terminated"), runs.At(7, terminate))
    return {**results, "code": exit.value.code}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("jobs")


@pytest.fixture(scope="module")
def ranks(folder):
    with pytest.raises(runs.Crashed):
        without_noise(Checkpoint(folder / "from-one", every_steps=7), runs.At(9))
    return jobs.call(two_rank_cases, 2, str(folder))


def test_a_run_resumes_on_another_number_of_ranks(folder, ranks):
    expected = without_noise()
    shrunk = without_noise(Checkpoint(folder / "from-two"), steps := runs.Steps())
    assert steps.seen[0] == 8
    for result in [shrunk, *(rank["grown"] for rank in ranks)]:
        for name, weight in expected["weights"].items():
            np.testing.assert_allclose(result["weights"][name], weight, atol=1e-5)
        assert result["history"] == [pytest.approx(e, abs=1e-5) for e in expected["history"]]


def test_a_failed_write_raises_on_every_rank(ranks):
    assert all("it is a file" in rank["failure"] for rank in ranks)


def test_sigterm_on_one_rank_saves_and_ends_all(folder, ranks):
    assert [rank["code"] for rank in ranks] == [143, 143]
    assert Series(folder / "terminated").steps() == [5, 7]


def hold(folder):
    with Series(folder).claimed():
        print("holding", flush=True)
        time.sleep(120)


def test_a_second_job_is_refused_until_the_first_is_dead(tmp_path):
    with jobs.started([*jobs.command(hold), tmp_path]) as (first,):
        while "holding" not in first.output:
            assert first.code is None, first.output
            time.sleep(0.05)
        with pytest.raises(CheckpointError, match="another job is writing"):
            runs.run(Checkpoint(tmp_path))
    runs.run(Checkpoint(tmp_path))
    assert Series(tmp_path).steps() == [5, 10, 15]


def train_with_workers(folder):
    def terminate_group(state):
        subprocess.run([sys.executable, "-c", f"import os; os.killpg({os.getpgrp()}, 15)"])
        time.sleep(0.5)  # for the workers to die, if they are going to

    class Rows(paddle.io.Dataset):
        def __len__(self):
            return 800

        def __getitem__(self, index):
            return runs.X[index % 60], runs.Y[index % 60]

    loader = paddle.io.DataLoader(Rows(), batch_size=8, num_workers=1)
    runs.trainer(Checkpoint(folder), runs.At(3, terminate_group)).fit(loader)


def test_sigterm_to_the_process_group_spares_data_workers_until_the_save(tmp_path):
    ((code, output),) = jobs.run([*jobs.command(train_with_workers), tmp_path], check=False)
    assert (code, Series(tmp_path).steps()) == (143, [3]), output


def terminate_twice(folder):
    atexit.register(signal.raise_signal, signal.SIGTERM)  # as from a launcher that is late
    runs.run(Checkpoint(folder), runs.At(3, lambda state: signal.raise_signal(signal.SIGTERM)))


def test_a_sigterm_after_the_save_does_not_hide_that_the_run_was_saved(tmp_path):
    ((code, output),) = jobs.run([*jobs.command(terminate_twice), tmp_path], check=False)
    assert (code, Series(tmp_path).steps()) == (143, [3]), output


def test_a_forked_worker_can_still_be_terminated():
    with signals.deferred(print):
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        worker.start()
        worker.terminate()
        worker.join(30)
    assert worker.exitcode == -signal.SIGTERM


def test_a_signal_after_the_last_boundary_is_not_lost():
    with pytest.raises(SystemExit, match="143"), signals.deferred(print):
        signal.raise_signal(signal.SIGTERM)


def test_kills_lose_nothing():
    kill_and_resume.survive(kills=2)
