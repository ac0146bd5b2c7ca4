"""A group on Paddle's collectives."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import paddle.distributed as dist

from fleettrain.compat.distributed import start_collectives
from fleettrain.compat.store import Counters
from fleettrain.compat.tensors import wrap
from fleettrain.distributed.group import Group
from fleettrain.distributed.heartbeat import Heartbeat
from fleettrain.distributed.joining import await_ranks, resolve
from fleettrain.distributed.network import on_one_host
from fleettrain.distributed.role import Role
from fleettrain.errors import PeerError
from fleettrain.utils import tree


class CollectiveGroup(Group):
    """Values travel over gloo, also in a GPU job, so that no exchange waits for the device."""

    def __init__(self, role: Role, device: str) -> None:
        self.rank, self.size = role.rank, role.world_size
        master = resolve(str(role.master))
        self._store = await_ranks(role, master)
        self._gloo = start_collectives(role, master, device)
        self._heartbeat = Heartbeat(Counters(master), self.rank, self.size)
        self.one_host = on_one_host(role)
        self._meetings = 0
        self._added = [0, 0]  # this rank's present part of each counter

    def watched(self) -> AbstractContextManager[None]:
        return self._heartbeat.waiting()

    def leave(self) -> None:
        self._heartbeat.close()

    def count(self, number: int, *flags: bool) -> list[int]:
        """Wait for every rank, however long, at a counter in the store: gloo gives up after 30 s.

        The counter's lowest digit, in base `size + 1`, goes from 0 to `size` as the ranks arrive,
        and back at its next use. The higher digits hold the sums. Two counters take turns, so that
        a quick rank cannot change one before a slow rank has read it.
        """
        turn, rising = self._meetings % 2, self._meetings % 4 < 2
        self._meetings += 1
        base, own = self.size + 1, int(number)
        for digit in (*flags, rising):
            own = own * base + bool(digit)
        change, self._added[turn] = own - self._added[turn], own
        with self.watched():
            total = self._meet(f"fleettrain/meetings/{turn}", change, self.size * rising)
        digits = [total // base**place % base for place in range(len(flags), 0, -1)]
        return [total // base ** (len(flags) + 1), *digits]

    def _meet(self, counter: str, change: int, complete: int) -> int:
        began, failure = time.monotonic(), None
        total = self._store.add(counter, change)
        while total % (self.size + 1) != complete:
            if failure:
                raise PeerError(failure)
            time.sleep(min((time.monotonic() - began) / 50, 0.05))
            failure = self._heartbeat.failure
            total = self._store.add(counter, 0)
        return total

    def _run(self, collective: Any, *arguments: Any) -> None:
        self.count(0)
        with self.watched():
            try:
                collective(*arguments, group=self._gloo)
            except (RuntimeError, OSError) as error:
                raise PeerError(f"another rank has ended, or a link is down: {error}") from error

    def sum(self, values: Sequence[float]) -> list[float]:
        totals = wrap(np.array(values, np.float64))
        self._run(dist.all_reduce, totals)
        return totals.numpy().tolist()

    def gather(self, value: Any) -> list[Any]:
        message = tree.pack(value)
        sizes = self.sum([len(message) * (rank == self.rank) for rank in range(self.size)])
        return [
            tree.unpack(self._send(message, int(size), rank)) for rank, size in enumerate(sizes)
        ]

    def broadcast(self, value: Any, source: int = 0) -> Any:
        message = tree.pack(value) if self.rank == source else b""
        message = self._send(message, int(self.sum([len(message)])[0]), source)
        return value if self.rank == source else tree.unpack(message)

    def _send(self, message: bytes, size: int, source: int) -> bytes:
        buffer = np.frombuffer(bytearray(message if self.rank == source else size), np.uint8)
        tensor = wrap(buffer)
        self._run(dist.broadcast, tensor, source)
        return message if self.rank == source else tensor.numpy().tobytes()


_joined: list[CollectiveGroup] = []


def join(role: Role, device: str) -> Group:
    """The group of this process's job. Paddle can start its collectives only once."""
    if role.world_size == 1:
        return Group()
    if not _joined:
        _joined.append(CollectiveGroup(role, device))
    return _joined[0]
