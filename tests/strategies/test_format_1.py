"""Checkpoints that two ranks of the first release wrote resume to the result that it reached."""

import shutil
from pathlib import Path

import numpy as np

from fleettrain.callbacks import Checkpoint
from tests import jobs
from tests.callbacks.runs import Steps
from tests.strategies import format_1
from tests.strategies.ps_jobs import colocated

WRITTEN = Path(__file__).with_name("format-1")


def resume(folder, name):
    steps = Steps()
    return format_1.predictions(name, Checkpoint(f"{folder}/{name}"), steps), steps.seen


def resume_all(folder):
    return {name: resume(folder, name) for name in format_1.RUNS}


def test_each_strategy_resumes(tmp_path):
    two, one = (str(shutil.copytree(WRITTEN, tmp_path / name)) for name in ("two", "one"))
    alone = {name: resume(one, name) for name in ("sharded", "tables")}
    for results in [*jobs.call(resume_all, colocated(2), two), alone]:
        for name, (predictions, steps) in results.items():
            assert steps == list(range(format_1.SAVED + 1, format_1.END + 1))
            expected = np.load(WRITTEN / f"{name}.npy")
            np.testing.assert_allclose(predictions, expected, atol=1e-5, err_msg=name)
