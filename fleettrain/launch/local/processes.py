"""The processes of one host."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import psutil

from fleettrain.launch.exit_status import ExitStatus
from fleettrain.launch.layout import Task
from fleettrain.launch.local.process import TRACEBACK, Process

_SET_CHILD_SUBREAPER = 36
# Reads process groups until its input ends, as it does if the launcher is killed, and kills them.
_CLEANER = ["/bin/sh", "-c", 'all=; while read -r one; do all="$all -$one"; done; kill -9 $all']


class Processes:
    """One attempt on this host. Closing it ends the processes and all that they started."""

    def __init__(self) -> None:
        self.all: list[Process] = []
        self._not_ours = set(psutil.Process().children(recursive=True))
        if sys.platform == "linux":  # orphans become our children, so none can hide
            ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        groups, self._groups = os.pipe()
        self._cleaner = subprocess.Popen(
            _CLEANER, stdin=groups, stderr=subprocess.DEVNULL, start_new_session=True
        )
        os.close(groups)

    def start(self, command: Sequence[str], environments: Mapping[Task, Mapping[str, str]]) -> None:
        """Run the script once in each of the environments."""
        for task, env in environments.items():
            self.all.append(Process(task, command, env, first=not self.all))
            with suppress(BrokenPipeError):  # a scheduler's signal has ended the shell
                os.write(self._groups, b"%d\n" % self.all[-1].popen.pid)

    @property
    def workers(self) -> list[Process]:
        return [process for process in self.all if process.task.kind == "worker"]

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
            if process.code and (not process.signalled or TRACEBACK in process.status().details)
        )

    def close(self) -> None:
        for process in self.all:
            process.send(signal.SIGKILL)
        for process in self.all:
            process.threads[0].join(timeout=5)  # or psutil might take its exit code
        self._cleaner.kill()
        self._cleaner.wait()
        os.close(self._groups)
        while left := set(psutil.Process().children(recursive=True)) - self._not_ours:
            for stray in left:
                with suppress(psutil.Error):
                    stray.kill()
            if psutil.wait_procs(left, timeout=5)[1]:
                break  # stuck in the kernel; waiting longer would hang the launcher too
        for process in self.all:
            for thread in process.threads:
                thread.join(timeout=5)


def _first(failed: Iterable[Process]) -> ExitStatus | None:
    ranked = sorted(failed, key=lambda p: (p.status().secondary, p.signalled, p.ended_at))
    return ranked[0].status() if ranked else None
