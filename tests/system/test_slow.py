"""What outlasts gloo's 30 s. The jobs run side by side, and so share one wait."""

import os
import signal
import sys
import time
from contextlib import ExitStack

import numpy as np
import paddle
import pytest
from paddle import nn

from fleettrain import Callback, Trainer
from fleettrain.strategies import DataParallel
from tests import jobs, plain
from tests.system.hosts import ADDRESSES, linked_hosts

pytestmark = pytest.mark.system

LATE = 34  # seconds
MODELS = {"plain": plain.mlp, "batch norm": lambda: plain.mlp(nn.BatchNorm1D(8))}
CASES = [("plain", "backward"), ("batch norm", "backward"), ("plain", "callback")]
FROZEN = "plain", "frozen"


def train(name, where):
    model = MODELS[name]()

    def delay(place):
        if (trainer.state.step, trainer.rank) == (3, 1):
            if where == "frozen":
                os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(LATE * (place == where))

    class Delay(Callback):
        def on_step_end(self, state):
            delay("callback")

    model[-1].weight.register_hook(lambda gradient: delay("backward"))
    strategy = DataParallel(sync_batch_norm=name == "batch norm")
    trainer = Trainer(model, plain.momentum(model), strategy=strategy, callbacks=[Delay()])
    trainer.fit(plain.classes(48), global_batch_size=8, shuffle=False)
    reference = MODELS[name]()
    plain.loop(reference, plain.momentum(reference), plain.classes(48), 8)
    plain.assert_close(plain.weights(model), plain.weights(reference))


def share():
    """One tensor of 64 MB, which the ranks must get from rank 0."""
    paddle.seed(int(os.environ["RANK"]))
    model = nn.Linear(4096, 4096)
    Trainer(model).predict(np.zeros((2, 4096), "float32"))
    print("sum", model.weight.numpy().sum())


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    with ExitStack() as stack:
        hosts = stack.enter_context(linked_hosts(tmp_path_factory.mktemp("hosts")))
        limit = ["tbf", "rate", "12mbit", "burst", "32kb", "latency", "400ms"]
        hosts[0].run("tc", "qdisc", "add", "dev", "wire", "root", *limit)
        job = {"WORLD_SIZE": "2", "MASTER_ADDR": ADDRESSES["alpha"], "MASTER_PORT": "6170"}
        found = {
            "slow link": [
                host.start(sys.executable, *jobs.command(share), env=job | {"RANK": str(rank)})
                for rank, host in enumerate(hosts)
            ]
        }
        for case in [*CASES, FROZEN]:
            started = jobs.started([*jobs.command(train), *case], jobs.rank_variables(2))
            found[case] = stack.enter_context(started)
        del found[FROZEN][1]
        jobs.wait([each for ranks in found.values() for each in ranks], 300, check=False)
        return {case: [(each.code, each.output) for each in found[case]] for case in found}


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_a_late_rank_is_waited_for_and_changes_no_weight(endings, case):
    assert [code for code, _ in endings[case]] == [0, 0], endings[case]


def test_a_rank_that_freezes_in_its_backward_pass_is_named(endings):
    ((code, output),) = endings[FROZEN]
    assert code == 1 and "rank 1 has been silent for 20 s" in output, output
    assert "PeerError: rank 1 has been silent for 40 s" in output


def test_weights_cross_a_slow_link(endings):
    assert [code for code, _ in endings["slow link"]] == [0, 0], endings["slow link"]
    first, second = (output.partition("sum ")[2].split()[0] for _, output in endings["slow link"])
    assert first == second
