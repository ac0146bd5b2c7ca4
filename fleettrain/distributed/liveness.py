"""Telling a slow peer from a lost one, and ending a process that is blocked on a lost one."""

import os
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Generic, TypeVar

import psutil

from fleettrain.distributed.role import Role
from fleettrain.utils.log import say

Peer = TypeVar("Peer", bound=Hashable)

TICK, PEER_TIMEOUT = 0.5, 40  # seconds
_LONGEST_GAP = 3  # seconds; a longer gap between two looks is a pause of this process


def peer_timeout(default: float = PEER_TIMEOUT) -> float:
    """Seconds of silence after which a peer counts as dead."""
    return float(os.environ.get("FLEETTRAIN_PEER_TIMEOUT", default))


def sibling_has_ended(role: Role) -> bool:
    """Whether fleetrun or `fleettrain launch` has fewer children than it started on this host."""
    names = "PADDLE_CURRENT_ENDPOINT", "PADDLE_PORT"  # each child has its own value of one
    if {"PADDLE_LOG_DIR", "FLEETTRAIN_RESTARTS"} & os.environ.keys():
        with suppress(psutil.Error):
            parent = psutil.Process(os.getppid())
            if any(parent.environ().get(n) != os.environ.get(n) for n in names):  # or a wrapper
                living = [c for c in parent.children() if c.status() != psutil.STATUS_ZOMBIE]
                # The shell is the one that cleans up after `fleettrain launch`.
                return sum(child.name() != "sh" for child in living) < role.local_size
    return False


class Silence(Generic[Peer]):
    """How long each peer has given no sign of life. Any thread may use it.

    Ask it every second or two: longer gaps count as a pause of this process, and blame nobody.
    """

    def __init__(self) -> None:
        self._last: dict[Peer, tuple[float, object]] = {}
        self._clock, self._looked = 0.0, time.monotonic()
        self._lock = threading.Lock()

    def heard(self, peer: Peer, sign: object = None) -> None:
        """Start the peer's silence anew, unless `sign`, such as a count, is the same as before."""
        with self._lock:
            if sign is None or peer not in self._last or sign != self._last[peer][1]:
                self._last[peer] = self._now(), sign

    def forget(self, peer: Peer) -> None:
        """Expect nothing of this peer until it is heard again."""
        with self._lock:
            self._last.pop(peer, None)

    def longer_than(self, seconds: float) -> list[Peer]:
        """The peers that have been silent for so long, in the order in which they fell silent."""
        with self._lock:
            now, peers = self._now(), sorted(self._last, key=lambda peer: self._last[peer][0])
            return [peer for peer in peers if now - self._last[peer][0] > seconds]

    def _now(self) -> float:
        before, self._looked = self._looked, time.monotonic()
        self._clock += min(self._looked - before, _LONGEST_GAP)
        return self._clock


class Watchdog:
    """Ends a process that stays blocked on a lost peer, where no exception can reach it.

    A thread calls `failure` twice a second until `close`. Once that has given a reason for
    `patience` seconds on end, the reason is printed and the process exits with 1.
    """

    def __init__(self, failure: Callable[[], str | None], patience: float = 5) -> None:
        self._failure, self._patience = failure, patience
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="fleettrain-watchdog", daemon=True).start()

    def close(self) -> None:
        """Stop watching."""
        self._closed.set()

    def _watch(self) -> None:
        ticks = 0
        while not self._closed.wait(TICK):
            reason = self._failure()
            ticks = ticks + 1 if reason else 0
            if ticks * TICK > self._patience and not self._closed.is_set():
                say(f"PeerError: {reason}")
                os._exit(1)
