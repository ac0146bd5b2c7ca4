"""Slow ranks are waited for, and lost ones end the job."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import paddle
import pytest

from fleettrain import Callback, Trainer
from fleettrain.strategies.eager.exchange import Exchange
from tests import jobs, plain

QUICK = {"FLEETTRAIN_PEER_TIMEOUT": "8"}
TROUBLES = {
    "sleeps": lambda: time.sleep(33),  # longer than gloo waits
    "raises": lambda: 1 / 0,
    "exits": lambda: sys.exit(0),
    "is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freezes": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "freezes in backward": lambda: freeze_in_backward(),
}


def freeze_in_backward():
    """By then the other ranks are inside gloo, where no exception reaches them."""
    Exchange.backward = lambda *_: TROUBLES["freezes"]()


def train(trouble, rank):
    class Trouble(Callback):
        def on_step_start(self, state):
            if state.step == 2 and state.rank == int(rank):
                TROUBLES[trouble]()

    Trainer(plain.mlp(), callbacks=[Trouble()]).fit(plain.classes(), batch_size=4)


def other_rank(trouble, rank):
    """How the job ends on the rank without the trouble."""
    patience = {} if trouble == "freezes in backward" else QUICK
    variables = [own | patience for own in jobs.rank_variables(2)]
    with jobs.started([*jobs.command(train), trouble, rank], variables) as processes:
        other = processes[1 - rank]
        jobs.wait([other], check=False)
        return other.code, other.output


LOSSES = [("raises", 1), ("exits", 0), ("is killed", 1), ("freezes", 0)]


@pytest.fixture(scope="module")
def endings():
    cases = [("sleeps", 1), ("freezes in backward", 1), *LOSSES]
    with ThreadPoolExecutor(4) as pool:  # the jobs mostly wait
        return dict(zip(cases, pool.map(lambda case: other_rank(*case), cases), strict=True))


def test_a_slow_rank_is_waited_for(endings):
    code, output = endings["sleeps", 1]
    assert code == 0, output


@pytest.mark.parametrize("case", LOSSES)
def test_a_lost_rank_is_named_and_ends_the_others(endings, case):
    code, output = endings[case]
    assert code == 1, output
    assert f"PeerError: rank {case[1]} has" in output


def test_a_frozen_rank_is_named_before_gloo_gives_up(endings):
    code, output = endings["freezes in backward", 1]
    assert code != 0 and "rank 1 has been silent" in output, output


def spawned():
    trainer = Trainer(plain.mlp())
    entry = trainer.fit(plain.classes(), global_batch_size=10)[0]
    print(f"result {trainer.rank} of {trainer.world_size}: {entry['loss']:.5f}", flush=True)


def spawn():
    paddle.distributed.spawn(spawned, nprocs=2, backend="gloo")


def test_paddles_spawn_gives_roles():
    loss = Trainer(plain.mlp()).fit(plain.classes(), global_batch_size=10)[0]["loss"]
    script = "from tests.distributed.test_waiting import spawn; spawn()"
    ((_, output),) = jobs.run(["-c", script])
    assert all(f"result {rank} of 2: {loss:.5f}" in output for rank in range(2))
