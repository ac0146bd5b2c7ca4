"""A sum inside a step that needs no meeting, as every rank is sure to come within gloo's 30 s."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import paddle

from fleettrain.compat.tensors import wrap
from fleettrain.distributed.liveness import PEER_TIMEOUT, TICK, peer_timeout
from fleettrain.errors import PeerError

_PATIENCE = 10.0  # seconds after which a thread excuses a rank that has not come
_PROMPT = 2.0  # seconds; of a longer step, a meeting is too small a part to be worth saving
_KEPT = 40503.0  # what each rank that keeps the appointment adds to the first value


class Appointment:
    """Made by all ranks as a meeting ends. Each then takes part in one all-reduce, come what may.

    A rank either keeps the appointment, with its values, or excuses itself: before it goes to any
    meeting, or from a thread if it is late. If one has, all ranks know it, and meet after all.
    They then make no appointment until they have seen a sum for which all would have kept it.
    """

    def __init__(self, size: int, all_reduce: Callable[[paddle.Tensor], None]) -> None:
        self._size, self._all_reduce = size, all_reduce
        # A script that asks for longer may hold the GIL, and so the thread, for longer too.
        self._may_stall = peer_timeout() > PEER_TIMEOUT
        self._lock = threading.Lock()
        self._open: tuple[np.ndarray, paddle.Tensor] | None = None  # over the same memory
        self._since: float | None = None  # the last `make`, unless there has been a meeting since
        self._asked = self._reliable = False
        threading.Thread(target=self._watch, name="fleettrain-appointment", daemon=True).start()

    def make(self, length: int) -> None:
        """For a sum of `length` values."""
        self._asked, self._since = True, time.monotonic()
        if self._reliable:
            totals = np.zeros(length + 2)
            self._open = totals, wrap(totals)

    def sum(
        self, values: Sequence[float], meet: Callable[[list[float]], list[float]]
    ) -> list[float]:
        """The sums over the ranks, by appointment or else through `meet`."""
        since, asked, self._asked = self._since, self._asked, False
        own = [*values, since is None or time.monotonic() - since > _PROMPT or self._may_stall]
        *totals, misses = self._attend(own) or meet(own)
        if asked:
            self._reliable = not misses
        return totals

    def excuse(self) -> None:
        """This rank will not come."""
        self._attend(None)

    def cancel(self) -> None:
        """One of the Trainer's methods has ended, perhaps by an exception on this rank alone."""
        self._asked = self._reliable = False
        self.excuse()

    def _attend(self, own: list[float] | None) -> list[float] | None:
        with self._lock:
            self._since = None
            return self._exchange(own)

    def _exchange(self, own: list[float] | None) -> list[float] | None:
        if self._open is None:
            return None
        (totals, tensor), self._open = self._open, None
        if own and len(own) == len(totals) - 1:
            totals[0], totals[1:] = _KEPT, own
        with suppress(PeerError):  # the meeting that follows finds out which rank is lost
            self._all_reduce(tensor)
            if totals[0] == _KEPT * self._size:
                return totals[1:].tolist()
        return None

    def _watch(self) -> None:
        while True:
            time.sleep(TICK)
            with self._lock:
                if self._open and time.monotonic() - (self._since or 0) > _PATIENCE:
                    self._exchange(None)
