"""Paddle's TCP store, as counters that the ranks share."""

import errno
import os
import signal
import socket
import sys

import paddle
import psutil

from fleettrain.errors import PeerError


def open_store(hosts: bool) -> None:
    """Start or reach the store of Paddle's collectives, as Paddle's variables describe it."""
    # The host's thread gives up on a client if a signal interrupts it, so it must get none.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() if hosts else ())
    try:
        paddle.base.core.create_or_get_global_tcp_store()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Counters:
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

    def add(self, name: str, amount: int) -> int:
        """The counter's new value."""
        try:
            return self._add(name, amount)
        except (ValueError, OSError) as error:
            raise PeerError("rank 0 has ended, or the link to it is down") from error

    def _add(self, name: str, amount: int) -> int:
        try:
            return self._store.add(name, amount)
        except ValueError as error:
            if os.strerror(errno.EINTR) not in str(error):
                raise
        # Paddle takes a handled signal for a lost link. The request is sent, so read its answer.
        answer = self._socket.recv(8, socket.MSG_WAITALL)
        if len(answer) < 8:
            raise ConnectionError("the store has closed")
        return int.from_bytes(answer, sys.byteorder, signed=True)


def _connections(port: int) -> dict[int, int]:
    """The descriptor of each connection to `port`, by the port at this end."""
    found = psutil.Process().net_connections("tcp4")
    return {c.laddr.port: c.fd for c in found if c.raddr and c.raddr.port == port != c.laddr.port}
