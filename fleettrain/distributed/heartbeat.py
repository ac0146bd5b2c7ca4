"""The ranks' signs of life, sent through the job's store."""

import atexit
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fleettrain.compat.store import Counters
from fleettrain.distributed.liveness import TICK, Silence, Watchdog, peer_timeout
from fleettrain.errors import PeerError
from fleettrain.utils.log import say

_NOTICE = 20  # seconds of silence until a rank is named, as gloo gives up after 30
_ALARMS = "fleettrain/alarms"
_FAILED, _FINISHED = 1 << 40, 1 << 41  # added to a rank's count when it exits


def failing() -> bool:
    """In an exit handler: whether an exception has ended the script."""
    return hasattr(sys, "last_value")


class Heartbeat:
    """Counts up in the job's store, and finds out which rank is lost while this one waits.

    Each rank reads only the next one's count, and raises an alarm if that stands still. So a
    healthy job makes three requests a tick and rank at most. After an alarm, a rank that waits
    reads every count until it has seen it move.
    """

    def __init__(self, store: Counters, rank: int, size: int) -> None:
        self.failure: str | None = None
        self.finished = False  # whether the lost rank has ended without an exception
        self._store, self._rank, self._size = store, rank, size
        self._limit, self._silence = peer_timeout(), Silence[int]()
        self._grace = min(self._limit / 8, 5)  # the silence before an alarm
        self._next, self._reported = Silence[int](), False
        self._alarms = 0
        self._suspects: dict[int, int | None] = {}  # with the count that each was last seen at
        self._named: int | None = None
        self._depth = 0
        self._waited = 0  # ticks in the present wait
        self._closed = threading.Event()
        self._silence.heard(rank)
        self._beater = threading.Thread(target=self._beat, name="fleettrain-beat", daemon=True)
        self._beater.start()
        self._watchdog = Watchdog(self._judge)
        atexit.register(self.close)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Surround code that may block on the other ranks."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            self._waited = 0

    def close(self) -> None:
        """Tell the others that this rank has ended."""
        self._closed.set()
        self._watchdog.close()
        self._beater.join(2)

    def _count(self, rank: int, amount: int = 0) -> int:
        return self._store.add(f"fleettrain/beats/{rank}", amount)

    def _beat(self) -> None:
        with suppress(PeerError):  # the store is gone, which shows as silence
            while not self._closed.wait(TICK):
                self._silence.heard(self._rank, self._count(self._rank, 1))
                self._watch_next()
                if self._waited > 1:
                    self._watch_suspects()
                else:
                    for rank in self._suspects:
                        self._silence.forget(rank)
            self._count(self._rank, _FAILED if failing() else _FINISHED)
            self._store.add(_ALARMS, 1)

    def _watch_next(self) -> None:
        rank = (self._rank + 1) % self._size
        self._next.heard(rank, self._count(rank))
        silent = bool(self._next.longer_than(self._grace))
        if silent and not self._reported:
            self._store.add(_ALARMS, 1)
        self._reported = silent

    def _watch_suspects(self) -> None:
        if (alarms := self._store.add(_ALARMS, 0)) != self._alarms:
            others = [rank for rank in range(self._size) if rank != self._rank]
            self._alarms, self._suspects = alarms, dict.fromkeys(others)
        for rank, before in list(self._suspects.items()):
            count = self._suspects[rank] = self._count(rank)
            self._silence.heard(rank, count)
            # It may have ended over a silent rank, which this one will soon name too.
            if count >= _FAILED and not (self.failure or self._silent(self._limit / 2) is not None):
                self.finished = count >= _FINISHED
                self.failure = f"rank {rank} has ended, and this rank still needs it"
            elif before not in (None, count):
                del self._suspects[rank]
                self._silence.forget(rank)

    def _silent(self, seconds: float) -> int | None:
        silent = self._silence.longer_than(seconds - self._grace)
        if not silent or not self._waited:
            return None
        # If this rank cannot even hear itself, it has lost the store, which rank 0 holds.
        if self._rank in self._silence.longer_than(seconds / 2):
            return 0 if self._silence.longer_than(seconds) else None
        return silent[0]

    def _judge(self) -> str | None:
        """Why the present wait cannot end, if so."""
        self._waited = self._waited + 1 if self._depth else 0
        before, self._named = self._named, self._silent(_NOTICE)
        if self._named not in (None, before):
            say(f"rank {self._named} has been silent for {_NOTICE} s")
        if not self.failure and (rank := self._silent(self._limit)) is not None:
            self.failure = (
                f"rank {rank} has been silent for {self._limit:g} s: "
                "it is dead or frozen, or the link to it is down"
            )
        return self.failure if self._waited else None
