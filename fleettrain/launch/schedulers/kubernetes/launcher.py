"""The launcher in a pod, which Kubernetes may take away and replace at any time.

To the other pods a lost one can look like any failure. So none judges a failure at once: all meet
again first, and it was the script's only if the same launchers are there.
"""

import os
import re
import signal
import sys
import time
from dataclasses import replace

from fleettrain.distributed.variables import port_of
from fleettrain.errors import PeerError
from fleettrain.launch.exit_status import ExitStatus
from fleettrain.launch.job import Job
from fleettrain.launch.local.hosts import Hosts
from fleettrain.launch.local.supervisor import Supervisor
from fleettrain.utils.log import say

VARIABLE = "FLEETTRAIN_POD"  # set for the launcher of a pod
#: The Job replaces a pod that ends with these codes: the first at no cost, the second at its own.
TAKEN_AWAY, KILLED = 128 + signal.SIGTERM, 128 + signal.SIGKILL

_LAST_WORD_SECONDS = 5
_PATIENT_SECONDS = 30
_INTRODUCTION = re.compile(r"\w+ ([0-9.]{7,15}) ([0-9]{1,5}) (new|failed)")


class _Pods(Hosts):
    """Hosts that tell each other their past, and of which none succeeds without the others.

    A pod that has succeeded is never replaced, so the others could not start again.
    """

    past = ""
    succeeded = False
    _finished, _stopped_at = False, float("inf")

    def locate(self) -> bool:
        if found := super().locate():
            self._launcher = f"{self._launcher.split()[0]} {self.ip} {self.past}"
        return found

    def pasts(self) -> list[tuple[int, str]]:
        """After `join`: the restarts that each launcher knows of, and whether it is new."""
        found = [match for text in self.launchers if (match := _INTRODUCTION.fullmatch(text))]
        if len(found) != len(self._listed):
            raise PeerError(f"a launcher at {self._listed[0]} is not in a pod of this job")
        # For a while, DNS may still give a replaced pod's address.
        ports = map(port_of, self._listed)
        self.endpoints = [f"{match[1]}:{port}" for match, port in zip(found, ports, strict=True)]
        return [(int(match[2]), match[3]) for match in found]

    def status(self, own: ExitStatus | None) -> ExitStatus | None:
        if own and own.code and self._finished:  # told to stop, but the others may have left
            self._stopped_at = min(self._stopped_at, time.monotonic())
            own = ExitStatus() if time.monotonic() < self._stopped_at + _LAST_WORD_SECONDS else own
        self._finished = own == ExitStatus()
        status = super().status(own)
        if status == ExitStatus() and self._unfinished:
            status = ExitStatus(1, "lost contact with another pod", secondary=True)
        self.succeeded = status == ExitStatus()
        return status if status is own or not status else replace(status, elsewhere=True)

    def close(self) -> None:
        deadline = time.monotonic() + _PATIENT_SECONDS
        while self.several and self.succeeded and time.monotonic() < deadline:
            _, posts = self._post("0 leaving")
            if self.node or all(text.endswith("leaving") for _, text in posts.values()):
                break
            time.sleep(0.2)
        super().close()


class _PodSupervisor(Supervisor):
    """Neither a lost pod nor the wait for its replacement uses up one of the script's restarts."""

    _hosts_class = _Pods

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._failure: ExitStatus | None = None  # of the attempt before
        self._given_up = False

    def run(self) -> int:
        self._catch_signals()
        while True:
            status = self._attempt()
            if self._pods.succeeded:
                return 0
            if status.code:
                say(str(status))
            if self._signals:
                return TAKEN_AWAY
            if self._given_up:
                return self._fail(status)
            self._failure = status
            time.sleep(1)

    def _await_hosts(self, hosts: Hosts) -> ExitStatus | None:
        assert isinstance(hosts, _Pods)
        self._pods = hosts
        hosts.past = f"{self._restarts} {'failed' if self._failure else 'new'}"
        report = time.monotonic() + min(10, self._job.join_timeout)
        while not (self._signals or hosts.join()):
            if time.monotonic() > report:
                say(f"waiting for {hosts.missing}. `kubectl get pods` shows which have not started")
                report = time.monotonic() + self._job.join_timeout
        if self._signals:
            return self._stop_request()
        pasts = hosts.pasts() if hosts.several else []
        self._restarts = max([self._restarts, *(restarts for restarts, _ in pasts)])
        if not self._failure:
            return None
        if any(state == "new" for _, state in pasts):
            say("starting again with a new pod, which does not count as a restart")
        elif self._restarts >= self._job.max_restarts:
            self._given_up = True
            return self._failure
        else:
            self._restarts += 1
            say(f"restart {self._restarts} of {self._job.max_restarts}")
        return None

    def _fail(self, status: ExitStatus) -> int:
        # When one pod fails, the Job deletes the rest with their logs. Let the cause be first.
        deadline = time.monotonic() + _PATIENT_SECONDS * (status.secondary or status.elsewhere)
        while time.monotonic() < deadline and not self._signals:
            time.sleep(0.1)
        return 1 if status.code in (TAKEN_AWAY, KILLED) else status.code


def run(job: Job) -> int:
    """Run this pod's share of the job, and return the container's exit code."""
    # A container's first process is deaf to a signal for which it has no handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(TAKEN_AWAY))
    if not os.access("/tmp", os.W_OK):  # Paddle's import needs a folder, and this one is a volume
        os.environ.setdefault("TMPDIR", "/dev/shm")
    return _PodSupervisor(job).run()
