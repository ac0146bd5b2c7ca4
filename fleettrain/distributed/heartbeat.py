"""Telling a slow rank from a dead one."""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fleettrain.compat.store import Counters
from fleettrain.errors import PeerError
from fleettrain.utils.log import say

_TICK = 0.5  # seconds
_GRACE = 10  # ticks for the main thread to raise, before the process is ended under it
_NOTICE = 40  # ticks of silence until a rank is named, as gloo may abort this process after 30 s
_LEFT = 1 << 40  # added to a rank's count when it exits


def peer_timeout(default: float = 40) -> float:
    """Seconds of silence after which a peer counts as dead."""
    return float(os.environ.get("FLEETTRAIN_PEER_TIMEOUT", default))


def _notice(rank: int) -> None:
    say(f"rank {rank} has been silent for {_NOTICE * _TICK:g} s")


class Heartbeat:
    """Counts up in the job's store, and reads the others' counts while this rank waits for them.

    Time is counted in ticks of our own threads, so a pause of this process blames nobody.
    """

    def __init__(self, store: Counters, rank: int, size: int) -> None:
        self.failure: str | None = None
        self._store, self._rank, self._size = store, rank, size
        self._limit = peer_timeout() / _TICK
        self._depth = 0
        self._waited = 0  # ticks in the present wait
        self._unanswered = 0  # ticks since the store last answered
        self._closed = threading.Event()
        self._beater = threading.Thread(target=self._beat, name="fleettrain-beat", daemon=True)
        self._beater.start()
        threading.Thread(target=self._guard, name="fleettrain-guard", daemon=True).start()
        atexit.register(self.close)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            self._waited = 0

    def _count(self, rank: int, amount: int = 0) -> int:
        return self._store.add(f"fleettrain/beats/{rank}", amount)

    def _beat(self) -> None:
        counts, silence = [0] * self._size, [0] * self._size
        with suppress(PeerError):  # the store is gone, which the guard reports
            while not self._closed.wait(_TICK):
                self._count(self._rank, 1)
                self._unanswered = 0
                if self._waited < 2:
                    silence = [0] * self._size
                    continue
                for rank in range(self._size):
                    count = self._count(rank)
                    silence[rank] = silence[rank] + 1 if count == counts[rank] else 0
                    counts[rank] = count
                    if count >= _LEFT:
                        self.failure = f"rank {rank} has ended, and this rank still needs it"
                    elif silence[rank] > self._limit:
                        self.failure = self._silent(rank)
                    elif silence[rank] == _NOTICE:
                        _notice(rank)
            self._count(self._rank, _LEFT)

    def _silent(self, rank: int) -> str:
        return (
            f"rank {rank} has been silent for {peer_timeout():g} s: "
            "it is dead or frozen, or the link to it is down"
        )

    def _guard(self) -> None:
        """End the process if it stays blocked on a lost peer, where no exception can reach it."""
        stuck = 0
        while not self._closed.wait(_TICK):
            self._unanswered += 1
            self._waited = self._waited + 1 if self._depth else 0
            if self._unanswered > self._limit and self._waited:
                self.failure = self._silent(0)
            elif self._unanswered == _NOTICE and self._waited:
                _notice(0)
            stuck = stuck + 1 if self.failure and self._waited else 0
            if stuck > _GRACE:
                say(f"PeerError: {self.failure}")
                os._exit(1)

    def close(self) -> None:
        self._closed.set()
        self._beater.join(2)
