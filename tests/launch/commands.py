"""Running the fleettrain command from tests."""

import functools
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from tests import jobs

LAUNCH = ["-m", "fleettrain", "launch"]
TRAIN = Path(__file__).with_name("train.py")
ALL_STEPS = 39
AWKWARD = [
    *("--train", "--gpus=9", "--", "-h", "", "two words", "it's", '"quoted"', "back\\slash"),
    *("$HOME", "$(JOB_COMPLETION_INDEX)", "$$", "`id`", "*", "a\n#SBATCH -N9", "1e-3", "y", "数据"),
]


def launch(*arguments, cwd=None, env=None):
    """Return the exit code and the output."""
    return jobs.run([*LAUNCH, *arguments], [env or {}], cwd, check=False)[0]


def until(condition, timeout=180, pause=0.05):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def result(folder, rank=0):
    return json.loads((folder / f"result{rank}.json").read_text())


@functools.cache
def single_process_weights():
    with tempfile.TemporaryDirectory() as folder:
        jobs.run([TRAIN], cwd=folder)
        return result(Path(folder))["weights"]


def assert_trained(folder, world_size, rank=0):
    """The rank had this many peers, and ended with the weights of one plain process."""
    found = result(folder, rank)
    assert found["world_size"] == world_size
    np.testing.assert_allclose(found["weights"], single_process_weights(), atol=1e-5)
