"""Waiting for the ranks of a job to start, and naming those that do not, or do not belong.

Left to Paddle, a rank retries only every 3 s, and waits 15 minutes without a word.
"""

import atexit
import functools
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from fleettrain.compat.distributed import start_store
from fleettrain.compat.store import Counters
from fleettrain.distributed import fingerprint
from fleettrain.distributed.environment import detect_role
from fleettrain.distributed.heartbeat import failing
from fleettrain.distributed.liveness import Watchdog, peer_timeout, sibling_has_ended
from fleettrain.distributed.network import close_to_other_hosts, host_id, on_one_host
from fleettrain.distributed.role import Role
from fleettrain.distributed.variables import host_of, port_of
from fleettrain.errors import ConfigError, PeerError
from fleettrain.utils.log import say

_NOTICE = 30  # seconds
_FAREWELL = 10  # seconds that a rank which exits without a call waits to say so
_ABSENT, _NO_CALL = "did not join", "ended without any call"
_OWN_PORT = "Give each job a port of its own, and each of its ranks a number of its own."

_stores: dict[int, Counters] = {}  # this process's connection, by its rank


def join_timeout(default: float) -> float:
    """Seconds to wait for a process that has not yet appeared."""
    return float(os.environ.get("FLEETTRAIN_JOIN_TIMEOUT", default))


def resolve(address: str) -> tuple[str, int]:
    """The master's IP address and port. In a new Kubernetes job its name appears after a while."""
    host, deadline = host_of(address), time.monotonic() + 10 * peer_timeout()
    while True:
        try:
            return socket.gethostbyname(host), port_of(address)
        except socket.gaierror as error:
            if time.monotonic() > deadline:
                raise PeerError(f"cannot find the host of rank 0, {host!r}: {error}") from error
            time.sleep(1)


def every_rank(name: str) -> str:
    """The advice for a rank that is alone in the Trainer's method `name`."""
    return f"This rank calls {name}(): call it on every rank, not under `if is_main:`."


@contextmanager
def first_call(name: str) -> Iterator[None]:
    """Surround joining the job, so that an error names the method that the others did not call."""
    role = detect_role()
    with ExitStack() as stack:
        if role.servers and role.kind == "worker":  # it first waits for them, outside this module
            reason = f"a process of this job has ended before it joined. {every_rank(name)}"
            watchdog = Watchdog(lambda: reason if sibling_has_ended(role) else None)
            stack.callback(watchdog.close)
        try:
            yield
        except (ConfigError, PeerError) as error:
            if role.kind == "server" or not (_ABSENT in str(error) or _NO_CALL in str(error)):
                raise
            raise type(error)(f"{error}. {every_rank(name)}") from None


@functools.cache
def expect(role: Role) -> None:
    """Note that the others may wait for this rank, so that it tells them if it exits unjoined."""
    if role.master:
        atexit.register(_say_farewell, role, os.getpid())


def await_ranks(role: Role, master: tuple[str, int]) -> tuple[Counters, bool]:
    """Once every rank is there: a connection to the store, and whether they share this host."""
    here = f"fleettrain/hosts/{host_id()}"
    if (store := _stores.get(role.rank)) is None:
        store = _stores[role.rank] = _enter(role, master, join_timeout(900))
        if role.rank:
            start_store(role.rank, master)
        store.add(here, 1)
        store.add("fleettrain/joined", 1)

    def missing() -> str:
        if store.add("fleettrain/joined", 0) == role.world_size:
            return ""
        if store.add("fleettrain/left", 0):
            raise ConfigError(f"{_ranks(store, role, 'left', True)} {_NO_CALL}")
        absent = _ranks(store, role, "entered", False) or "a rank"
        if store.add("fleettrain/refused", 0):
            return f"{absent} (a rank of another job came to this port, and was refused)"
        return absent

    _wait(missing, role, join_timeout(900))
    one_host = store.add(here, 0) == role.world_size
    if one_host and role.rank == 0:
        close_to_other_hosts(master[1])
    return store, one_host


def _ranks(store: Counters, role: Role, mark: str, marked: bool) -> str:
    marks = [store.add(f"fleettrain/{mark}/{rank}", 0) for rank in range(role.world_size)]
    return ", ".join(f"rank {rank}" for rank, n in enumerate(marks) if bool(n) == marked)


def _enter(role: Role, master: tuple[str, int], seconds: float) -> Counters:
    """Open or reach the store. A rank of another job changes nothing there that counts."""
    if role.rank == 0:
        if not start_store(0, master):
            raise ConfigError(
                f"Rank 0 cannot listen at {role.master}: another job's rank 0, or another "
                f"program, has that port. {_OWN_PORT}"
            )
        if on_one_host(role):
            close_to_other_hosts(master[1])
        fingerprint.publish(store := Counters(master), role)
        store.add("fleettrain/entered/0", 1)
        return store
    first = f"rank 0 at {role.master}"
    _wait(lambda: "" if _listens(master) else first, role, seconds)
    store = Counters(master)
    _wait(lambda: "" if store.add("fleettrain/entered/0", 0) else first, role, seconds)
    if differs := fingerprint.difference(store, role):
        problem = f"its {differs} differs from this rank's"
    elif store.add(f"fleettrain/entered/{role.rank}", 1) > 1:
        problem = f"it already has a rank {role.rank}"
    else:
        return store
    store.add("fleettrain/refused", 1)
    raise ConfigError(
        f"Rank {role.rank} has met another job at {role.master}: {problem}. {_OWN_PORT}"
    )


def _say_farewell(role: Role, process: int) -> None:
    with suppress(ConfigError, PeerError, OSError):
        if _stores or process != os.getpid() or detect_role() != role:
            return
        seconds, address = 0 if failing() else _FAREWELL, str(role.master)
        store = _enter(role, (socket.gethostbyname(host_of(address)), port_of(address)), seconds)
        if not failing():  # or the others would blame the script for a call that it never reached
            store.add(f"fleettrain/left/{role.rank}", 1)
            store.add("fleettrain/left", 1)
        if role.rank == 0:  # the store ends with this process

            def missing() -> str:
                came = store.add("fleettrain/joined", 0) + store.add("fleettrain/left", 0)
                return "a rank" if came < role.world_size else ""

            _wait(missing, role, seconds)
            time.sleep(1 if store.add("fleettrain/joined", 0) else 0)


def _listens(address: tuple[str, int]) -> bool:
    try:
        with socket.create_connection(address, 5) as probe:
            return probe.getsockname() != address  # a free local port can connect to itself
    except OSError:
        return False


def _wait(missing: Callable[[], str], role: Role, limit: float) -> None:
    began, told = time.monotonic(), False
    while names := missing():
        waited = time.monotonic() - began
        if waited > limit:
            raise PeerError(
                f"{names} {_ABSENT} within {limit:g} s (FLEETTRAIN_JOIN_TIMEOUT sets this wait)"
            )
        if waited > 3 and sibling_has_ended(role):
            raise PeerError(f"{names} {_ABSENT}, and a process of this job has already ended")
        if waited > _NOTICE and not told:
            say(f"still waiting for {names}. Every rank has to make each call of the Trainer.")
            told = True
        time.sleep(min(0.005 + waited / 50, 0.5))
