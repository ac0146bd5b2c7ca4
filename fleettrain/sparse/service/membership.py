"""A server's view of which workers are alive."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from fleettrain.errors import PeerError
from fleettrain.sparse.service.transport import Transport
from fleettrain.utils.log import say


@dataclass
class Seat:
    """What a server knows about one worker."""

    process: str | None = None  # tells a reconnected worker from a restarted one
    streams: int = 0
    since: float = field(default_factory=time.monotonic)  # when the last stream closed
    left: bool = False
    # The last request and its reply, so that a retry is answered without being run again.
    busy: threading.Lock = field(default_factory=threading.Lock)
    sequence: int = 0
    reply: bytes = b""


class Roster:
    """A worker counts as alive while it holds a stream open, however slow it is."""

    def __init__(self, workers: int, transport: Transport) -> None:
        self.seats = [Seat() for _ in range(workers)]
        self.changed = threading.Condition()  # also the lock of everything that a server holds
        self.failure: str | None = None
        self.over = threading.Event()
        self._transport = transport

    def seat(self, rank: int, process: str) -> Seat:
        if type(rank) is not int or not 0 <= rank < len(self.seats) or not process:
            raise ValueError(f"this job has no worker {rank!r:.20}")
        if self.seats[rank].process not in (None, process):
            raise ValueError(f"another process has already joined as worker {rank}")
        return self.seats[rank]

    def arrive(self, rank: int, process: str) -> Seat:
        with self.changed:
            seat = self.seat(rank, process)
            seat.process = process
            seat.streams += 1
            return seat

    def disconnect(self, seat: Seat) -> None:
        with self.changed:
            seat.since = time.monotonic()
            seat.streams -= 1
            # At once, as a collective may abort this process before the wait for a return is over.
            if not (seat.streams or seat.left or self.over.is_set()):
                rank = next(rank for rank, each in enumerate(self.seats) if each is seat)
                say(f"lost the connection to worker {rank}")

    def leave(self, rank: int, process: str, error: str | None) -> None:
        with self.changed:
            self.seat(rank, process).left = True
            if error:
                self.fail(f"worker {rank} failed: {error!s:.2000}")
            elif all(seat.left for seat in self.seats):
                self.over.set()
            self.changed.notify_all()

    def fail(self, reason: str) -> None:
        with self.changed:
            self.failure = self.failure or reason
            self.over.set()
            self.changed.notify_all()

    def check(self) -> None:
        """Raise if a worker is lost."""
        now, join_timeout = time.monotonic(), self._transport.join_timeout
        # In the order in which they went, as one worker's death may bring down the others.
        for rank, seat in sorted(enumerate(self.seats), key=lambda pair: pair[1].since):
            if seat.left or seat.streams:
                continue
            if seat.process is None and now - seat.since > join_timeout:
                self.fail(
                    f"worker {rank} did not join within {join_timeout:g} s "
                    "(FLEETTRAIN_JOIN_TIMEOUT sets this wait)"
                )
            elif seat.process is not None and now - seat.since > self._transport.grace:
                self.fail(f"worker {rank} is dead, frozen or cut off")
        if self.failure:
            raise PeerError(self.failure)

    def wait(self, done: Callable[[], bool]) -> None:
        """Wait, with the lock held, for something that other workers must do."""
        while not done():
            self.check()
            for rank, seat in enumerate(self.seats):
                if seat.left:
                    raise PeerError(f"worker {rank} has exited while others still need it")
            self.changed.wait(1)
