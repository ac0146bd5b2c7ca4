"""Waiting for the ranks of a job to start, and naming those that do not.

Left to Paddle, a rank retries only every 3 s, and waits 15 minutes without a word.
"""

import os
import socket
import time
from collections.abc import Callable

from fleettrain.compat.distributed import start_store
from fleettrain.compat.store import Counters
from fleettrain.distributed.heartbeat import peer_timeout
from fleettrain.distributed.role import Role
from fleettrain.errors import PeerError
from fleettrain.utils.log import say

_NOTICE = 30  # seconds


def join_timeout(default: float) -> float:
    """Seconds to wait for a process that has not yet appeared."""
    return float(os.environ.get("FLEETTRAIN_JOIN_TIMEOUT", default))


def resolve(address: str) -> tuple[str, int]:
    """The master's IP address and port. In a new Kubernetes job its name appears after a while."""
    host, _, port = address.rpartition(":")
    deadline = time.monotonic() + 10 * peer_timeout()
    while True:
        try:
            return socket.gethostbyname(host), int(port)
        except socket.gaierror as error:
            if time.monotonic() > deadline:
                raise PeerError(f"cannot find the host of rank 0, {host!r}: {error}") from error
            time.sleep(1)


def await_ranks(role: Role, master: tuple[str, int]) -> Counters:
    """Return a connection to the job's store once every rank has one."""
    if role.rank:
        _wait(lambda: "" if _listens(master) else f"rank 0 at {role.master}")
    start_store(role, master)
    counters = Counters(master)
    counters.add(f"fleettrain/joined/{role.rank}", 1)
    counters.add("fleettrain/joined", 1)

    def missing() -> str:
        if counters.add("fleettrain/joined", 0) >= role.world_size:
            return ""
        ranks = [r for r in range(role.world_size) if not counters.add(f"fleettrain/joined/{r}", 0)]
        return ", ".join(f"rank {rank}" for rank in ranks)

    _wait(missing)
    return counters


def _listens(address: tuple[str, int]) -> bool:
    try:
        with socket.create_connection(address, 5) as probe:
            return probe.getsockname() != address  # a free local port can connect to itself
    except OSError:
        return False


def _wait(missing: Callable[[], str]) -> None:
    began, limit, told = time.monotonic(), join_timeout(900), False
    while names := missing():
        waited = time.monotonic() - began
        if waited > limit:
            raise PeerError(
                f"{names} did not join within {limit:g} s (FLEETTRAIN_JOIN_TIMEOUT sets this wait)"
            )
        if waited > _NOTICE and not told:
            say(f"still waiting for {names}")
            told = True
        time.sleep(min(0.005 + waited / 50, 1))
