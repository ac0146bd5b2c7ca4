"""Waiting for every rank at a counter in the store, however long: gloo gives up after 30 s."""

import time

from fleettrain.compat.store import Alerts, Counters
from fleettrain.distributed.heartbeat import Heartbeat
from fleettrain.errors import PeerError

STALLED = 0.5  # seconds of waiting after which a rank asks whether the others wait elsewhere

# To wake sleepers takes a new counter, of some 220 bytes that the store never frees. So a small
# job that has met more often than this allows first looks a few times, in case that is enough.
_SPARE, _PER_SECOND, _SMALL = 100_000, 10, 64
_PAUSES = [50e-6 * 2**look for look in range(9)]


class Meetings:
    """Each purpose has counters of its own, so ranks that come for different ones never mix.

    A rank adds itself to the counter, sleeps until the last one wakes it, and reads the sum: three
    requests, and a fixed few more if it waits for long.

    A counter's lowest digit, in base `size + 1`, goes from 0 to `size` as the ranks arrive, and
    back at its next use. In a small job the next digit counts those that stay awake. The higher
    digits hold the sum. Two counters take turns, so that a quick rank cannot change one before a
    slow rank has read it.
    """

    def __init__(self, store: Counters, alerts: Alerts, heartbeat: Heartbeat, size: int) -> None:
        self._store, self._alerts, self._heartbeat, self._size = store, alerts, heartbeat, size
        self._base = size + 1
        self._unit = self._base ** (2 if size <= _SMALL else 1)
        self._began, self._sleeps = time.monotonic(), 0
        self._generation = -1
        self._renew()

    def _renew(self) -> None:
        """A mismatch leaves its counters behind, and starts a new set."""
        self._generation += 1
        self._prefix, self._held = f"fleettrain/{self._generation}", 0
        self._parts: dict[str, list[int]] = {}  # this rank's part of both counters, and their uses

    def meet(self, purpose: str, number: int) -> int | None:
        """The sum of the ranks' numbers, or None on every rank if their purposes differ.

        Call it within the heartbeat's `waiting`, which finds out whether a rank is lost.
        """
        parts = self._parts.setdefault(purpose, [0, 0, 0])
        use = parts[2]
        turn, rising = use % 2, use % 4 < 2
        parts[2] += 1
        self._held += 1
        counter, complete = f"{self._prefix}/{purpose}/{turn}", self._size * rising

        def post(awake: bool) -> int:
            own = number * self._unit + awake * self._base + rising
            change, parts[turn] = own - parts[turn], own
            return self._store.add(counter, change)

        awake, alert = self._must_save(), f"{counter}/{use}"
        try:
            total = post(awake)
            if total % self._base == complete:
                self._wake(alert, total, awake)
                return total // self._unit
        except KeyboardInterrupt:  # the others would sleep for good
            if self._store.add(counter, 0) % self._base == complete:
                self._store.add(alert, 1)
            raise
        for pause in _PAUSES if awake else ():
            time.sleep(pause)
            if (total := post(awake=pause < _PAUSES[-1])) % self._base == complete:
                return total // self._unit
        if (found := self._sleep(counter, complete, alert)) is None:
            self._renew()
            return None
        return found // self._unit

    def _must_save(self) -> bool:
        allowed = _SPARE + _PER_SECOND * (time.monotonic() - self._began)
        return self._size <= _SMALL and self._sleeps >= allowed

    def _wake(self, alert: str, total: int, awake: bool) -> None:
        if total % self._unit // self._base - awake < self._size - 1:
            self._sleeps += 1
            self._store.add(alert, 1)

    def _sleep(self, counter: str, complete: int, alert: str) -> int | None:
        """The counter once it is complete, or None if all ranks wait and it is not."""
        self._sleeps += 1
        began, stalled, mismatch = time.monotonic(), 0, f"{self._prefix}/mismatch"
        woken = self._alerts.subscribe(alert)
        while True:
            failure = self._heartbeat.failure
            if woken or failure:
                stalled = stalled and self._stall(0)  # first: then all have arrived before the read
                if (total := self._store.add(counter, 0)) % self._base == complete:
                    if stalled:
                        self._stall(-1)
                    return total
                if stalled == self._size:
                    self._store.add(mismatch, 1)
                    self._store.add(alert, 1)  # which frees the connection that waits for it
                    return None
                if failure:
                    raise PeerError(failure)
            if stalled or time.monotonic() - began < STALLED:
                woken = self._alerts.wait()
            elif (stalled := self._stall(1)) == self._size:
                woken = True
            else:
                woken = self._alerts.subscribe(mismatch)

    def _stall(self, change: int) -> int:
        """The ranks that wait at this meeting. Some may have yet to see the last one end."""
        return self._store.add(f"{self._prefix}/stalled/{self._held % 2}", change)
