"""Paddle's TCP store, as counters that the ranks share."""

import ctypes
import errno
import os
import select
import signal
import socket
import struct
import sys

import paddle

from fleettrain.errors import PeerError

_LIBC = ctypes.CDLL(None)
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


class _Line(_Connection):
    """For one wait at a time: Paddle 3's store loses count of several on one connection."""

    def __init__(self, master: tuple[str, int], seconds: float) -> None:
        super().__init__(master)
        # Paddle's own wait has no timeout, and would never notice a dead peer.
        timeout = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)
        self.descriptor = self._socket.fileno()

    def ask(self, name: str) -> bool:
        """Whether the store has answered in time. If not, `take` the answer when it is there."""
        try:
            self._store.wait(name)
        except (ValueError, OSError) as error:
            _raise_if_lost(error)
            return False
        return True

    def take(self) -> None:
        self._answer(4)


class Alerts:
    """Sleeping until a counter is first used, for `seconds` at a time and without asking again.

    An alert does not say which counter it is for, and may be one that an earlier wait left behind.
    """

    def __init__(self, master: tuple[str, int], seconds: float) -> None:
        self._master, self._seconds = master, seconds
        self._free, self._busy = [_Line(master, seconds)], dict[str, _Line]()

    def subscribe(self, name: str) -> bool:
        """Ask for an alert about a counter, unless one is due. Whether it has come in time."""
        if name in self._busy:
            return False
        line = self._free.pop() if self._free else _Line(self._master, self._seconds)
        self._busy[name] = line
        if answered := line.ask(name):
            self._free.append(self._busy.pop(name))
        return answered

    def wait(self) -> bool:
        """Whether any alert has come in time. This makes no request."""
        names, poll = {line.descriptor: name for name, line in self._busy.items()}, select.poll()
        for descriptor in names:
            poll.register(descriptor, select.POLLIN)
        for descriptor, _ in (ready := poll.poll(1000 * self._seconds)):
            (line := self._busy.pop(names[descriptor])).take()
            self._free.append(line)
        return bool(ready)


def _raise_if_lost(error: Exception) -> None:
    if not any(os.strerror(code) in str(error) for code in (errno.EINTR, errno.EAGAIN)):
        raise PeerError(_LOST) from error


def _connections(port: int) -> dict[int, int]:
    """The descriptor of each connection to `port`, by the port at this end."""
    descriptors = map(int, os.listdir("/proc/self/fd"))
    return {_port("getsockname", fd): fd for fd in descriptors if _port("getpeername", fd) == port}


def _port(call: str, descriptor: int) -> int:
    # A socket object could change the blocking mode, and psutil reads every socket of the host.
    address = ctypes.create_string_buffer(16)
    getattr(_LIBC, call)(descriptor, address, ctypes.byref(ctypes.c_uint(len(address))))
    is_ip = int.from_bytes(address.raw[:2], sys.byteorder) == socket.AF_INET
    return int.from_bytes(address.raw[2:4], "big") if is_ip else 0
