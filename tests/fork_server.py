"""Starts the processes of test jobs by forking one that has imported Paddle, and nothing of ours.

That import is most of a small job's time. Unlike those of `multiprocessing`, these children end
as any script does, with their exit handlers.
"""

import functools
import json
import os
import random
import runpy
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

# Paddle's import, the libraries that it loads and the interpreter read these.
_READ_AT_START = (
    *("FLAGS_", "CUSTOM_DEVICE", "CUDA_", "GLOG_", "PYTHON", "LD_", "MALLOC_", "GLIBC_"),
    *("OMP_", "MKL_", "KMP_", "OPENBLAS_", "HOME", "TMPDIR"),
)
_ASKING = threading.Lock()  # or two threads could swap their processes' ids, and end the wrong one


def read_at_start(variables):
    return tuple(sorted(item for item in variables.items() if item[0].startswith(_READ_AT_START)))


@functools.cache
def _server(variables, parity):
    env = {k: v for k, v in os.environ.items() if not k.startswith(_READ_AT_START)}
    return subprocess.Popen(
        [sys.executable, "-m", __name__],
        env={**env, **dict(variables)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        text=True,
    )


class Forked:
    """`python -m module *arguments`, with as much of `Popen` as the tests use."""

    def __init__(self, module, arguments, env, cwd, log, index):
        self._status = log.with_suffix(".code")
        request = module, arguments, env, str(cwd), str(log), random.getrandbits(31)
        with _ASKING:
            # Two servers, so that the ranks of a job do not all order their sets alike.
            server = _server(read_at_start(env), index % 2)
            print(json.dumps(request), file=server.stdin, flush=True)
            self.pid = int(server.stdout.readline())

    def poll(self):
        text = self._status.read_text() if self._status.exists() else ""
        return int(text) if text else None

    def wait(self, timeout=300):
        deadline = time.monotonic() + timeout
        while (code := self.poll()) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(0.01)
        return code

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _serve():
    """Returns a request in each child, and ends with the test process."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        request = json.loads(line)
        if not os.fork():  # a parent of its own, which only notes how it ends
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if not (pid := os.fork()):
                return request
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            Path(request[4]).with_suffix(".code").write_text(str(code))
            os._exit(0)
    os._exit(0)


def main():
    before = dict(os.environ)
    import numpy as np
    import paddle

    set_by_paddle = dict(os.environ.items() - before.items())
    module, arguments, env, cwd, log, seed = _serve()
    os.setsid()
    print(os.getpid(), flush=True)
    with open(os.devnull) as nothing, open(log, "w") as file:
        for source, target in (nothing, 0), (file, 1), (file, 2):
            os.dup2(source.fileno(), target)
    os.environ.clear()
    os.environ.update({**env, **set_by_paddle})
    os.chdir(cwd)
    sys.path[0], sys.argv[1:] = cwd, arguments
    # Each process draws its own numbers, as real ones do, but the same on every run of its test.
    random.seed(seed)
    np.random.seed(seed + 1)
    paddle.seed(seed // 2)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
