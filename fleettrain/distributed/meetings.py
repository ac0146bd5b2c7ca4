"""Waiting for every rank at a counter in the store, however long: gloo gives up after 30 s."""

import time

from fleettrain.compat.store import Counters
from fleettrain.distributed.heartbeat import Heartbeat
from fleettrain.errors import PeerError

_STALLED = 0.5  # seconds of waiting after which a rank asks whether the others wait elsewhere


class Meetings:
    """Each purpose has counters of its own, so ranks that come for different ones never mix.

    A counter's lowest digit, in base `size + 1`, goes from 0 to `size` as the ranks arrive, and
    back at its next use. The higher digits hold the sum. Two counters take turns, so that a quick
    rank cannot change one before a slow rank has read it.
    """

    def __init__(self, store: Counters, heartbeat: Heartbeat, size: int) -> None:
        self._store, self._heartbeat, self._size = store, heartbeat, size
        self._generation = 0  # a mismatch leaves its counters behind, and starts a new set
        self._held = 0
        self._parts: dict[str, list[int]] = {}  # this rank's part of both counters, and their uses

    def meet(self, purpose: str, number: int) -> int | None:
        """The sum of the ranks' numbers, or None on every rank if their purposes differ."""
        parts, base = self._parts.setdefault(purpose, [0, 0, 0]), self._size + 1
        turn, rising = parts[2] % 2, parts[2] % 4 < 2
        own = number * base + rising
        change, parts[turn] = own - parts[turn], own
        parts[2] += 1
        self._held += 1
        counter = f"fleettrain/{self._generation}/{purpose}/{turn}"
        with self._heartbeat.waiting():
            total = self._wait(counter, self._store.add(counter, change), self._size * rising)
        if total is None:
            self._generation, self._held, self._parts = self._generation + 1, 0, {}
            return None
        return total // base

    def _wait(self, counter: str, total: int, complete: int) -> int | None:
        began, failure, stalled = time.monotonic(), None, 0
        while total % (self._size + 1) != complete:
            if failure:
                raise PeerError(failure)
            if stalled == self._size:  # all had arrived somewhere before the counter was read
                return None
            waited = time.monotonic() - began
            time.sleep(min(waited / 50, 0.05))
            if waited > _STALLED:
                stalled = self._stall(0 if stalled else 1)
            failure = self._heartbeat.failure
            total = self._store.add(counter, 0)
        if stalled:
            self._stall(-1)
        return total

    def _stall(self, change: int) -> int:
        """The ranks that wait at this meeting. Some may have yet to see the last one end."""
        return self._store.add(f"fleettrain/{self._generation}/stalled/{self._held % 2}", change)
