"""Paddle's TCP store, as counters that the ranks share."""

import errno
import os
import select
import signal
import socket
import struct
import sys

import paddle
import psutil

from fleettrain.errors import PeerError

_LOST = "rank 0 has ended, or the link to it is down"


def open_store(hosts: bool) -> None:
    """Start or reach the store of Paddle's collectives, as Paddle's variables describe it."""
    # The host's thread gives up on a client if a signal interrupts it, so it must get none.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() if hosts else ())
    try:
        paddle.base.core.create_or_get_global_tcp_store()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _Connection:
    """A new connection to the job's store. One connection serves one thread."""

    def __init__(self, master: tuple[str, int]) -> None:
        before = _connections(master[1])
        self._store = paddle.base.core.TCPStore(*master, False, 0)
        # By its own port, since it may get the descriptor of one that was collected meanwhile.
        (descriptor,) = (fd for port, fd in _connections(master[1]).items() if port not in before)
        self._socket = socket.socket(fileno=os.dup(descriptor))
        self._socket.settimeout(None)
        # The client sends each request in pieces, and Nagle's algorithm holds the last for 40 ms.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)

    def _answer(self, size: int) -> bytes:
        """Paddle takes a handled signal for a lost link. Its request is sent, so read on."""
        try:
            answer = self._socket.recv(size, socket.MSG_WAITALL)
        except OSError as error:
            raise PeerError(_LOST) from error
        if len(answer) < size:
            raise PeerError(_LOST)
        return answer


class Counters(_Connection):
    """Whole numbers by name, which start at 0. The store can never delete one."""

    def add(self, name: str, amount: int) -> int:
        """The counter's new value."""
        try:
            return self._add(name, amount)
        except (KeyboardInterrupt, SystemExit):
            if self._poll.poll(200):  # or the next request would get this one's answer
                self._socket.recv(8)
            raise

    def _add(self, name: str, amount: int) -> int:
        try:
            return self._store.add(name, amount)
        except (ValueError, OSError) as error:
            _raise_if_lost(error)
        return int.from_bytes(self._answer(8), sys.byteorder, signed=True)


class Alerts(_Connection):
    """Sleeping until a counter is first used, for `seconds` at a time and without asking again.

    An alert does not say which counter it is for, and may be one that an earlier wait left behind.
    """

    def __init__(self, master: tuple[str, int], seconds: float) -> None:
        super().__init__(master)
        # Paddle's own wait has no timeout, and would never notice a dead peer.
        timeout = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)
        self._seconds = seconds

    def subscribe(self, name: str) -> bool:
        """Ask for one alert about a counter, and `wait`."""
        try:
            self._store.wait(name)
        except (ValueError, OSError) as error:
            _raise_if_lost(error)
            return False
        return True

    def wait(self) -> bool:
        """Whether an alert has come in time. This makes no request."""
        return bool(self._poll.poll(1000 * self._seconds) and self._answer(4))


def _raise_if_lost(error: Exception) -> None:
    if not any(os.strerror(code) in str(error) for code in (errno.EINTR, errno.EAGAIN)):
        raise PeerError(_LOST) from error


def _connections(port: int) -> dict[int, int]:
    """The descriptor of each connection to `port`, by the port at this end."""
    found = psutil.Process().net_connections("tcp4")
    return {c.laddr.port: c.fd for c in found if c.raddr and c.raddr.port == port != c.laddr.port}
