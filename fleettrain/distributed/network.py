"""Whether a job is on one host, and closing its ports to the other hosts.

A host is a network namespace: containers that share a machine or a name are other hosts.
"""

import ctypes
import functools
import os
import socket
import struct
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path

import psutil

from fleettrain.distributed.role import Role
from fleettrain.distributed.variables import host_of, is_loopback
from fleettrain.utils.log import say

_SO_ATTACH_FILTER = 26
_LOOPBACK_ONLY = [  # a classic BPF program
    (0x20, 0, 0, 0xFFFFF01C),  # load the type of the device that the packet came through
    (0x15, 0, 1, 772),  # if it is the loopback device,
    (0x06, 0, 0, 0xFFFFFFFF),  # keep the packet,
    (0x06, 0, 0, 0),  # or else drop it
]


def host_id() -> str:
    """A text that is equal in just those processes that reach each other over loopback."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {os.stat('/proc/self/ns/net').st_ino}"


def interfaces() -> dict[str, str]:
    """The name of the interface of each of this host's IPv4 addresses."""
    return {
        found.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for found in addresses
        if found.family == socket.AF_INET
    }


def is_here(address: str) -> bool:
    """Whether the host of `host:port` is this one."""
    with suppress(OSError, UnicodeError):
        ip = "127.0.0.1" if is_loopback(address) else socket.gethostbyname(host_of(address))
        return ip.startswith("127.") or ip in interfaces()
    return False


def on_one_host(role: Role) -> bool:
    """Whether the launcher's variables show that the whole job is on this host.

    Where they leave it open, as `MASTER_ADDR` alone does, only the `host_id` of each can tell.
    """
    meeting = role.servers or (role.master or "localhost:0",)
    if all(map(is_loopback, meeting)):
        return True
    if not all(map(is_here, [*meeting, *role.workers])):
        return False
    # Each host finds a shared name or a loopback address in itself, so those prove nothing.
    hosts = {host_of(address) for address in role.workers}
    if hosts and (hosts <= interfaces().keys() - {"127.0.0.1"}):
        return True
    listed = hosts <= {host_of(address) for address in meeting}
    return listed and role.local_size >= role.world_size + len(role.servers)


def close_to_other_hosts(port: int) -> None:
    """Make this process's sockets on `port` deaf to other hosts, whichever library opened them.

    Unlike binding to 127.0.0.1, this keeps the port's address, and so a TLS certificate, valid.
    """
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *op) for op in _LOOPBACK_ONLY))
    program = struct.pack("HP", len(_LOOPBACK_ONLY), ctypes.addressof(code))
    # The listener comes first. Then no connection that it has let in meanwhile is missed.
    for status in (psutil.CONN_LISTEN, psutil.CONN_ESTABLISHED):
        for found in psutil.Process().net_connections("tcp"):
            if found.status == status and found.laddr.port == port:
                try:
                    _attach(found.fd, program)
                except OSError as error:
                    if status == psutil.CONN_LISTEN:  # a connection may have just ended
                        say(f"this system cannot close port {port} to other hosts: {error}")


def _attach(descriptor: int, program: bytes) -> None:
    # A socket object would change the blocking mode, if the script has set a default timeout.
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.setsockopt(descriptor, socket.SOL_SOCKET, _SO_ATTACH_FILTER, program, len(program)):
        raise OSError(os.strerror(ctypes.get_errno()))


@functools.cache
def _holder(use: Hashable) -> socket.socket:
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    return holder


def reserved_port(use: Hashable) -> int:
    """A free port for `use`, which the system gives to nobody else while this process lives.

    A socket stays bound to it and never listens. A server that asks for the port by its number,
    with `SO_REUSEADDR` as Paddle's and gRPC's do, still gets it.
    """
    return _holder(use).getsockname()[1]


def own_address(role: Role, peer: tuple[str, int]) -> str:
    """This host's IPv4 address, as `peer` and the job's other hosts can reach it."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect(peer)  # only looks up the route; nothing is sent
        own = probe.getsockname()[0]
    by_name = str(role.master).split(":")[0].split(".")[0] == socket.gethostname().split(".")[0]
    if own.startswith("127.") and by_name and role.local_size < role.world_size:
        # Debian resolves a host's own name to loopback, so take the default route's address.
        with open("/proc/net/route") as routes:
            default = [row[0] for row in map(str.split, routes) if row[1] == "00000000"]
        return next((address for address, name in interfaces().items() if name in default), own)
    return own
