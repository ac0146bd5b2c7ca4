"""How parameter-server jobs start and how they end."""

import ctypes
import os
import re
import signal
import sys
import time

import pytest

from fleettrain import Callback, Trainer
from fleettrain.strategies import ParameterServer
from fleettrain.strategies.eager.exchange import Exchange
from tests import jobs
from tests.sparse.towers import Towers, rows
from tests.strategies import ps_jobs

QUICK = {"FLEETTRAIN_PEER_TIMEOUT": "6"}


def freeze_in_backward():
    """By then the other workers are inside gloo, where no exception reaches them."""
    Exchange.backward = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)


def await_output(processes, text):
    deadline = time.monotonic() + 120
    while not all(text in process.output for process in processes):
        assert time.monotonic() < deadline, [process.output for process in processes]
        assert all(p.code is None for p in processes), [p.output for p in processes]
        time.sleep(0.05)


def test_word2vec_from_fluids_variables_with_the_server_last():
    script, (server, *workers) = [jobs.ROOT / "examples/word2vec.py"], ps_jobs.fluid(2)
    with jobs.started(script, workers) as first:
        time.sleep(2)
        with jobs.started(script, [server]) as last:
            jobs.wait(first + last)
            neighbours = re.search(r"^rome: (.*)", first[0].output, re.MULTILINE)[1]
            assert set(neighbours.split()) < {"paris", "berlin", "madrid", "vienna"}


def test_the_ctr_example_under_fleetrun(tmp_path):
    launch = ["-m", "paddle.distributed.launch", "--server_num", "1", "--trainer_num", "2"]
    script = [jobs.ROOT / "examples/ctr.py", "--rows", "4000", "--mode", "geo", "--save", "model"]
    jobs.run(launch + script, [ps_jobs.SECRET], cwd=tmp_path)
    logs = "".join(path.read_text() for path in (tmp_path / "log").iterdir())
    assert "synthetic" in logs and "parameter server (geo, 1 server)" in logs
    assert list((tmp_path / "model").glob("part-*"))


class Reporter(Callback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, state):
        if state.step == 2 and state.rank == 1:
            if self.action == "slow":
                ctypes.PyDLL(None).sleep(8)  # without releasing the GIL
            elif self.action == "exit":
                sys.exit(3)
            elif self.action == "freeze":
                freeze_in_backward()
        if state.step == 3:
            print("under way", flush=True)
            if self.action == "pause" and state.rank == 1:
                time.sleep(300)  # killed within a backward pass, it would make gloo abort the other


def train_on(mode, action="none"):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    strategy, callbacks = ParameterServer(mode), [Reporter(action)]
    trainer = Trainer(Towers(True), strategy=strategy, callbacks=callbacks, progress=False)
    trainer.fit(rows(), max_steps=10**9, batch_size=2)


@pytest.mark.parametrize(
    ("mode", "victim", "number", "name"),
    [
        ("sync", 0, signal.SIGKILL, "server 0 at 127.0.0.1"),
        ("sync", 0, signal.SIGSTOP, "server 0 at 127.0.0.1"),
        ("sync", 2, signal.SIGKILL, "worker 1 is dead"),
        ("async", 2, signal.SIGSTOP, "worker 1 is dead, frozen"),
    ],
)
def test_a_lost_peer_is_named_by_all_the_others(mode, victim, number, name):
    workers = 1 if victim == 0 else 2
    # A worker that is only slow, for longer than the timeout, is waited for.
    command = [*jobs.command(train_on), mode, "slow" if mode == "async" else "pause"]
    with jobs.started(command, ps_jobs.with_servers(1, workers, **QUICK)) as processes:
        await_output(processes[1:], "under way")
        os.kill(processes.pop(victim).popen.pid, number)
        jobs.wait(processes, timeout=60, check=False)
        for process in processes:
            assert process.code == 1 and name in process.output, process.output


def test_a_worker_that_freezes_in_backward_is_named_before_gloo_gives_up():
    command = [*jobs.command(train_on), "sync", "freeze"]
    with jobs.started(command, ps_jobs.colocated(2)) as (survivor, _):
        jobs.wait([survivor], timeout=120, check=False)
        assert survivor.code == 1, survivor.output
        assert re.search("PeerError: .*worker 1 .*is dead, frozen", survivor.output)


def test_a_worker_that_exits_early_does_not_hang_those_who_use_its_shard():
    results = jobs.run(
        [*jobs.command(train_on), "sync", "exit"], ps_jobs.colocated(2, **QUICK), check=False
    )
    assert [code for code, _ in results] == [1, 3]
    assert re.search("(rank|worker) 1 has (ended|exited)", results[0][1])


def test_a_server_outlasts_sigterm_and_reports_a_workers_error():
    variables = ps_jobs.with_servers(1, 1)
    with jobs.started([*jobs.command(train_on), "sync"], variables) as (server, worker):
        await_output([worker], "under way")
        server.popen.terminate()
        time.sleep(1)
        assert server.code is None
        worker.popen.send_signal(signal.SIGINT)
        jobs.wait([server, worker], timeout=60, check=False)
        assert server.code == 1 and "worker 0 failed: KeyboardInterrupt" in server.output
