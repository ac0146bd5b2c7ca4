"""A server's view of which workers are alive."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from fleettrain.distributed.liveness import Silence
from fleettrain.errors import PeerError
from fleettrain.sparse.service.transport import Transport
from fleettrain.utils.log import say


@dataclass
class Member:
    """What a server knows about one worker."""

    process: str | None = None  # tells a reconnected worker from a restarted one
    streams: int = 0
    left: bool = False
    # The last request and its reply, so that a retry is answered without being run again.
    busy: threading.Lock = field(default_factory=threading.Lock)
    sequence: int = 0
    reply: bytes = b""


class Membership:
    """A worker counts as alive while it holds a stream open, however slow it is."""

    def __init__(self, workers: int, transport: Transport) -> None:
        self.members = [Member() for _ in range(workers)]
        self.changed = threading.Condition()  # also the lock of everything that a server holds
        self.failure: str | None = None
        self.over = threading.Event()
        self._transport = transport
        self._awaited, self._disconnected = Silence[int](), Silence[int]()
        for rank in range(workers):
            self._awaited.heard(rank)

    def member(self, rank: int, process: str) -> Member:
        """Worker `rank`, unless another process has joined in its place."""
        if type(rank) is not int or not 0 <= rank < len(self.members) or not process:
            raise ValueError(f"this job has no worker {rank!r:.20}")
        if self.members[rank].process not in (None, process):
            raise ValueError(f"another process has already joined as worker {rank}")
        return self.members[rank]

    def connect(self, rank: int, process: str) -> None:
        """Note that a worker has opened a stream."""
        with self.changed:
            member = self.member(rank, process)
            member.process, member.streams = process, member.streams + 1
            self._expect_nothing(rank)

    def disconnect(self, rank: int) -> None:
        """Note that one of its streams has closed."""
        with self.changed:
            member = self.members[rank]
            member.streams -= 1
            if not (member.streams or member.left or self.over.is_set()):
                self._disconnected.heard(rank)
                # At once, as a collective may abort this process before the grace is over.
                say(f"lost the connection to worker {rank}")

    def leave(self, rank: int, process: str, error: str | None) -> None:
        """Note that a worker is done, or has failed with `error`."""
        with self.changed:
            self.member(rank, process).left = True
            self._expect_nothing(rank)
            if error:
                self.fail(f"worker {rank} failed: {error!s:.2000}")
            elif all(member.left for member in self.members):
                self.over.set()
            self.changed.notify_all()

    def fail(self, reason: str) -> None:
        """End the job. The first reason stands, as one worker's death may bring down others."""
        with self.changed:
            self.failure = self.failure or reason
            self.over.set()
            self.changed.notify_all()

    def check(self) -> None:
        """Raise if a worker is lost."""
        for rank in self._awaited.longer_than(seconds := self._transport.join_timeout):
            advice = "FLEETTRAIN_JOIN_TIMEOUT sets this wait"
            self.fail(f"worker {rank} did not join within {seconds:g} s ({advice})")
        for rank in self._disconnected.longer_than(self._transport.grace):
            self.fail(f"worker {rank} is dead, frozen or cut off")
        if self.failure:
            raise PeerError(self.failure)

    def wait(self, done: Callable[[], bool]) -> None:
        """Wait, with the lock held, for something that other workers must do."""
        while not done():
            self.check()
            for rank, member in enumerate(self.members):
                if member.left:
                    raise PeerError(f"worker {rank} has exited while others still need it")
            self.changed.wait(1)

    def _expect_nothing(self, rank: int) -> None:
        self._awaited.forget(rank)
        self._disconnected.forget(rank)
