"""Lost ranks end the job. Slow ones are in tests/system/test_slow.py."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import paddle
import pytest

from fleettrain import Callback, Trainer
from tests import jobs, plain

QUICK = {"FLEETTRAIN_PEER_TIMEOUT": "8"}
TROUBLES = {
    "raises": lambda: 1 / 0,
    "exits": lambda: sys.exit(0),
    "is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freezes": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}
# The trouble, its rank, the world size and the hook. Of three ranks, only rank 1 watches rank 2.
LOSSES = [
    ("raises", 1, 2, "on_step_start"),
    ("exits", 0, 2, "on_step_start"),
    ("is killed", 2, 3, "on_backward_start"),
    ("freezes", 0, 2, "on_step_end"),
    ("is killed", 1, 2, "on_gradients"),
]


def train(trouble, rank, hook):
    def meet_trouble(self, state):
        if state.step == 2 and state.rank == int(rank):
            TROUBLES[trouble]()
        if state.step == 2 and hook == "on_gradients":
            threading.Event().wait()  # as a read from a GPU does, behind NCCL's lost all-reduce

    callback = type("Trouble", (Callback,), {hook: meet_trouble})()
    Trainer(plain.mlp(), callbacks=[callback], accumulate=2).fit(plain.classes(), batch_size=2)


def other_ranks(trouble, rank, size, hook):
    """How the job ends on the ranks without the trouble."""
    variables = [own | QUICK for own in jobs.rank_variables(size)]
    with jobs.started([*jobs.command(train), trouble, rank, hook], variables) as processes:
        del processes[rank]
        jobs.wait(processes, check=False)
        return [(other.code, other.output) for other in processes]


@pytest.fixture(scope="module")
def endings():
    with ThreadPoolExecutor(len(LOSSES)) as pool:  # the jobs mostly wait
        return dict(zip(LOSSES, pool.map(lambda case: other_ranks(*case), LOSSES), strict=True))


@pytest.mark.parametrize("case", LOSSES, ids=str)
def test_a_lost_rank_is_named_and_ends_the_others(endings, case):
    assert [code for code, _ in endings[case]] == [1] * (case[2] - 1), endings[case]
    assert f"PeerError: rank {case[1]} has" in endings[case][0][1]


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
