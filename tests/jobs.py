"""Running real multi-process jobs from tests."""

import itertools
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fleettrain.utils import tree
from tests.fork_server import Forked, read_at_start

ROOT = Path(__file__).parent.parent

# Below the ports that the system hands out, one of which another process could get meanwhile.
_PORTS = range(20000, 29000)
_ports = itertools.islice(itertools.cycle(_PORTS), random.randrange(len(_PORTS)), None)
_claims = deque()


def free_addresses(count):
    """Addresses that no other test gets, also in another run of pytest on this machine."""
    return [f"127.0.0.1:{_claim_port()}" for _ in range(count)]


def _claim_port():
    """A UDP socket holds the number against other tests, and leaves it free for TCP."""
    if len(_claims) > 100:
        _claims.popleft().close()
    claim = socket.socket(type=socket.SOCK_DGRAM)
    for port in itertools.islice(_ports, len(_PORTS)):
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            claim.bind(("127.0.0.1", port))
            _claims.append(claim)
            return port
    raise OSError(f"no free port in {_PORTS}")


def rank_variables(world_size):
    """The variables of each rank, as a user would set them by hand."""
    addresses = free_addresses(world_size)
    return [
        {
            "PADDLE_TRAINER_ID": str(rank),
            "PADDLE_TRAINERS_NUM": str(world_size),
            "PADDLE_TRAINER_ENDPOINTS": ",".join(addresses),
            "PADDLE_CURRENT_ENDPOINT": address,
        }
        for rank, address in enumerate(addresses)
    ]


@dataclass
class Process:
    popen: subprocess.Popen | Forked
    log: Path

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def code(self):
        return self.popen.poll()


def _start(arguments, extra, cwd, log, index):
    env = {**os.environ, "PYTHONPATH": str(ROOT), **extra}
    with log.open("w") as file:
        if arguments[:2] == ["-m", "tests.jobs"] and not read_at_start(extra):
            return Forked(arguments[1], arguments[2:], env, cwd, log, index)
        return subprocess.Popen(
            [sys.executable, *arguments],
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


@contextmanager
def started(arguments, variables=({},), cwd=None):
    """Start `python *arguments` once for each set of variables, and end whatever is left after."""
    with tempfile.TemporaryDirectory() as folder:
        processes = []
        try:
            for index, extra in enumerate(variables):
                log = Path(folder, f"{index}.log")
                popen = _start(list(map(str, arguments)), extra, cwd or folder, log, index)
                processes.append(Process(popen, log))
            yield list(processes)  # a copy, so that a test cannot drop one from the clean-up
        finally:
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.popen.pid, signal.SIGKILL)
                process.popen.wait()


def wait(processes, timeout=180, check=True):
    """Wait until all have ended. With `check`, fail as soon as one fails."""
    deadline = time.monotonic() + timeout
    while True:
        codes = [process.code for process in processes]
        if (check and any(codes)) or time.monotonic() > deadline:
            logs = "\n".join(f"--- exit code {p.code}\n{p.output}" for p in processes)
            raise AssertionError(f"the job failed or timed out\n{logs}")
        if None not in codes:
            return
        time.sleep(0.05)


def run(arguments, variables=({},), cwd=None, timeout=180, check=True):
    """Run a job to its end, and return the exit code and output of each process."""
    with started(arguments, variables, cwd) as processes:
        wait(processes, timeout, check)
        return [(process.code, process.output) for process in processes]


def call(function, variables, *arguments, timeout=180):
    """Call a test module's function in each process of a job, and return what each returned.

    `variables` is a world size, or each process's variables. Arguments and results are trees of
    arrays and plain values. A process that exits by itself, as a server does, gives None.
    """
    if isinstance(variables, int):
        variables = rank_variables(variables)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "arguments").write_bytes(tree.pack(arguments))
        results = [Path(folder, f"result{index}") for index in range(len(variables))]
        variables = [{**v, "RESULT": str(r)} for v, r in zip(variables, results, strict=True)]
        run(command(function), variables, cwd=folder, timeout=timeout)
        return [tree.unpack(r.read_bytes()) if r.exists() else None for r in results]


def command(function):
    """The arguments for `started` or `run` that call a test module's function."""
    return ["-m", "tests.jobs", function.__module__, function.__name__]


if __name__ == "__main__":
    import importlib

    target = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
    if "RESULT" in os.environ:
        result = target(*tree.unpack(Path("arguments").read_bytes()))
        Path(os.environ["RESULT"]).write_bytes(tree.pack(result))
    else:
        target(*sys.argv[3:])
