"""Noticing other work on this process's cores.

Paddle's idle threads spin, which is quickest while they have their cores to themselves. Beside
other work, such as loader workers, it makes a small step several times slower than one thread.
Sleeping instead changes no result, unlike using fewer threads.
"""

import os
import time

import psutil

from fleettrain.compat.threads import set_spinning

_INTERVAL = 0.25  # seconds
_CROWDED = 0.3  # cores that others take from those which the threads need


def _others_seconds(cores: set[int]) -> float:
    """The CPU time that other processes have had on `cores`."""
    times = [each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in cores]
    return sum(each.user + each.nice + each.system for each in times) - time.process_time()


class Crowding:
    def __init__(self, threads: int) -> None:
        self._cores = os.sched_getaffinity(0)
        self._spare = max(len(self._cores) - threads, 0)
        self._then, self._used = time.monotonic(), _others_seconds(self._cores)
        self._crowded: bool | None = None

    def check(self) -> None:
        """Call this often, on the thread that computes."""
        now = time.monotonic()
        if now - self._then < _INTERVAL:
            return
        used = _others_seconds(self._cores)
        crowded = (used - self._used) / (now - self._then) > self._spare + _CROWDED
        self._then, self._used = now, used
        if crowded != self._crowded:
            self._crowded = crowded
            set_spinning(not crowded)
