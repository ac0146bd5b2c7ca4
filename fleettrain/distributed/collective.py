"""A group on Paddle's collectives."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np

from fleettrain.compat.distributed import start_collectives
from fleettrain.compat.store import Alerts, Counters
from fleettrain.compat.tensors import wrap
from fleettrain.distributed.appointment import Appointment
from fleettrain.distributed.group import Group
from fleettrain.distributed.heartbeat import Heartbeat
from fleettrain.distributed.joining import await_ranks, every_rank, resolve
from fleettrain.distributed.meetings import STALLED, Meetings
from fleettrain.distributed.messages import Message, deliver
from fleettrain.distributed.network import interfaces, own_address
from fleettrain.distributed.role import Role
from fleettrain.distributed.rows import RowExchange, exchange
from fleettrain.errors import ConfigError, PeerError
from fleettrain.utils.patching import patched

_ROLL_CALL = "is at an all_gather"


class CollectiveGroup(Group):
    """Values travel over gloo, also in a GPU job, so that no exchange waits for the device."""

    def __init__(self, role: Role, device: str) -> None:
        self.rank, self.size = role.rank, role.world_size
        master = resolve(str(role.master))
        store, self.one_host = await_ranks(role, master)
        own = "127.0.0.1" if self.one_host else own_address(role, master)
        endpoints = role.workers or [f"{own}:{master[1] + rank}" for rank in range(self.size)]
        self._gloo = start_collectives(
            self.rank, endpoints, master, device, interfaces().get(own), self.one_host
        )
        self._heartbeat = Heartbeat(Counters(master), self.rank, self.size)
        self._meetings = Meetings(store, Alerts(master, STALLED / 2), self._heartbeat, self.size)
        self._appointment = Appointment(self.size, self._gloo.all_reduce)
        self._inside = ""  # the calls that are under way, as in " in evaluate() in fit()"
        # Once `with_rows` is in use, each meeting starts with a roll call for it. Until then, an
        # idle rank learns of it as of any mismatch, which is slow, but costs other scripts nothing.
        self._calls_roll = self._exchanging = self._busy = False
        self._finished = 0  # micro-batches, since the last meeting

    @contextmanager
    def call(self, name: str) -> Iterator[None]:
        outside = self._inside
        try:
            self._sum(f"calls {name}(){outside}", [0.0])
        except PeerError as error:
            if self._heartbeat.failure and not self._heartbeat.finished:
                raise  # the other rank has failed, and may well have meant to call it
            kind = ConfigError if self._heartbeat.finished else PeerError
            raise kind(f"{error}. {every_rank(name)}") from None
        self._inside = f" in {name}(){outside}"
        self._calls_roll &= bool(outside)
        try:
            yield
        finally:
            self._inside = outside
            with self.watched():
                self._appointment.cancel()

    def watched(self) -> AbstractContextManager[None]:
        return self._heartbeat.waiting()

    def leave(self) -> None:
        self._heartbeat.close()

    def count(self, number: int, *flags: bool) -> list[int]:
        base, own = self.size + 1, int(number)
        for flag in flags:
            own = own * base + bool(flag)
        total = self._meet(f"is at a count with {len(flags)} flags{self._inside}", own)
        digits = [total // base**place % base for place in reversed(range(len(flags)))]
        return [total // base ** len(flags), *digits]

    def barrier(self) -> None:
        self._sum(f"is at a barrier{self._inside}", [0.0])

    def sum(self, values: Sequence[float]) -> list[float]:
        return self._sum(f"is at a sum of {len(values)} values{self._inside}", values)

    def expect_sum(self, length: int) -> None:
        self._appointment.make(length)

    def expected_sum(self, values: Sequence[float]) -> list[float]:
        purpose = f"is at the step's sum of {len(values)} values{self._inside}"
        with self.watched():
            return self._appointment.sum(values, partial(self._sum, purpose))

    def gather(self, value: Any) -> list[Any]:
        return self._gather(f"is at a gather{self._inside}", value)

    def broadcast(self, value: Any, source: int = 0) -> Any:
        purpose = f"is at a broadcast from rank {source}{self._inside}"
        own = Message(value) if self.rank == source else None
        heads, spread = (
            self._heads(purpose, own),
            partial(self._run, self._gloo.broadcast, source=source),
        )
        found = deliver(own, self.rank, heads, spread, keep=own is None)
        return value if own else found[0]

    def with_rows(self, task: RowExchange, rows: int, value: Any) -> tuple[list[int], Any]:
        while self._arrive(_ROLL_CALL, 1) is None:
            self._compare(_ROLL_CALL)
        self._calls_roll = True
        with patched(self, "_exchanging", True):
            return exchange(self, task._replace(place=self._finished), rows, value)

    def note_rows(self, busy: bool) -> None:
        self._busy, self._finished = busy, self._finished + (not busy)

    def _arrive(self, purpose: str, number: int) -> int | None:
        with self.watched():
            self._appointment.excuse()
            return self._meetings.meet(purpose, number)

    def _meet(self, purpose: str, number: int = 0) -> int:
        while True:
            while self._calls_roll and not self._exchanging and self._arrive(_ROLL_CALL, 0):
                with patched(self, "_exchanging", True):
                    exchange(self, None, begun=self._finished + self._busy)
            if (total := self._arrive(purpose, number)) is not None:
                if not self._exchanging:
                    self._finished = 0
                return total
            self._compare(purpose)

    def _compare(self, purpose: str) -> None:
        """The ranks have come for different purposes. That is an error, unless some are idle."""
        with patched(self, "_exchanging", True):
            purposes = self._gather("compares purposes", purpose)
        if _ROLL_CALL not in purposes:
            raise ConfigError(_mismatch(purposes))
        self._calls_roll = True

    def _run(self, collective: Callable[..., object], array: np.ndarray, **options: int) -> None:
        """Carry out a collective in the memory of `array`. All ranks must be about to call it."""
        with self.watched():
            collective(wrap(array), **options)

    def _sum(self, purpose: str, values: Sequence[float]) -> list[float]:
        totals = np.array(values, np.float64)
        self._meet(purpose)
        self._run(self._gloo.all_reduce, totals)
        return totals.tolist()

    def _heads(self, purpose: str, own: Message | None) -> list[int]:
        lengths = [len(own.head) if own and rank == self.rank else 0 for rank in range(self.size)]
        return [int(length) for length in self._sum(purpose, lengths)]

    def _gather(self, purpose: str, value: Any) -> list[Any]:
        # A sum, with zeros in the others' places: all_gather would pad all to the longest.
        own, spread = Message(value), partial(self._run, self._gloo.all_reduce)
        return deliver(own, self.rank, self._heads(purpose, own), spread)


def _mismatch(purposes: list[str]) -> str:
    places = [f"rank {purposes.index(purpose)} {purpose}" for purpose in dict.fromkeys(purposes)]
    return (
        f"The ranks are in different calls: {', while '.join(places)}. Call each method of the "
        "Trainer and of its group on every rank, in the same order. Keep `if is_main:` for your "
        "own output."
    )


_joined: list[CollectiveGroup] = []


def joined_group() -> Group:
    """The group that this process has joined, or else a group of one."""
    return _joined[0] if _joined else Group()


def join(role: Role, device: str) -> Group:
    """The group of this process's job. Paddle can start its collectives only once."""
    if role.world_size == 1:
        return Group()
    if not _joined:
        _joined.append(CollectiveGroup(role, device))
    return _joined[0]
