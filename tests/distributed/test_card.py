"""The card that a script builds its model on, and what is said of one that cannot work."""

import os
import sys

import paddle
import pytest

from fleettrain import Trainer
from fleettrain.compat import cuda
from fleettrain.distributed.card import claim_card
from fleettrain.errors import ConfigError
from fleettrain.launch import doctor, layout
from fleettrain.utils.imports import after_import
from tests import jobs, simulated

SELECTED = "FLAGS_selected_gpus"
SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2)",
    "SLURM_STEP_NODELIST": "gpu[1-2]",
    "SLURM_NODEID": "1",
    "SLURM_PROCID": "6",
    "SLURM_LOCALID": "2",
}
PYTORCH_JOB = {
    "RANK": "7",
    "LOCAL_RANK": "3",
    "WORLD_SIZE": "8",
    "MASTER_ADDR": "master",
    "MASTER_PORT": "1",
}


def launched(kind, rank, servers=0):
    """The variables from `launch --nproc_per_node 3`, which Slurm's script and the pods run too."""
    tasks = [layout.Task("worker", n, 0) for n in range(3)] + [layout.Task("server", 0, 0)][
        :servers
    ]
    addresses = [f"127.0.0.1:{port}" for port in range(1, len(tasks) + 2)]
    return layout.role_variables(tasks, addresses, 0, [])[layout.Task(kind, rank, 0)]


@pytest.fixture
def set_all(monkeypatch):
    return lambda variables: [monkeypatch.setenv(*item) for item in variables.items()]


@pytest.fixture
def host(monkeypatch):
    """Paddle's answers on a host with four A100s, which a test may change."""
    host = {"device": "gpu:0", "cards": 4, "capability": (8, 0), "cudnn": 8600}
    monkeypatch.setenv(SELECTED, "")  # so that it is put back
    monkeypatch.delenv(SELECTED)
    monkeypatch.setattr(cuda, "is_pypi_wheel", lambda: True)
    monkeypatch.setattr(paddle, "get_device", lambda: host["device"])
    monkeypatch.setattr(paddle, "set_device", lambda device: host.update(device=device))
    monkeypatch.setattr(paddle.device, "get_cudnn_version", lambda: host["cudnn"])
    monkeypatch.setattr(paddle.device.cuda, "device_count", lambda: host["cards"])
    monkeypatch.setattr(paddle.device.cuda, "get_device_name", lambda _: "card")
    monkeypatch.setattr(paddle.device.cuda, "get_device_capability", lambda _: host["capability"])
    return host


@pytest.mark.parametrize(
    ("variables", "change", "expected"),
    [
        ({}, {}, "gpu:0"),
        (SRUN, {}, "gpu:2"),
        (SRUN, {"cards": 1}, "gpu:0"),
        (SRUN, {"cards": 2}, "cpu"),
        (SRUN, {"device": "cpu"}, "cpu"),
        (SRUN, {"device": "gpu:1"}, "gpu:1"),
        (SRUN | {"FLAGS_selected_gpus": "0"}, {}, "gpu:0"),
        (PYTORCH_JOB, {}, "gpu:3"),
        (launched("worker", 1), {}, "gpu:1"),
        (launched("server", 0, servers=1), {}, "cpu"),
        ({}, {"capability": (8, 9)}, "gpu:0"),
    ],
)
def test_the_card_that_is_claimed(host, set_all, variables, change, expected):
    set_all(variables)
    host.update(change)
    claim_card()
    assert host["device"] == expected
    if expected in ("gpu:2", "gpu:3"):
        assert os.environ[SELECTED] == expected[-1]


def test_the_card_is_claimed_when_paddle_is_imported_second():
    """test_device.py has the other order."""
    script = (
        "import sys, fleettrain; assert 'paddle' not in sys.modules\n"
        "import paddle; print(paddle.nn.Linear(1, 1).weight.place)"
    )
    ((_, output),) = jobs.run(["-c", script], [simulated.variables(cards=4) | SRUN])
    assert "Place(sim:2)" in output


def test_an_action_waits_for_the_import_itself(tmp_path, monkeypatch):
    (tmp_path / "awaited.py").write_text("value = 3")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    after_import("awaited", lambda: seen.append(sys.modules["awaited"].value))
    assert sys.meta_path[0].find_spec("awaited") and not seen
    __import__("awaited")
    del sys.modules["awaited"]
    assert seen == [3]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"capability": (9, 0)}, r"no kernels for the card \(sm_90\).*paddlepaddle-gpu==3"),
        ({"capability": (12, 0)}, "sm_120"),
        ({"capability": (6, 0)}, "sm_61 or later"),
        ({"cudnn": None}, "cannot load cuDNN 8.*LD_LIBRARY_PATH"),
    ],
)
def test_a_card_that_cannot_work_is_the_first_error(host, change, words, monkeypatch):
    host.update(change)
    claim_card()
    assert host["device"] == "cpu"
    with pytest.raises(ConfigError, match=words) as error:
        Trainer(paddle.nn.Layer())
    card = type("Card", (), {"name": "card", "total_memory": 0})
    monkeypatch.setattr(paddle.device.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(doctor, "nccl_problems", tuple)
    (problem,) = doctor._check_paddle()
    assert problem in str(error.value)


def test_ranks_without_nccl_are_refused(host, set_all, monkeypatch):
    def missing():
        raise RuntimeError("libnccl.so: cannot open shared object file")

    monkeypatch.setattr(paddle.base.core, "nccl_version", missing, raising=False)
    monkeypatch.setattr("fleettrain.trainer.trainer.expect", lambda role: None)
    set_all(PYTORCH_JOB)
    with pytest.raises(ConfigError, match="cannot load NCCL"):
        Trainer(paddle.nn.Layer())
