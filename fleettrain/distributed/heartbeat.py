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

_NOTICE = 20  # seconds of silence until a rank is named, as gloo may abort this process after 30
_FAILED, _FINISHED = 1 << 40, 1 << 41  # added to a rank's count when it exits


def failing() -> bool:
    """In an exit handler: whether an exception has ended the script."""
    return hasattr(sys, "last_value")


class Heartbeat:
    """Counts up in the job's store, and reads the others' counts while this rank waits for them."""

    def __init__(self, store: Counters, rank: int, size: int) -> None:
        self.failure: str | None = None
        self.finished = False  # whether the lost rank has ended without an exception
        self._store, self._rank, self._size = store, rank, size
        self._limit, self._silence = peer_timeout(), Silence[int]()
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
                self._count(self._rank, 1)
                for rank in range(self._size):
                    count = self._count(rank) if self._waited > 1 else None
                    self._silence.heard(rank, count)
                    if count and count >= _FAILED and not self.failure:
                        self.finished = count >= _FINISHED
                        self.failure = f"rank {rank} has ended, and this rank still needs it"
            self._count(self._rank, _FAILED if failing() else _FINISHED)

    def _silent(self, seconds: float) -> int | None:
        if not (silent := self._silence.longer_than(seconds)) or not self._waited:
            return None
        # If this rank cannot even hear itself, it has lost the store, which rank 0 holds.
        return 0 if self._rank in self._silence.longer_than(seconds / 2) else silent[0]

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
