"""The processes of one host, started through Paddle's fleetrun."""

import ctypes
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from fleettrain.compat import fleetrun
from fleettrain.launch.exit_status import ExitStatus
from fleettrain.launch.layout import Slot
from fleettrain.launch.local.process import TRACEBACK, Process

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _end_with_parent() -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


class Processes:
    """One attempt on this host. Closing it ends the processes and all that they started."""

    def __init__(self, count: int, master: fleetrun.Master | None) -> None:
        self.all: list[Process] = []
        self.attempt_id = ""  # the same on every host
        self._count, self._master = count, master
        self._keepers: list[socket.socket] = []
        self._not_ours = set(psutil.Process().children(recursive=True))
        _prctl(_SET_CHILD_SUBREAPER, 1)  # orphans become our children, so none can hide
        self._stack = ExitStack()
        folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="fleettrain-"))
        self._listener = self._stack.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(f"{folder}/socket")
        self._listener.listen(count)
        self._listener.settimeout(0.1)
        keeper = str(Path(__file__).with_name("keeper.py"))
        command = [sys.executable, "-I", "-S", keeper, f"{folder}/socket"]
        if count > 1 or master:  # a lone process needs no launcher
            command = fleetrun.command(count, folder, master) + command
        self._log = Path(folder, "fleetrun.log")
        with self._log.open("w") as log:
            self._fleetrun = subprocess.Popen(
                command,
                env=fleetrun.environment(count),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for us to pass on
                # It would wait for the other hosts, and hold the port, long after we were killed.
                preexec_fn=_end_with_parent if master else None,
            )

    def ready(self) -> ExitStatus | None:
        """Success once fleetrun has met the other hosts and started a keeper for each process."""
        with suppress(TimeoutError):
            while len(self._keepers) < self._count:
                self._keepers.append(self._stack.enter_context(self._listener.accept()[0]))
                with self._keepers[-1].makefile() as greeting:
                    self.attempt_id = greeting.readline().strip()
            return ExitStatus()
        if self._fleetrun.poll() is None:
            return None
        return ExitStatus(
            1, "fleetrun failed", self._log.read_text(errors="replace")[-2000:].strip()
        )

    def start(self, command: Sequence[str], environments: Mapping[Slot, Mapping[str, str]]) -> None:
        for keeper, (slot, env) in zip(self._keepers, environments.items(), strict=True):
            self.all.append(Process(slot, keeper, first=not self.all))
            self.all[-1].start(command, env, hold=self._master is not None)

    @property
    def workers(self) -> list[Process]:
        return [process for process in self.all if process.slot.kind == "worker"]

    def poll(self) -> ExitStatus | None:
        """A failure as soon as there is one, and success once all have ended."""
        codes = [process.code for process in self.all]
        if any(codes):
            return _first(process for process in self.all if process.code)
        return None if None in codes else ExitStatus()

    def first_failure(self) -> ExitStatus | None:
        """What went wrong here, judged after all have ended and their output is in."""
        # A process that we had to end may still be the cause: it raised, then hung on its way out.
        return _first(
            process
            for process in self.all
            if process.code and (not process.signalled or TRACEBACK in process.outcome().details)
        )

    def close(self) -> None:
        for process in self.all:
            process.send(signal.SIGKILL)
        self._fleetrun.kill()
        self._fleetrun.wait()
        while left := set(psutil.Process().children(recursive=True)) - self._not_ours:
            for stray in left:
                with suppress(psutil.Error):
                    stray.kill()
            if psutil.wait_procs(left, timeout=5)[1]:
                break  # stuck in the kernel; waiting longer would hang the launcher too
        for process in self.all:
            for thread in process.threads:
                thread.join(timeout=5)
        self._stack.close()


def _first(failed: Iterable[Process]) -> ExitStatus | None:
    ranked = sorted(failed, key=lambda p: (p.outcome().secondary, p.signalled, p.ended_at))
    return ranked[0].outcome() if ranked else None
