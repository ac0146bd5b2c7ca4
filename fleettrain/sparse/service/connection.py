"""This process's part in a job with servers: serving, or one client for as long as it lives."""

import itertools
import os
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from fleettrain.distributed.collective import join
from fleettrain.distributed.group import Group
from fleettrain.distributed.joining import join_timeout, resolve
from fleettrain.distributed.liveness import Watchdog, peer_timeout
from fleettrain.distributed.network import on_one_host, own_address, reserved_port
from fleettrain.distributed.role import Role
from fleettrain.distributed.secret import job_token
from fleettrain.errors import PeerError
from fleettrain.sparse.service.client import Client
from fleettrain.sparse.service.operations import on_shard
from fleettrain.sparse.service.remote import RemoteTable
from fleettrain.sparse.service.server import Server
from fleettrain.sparse.service.shard import Shard
from fleettrain.sparse.service.transport import Transport
from fleettrain.sparse.table.protocol import Spec
from fleettrain.utils.log import say

# With the watchdog's patience, this is under the 30 s after which gloo gives up.
# It can be shorter than the heartbeat's, as gRPC's pings are answered while Python is busy.
_PEER_TIMEOUT = 20


def _transport(tls: str | os.PathLike[str] | None) -> Transport:
    folder = tls or os.environ.get("FLEETTRAIN_TLS")
    silence = peer_timeout(_PEER_TIMEOUT)
    return Transport(job_token(), join_timeout(50), silence, Path(folder) if folder else None)


def serve(role: Role, tls: str | os.PathLike[str] | None) -> NoReturn:
    """Be the job's server `role.rank` until its workers are done, and then exit."""
    place = role.rank, len(role.servers)
    server = Server(
        role.servers[role.rank], place, role.world_size, _transport(tls), on_one_host(role)
    )
    say(f"server {role.rank} of {len(role.servers)} at {server.address}")
    # A scheduler signals every process at once, and the workers need their servers to save.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(server, "signalled", True))
    server.wait()
    sys.exit(0)


class Connection:
    """A worker's view of the job. Without dedicated servers, every worker also hosts a shard."""

    def __init__(self, role: Role, device: str, tls: str | os.PathLike[str] | None) -> None:
        transport = _transport(tls)
        self.group, self._shard, servers = Group(), None, role.servers
        self._keys, self._grace = itertools.count(), transport.grace
        if not servers:
            self.group = join(role, device)
            own = f"{own_address(role, resolve(str(role.master)))}:0"
            place = role.rank, role.world_size
            self._shard = Server(own, place, role.world_size, transport, self.group.one_host)
            servers = tuple(self.group.gather(self._shard.address))
        noun = "server" if role.servers else "worker"
        hosted = self._shard.answer if self._shard else None
        self.client = Client(servers, role.rank, role.world_size, transport, noun, hosted)
        # After a failure, the script may stay blocked elsewhere, as in a collective.
        Watchdog(lambda: None if self.client.raised else self.client.failure)
        # Unlike `atexit`, this runs while a hosted shard's thread pool still takes work.
        threading._register_atexit(self._leave, os.getpid())  # type: ignore[attr-defined]
        self.client.join()
        if role.servers:
            self.group = join(replace(role, master=self._meet(role)), device)

    def open(self, spec: Spec) -> RemoteTable:
        """A new table. Workers open theirs in the same order, so a count can name them."""
        return RemoteTable(self.client, str(next(self._keys)), spec)

    @property
    def shards(self) -> int:
        """How many servers, or workers, hold a part of each table."""
        return self.client.size

    def flush(self) -> None:
        """Send the updates that are queued."""
        self.client.flush()

    def agree(self, boundary: int, has_data: bool, requests: set[str]) -> tuple[bool, list[str]]:
        """Pass a boundary between steps, counted from 1, without waiting for slower workers.

        Returns whether any worker has data there, and what all workers are asked to do there.
        """
        operation = on_shard(Shard.agree, boundary, has_data, sorted(requests))
        any_data, asked = self.client.ask({0: operation})[0]
        return any_data, asked

    def reschedule(self) -> None:
        """On one worker, before any calls `agree`: count the boundaries from 1 again."""
        self.client.ask({0: on_shard(Shard.reschedule)})

    def _meet(self, role: Role) -> str:
        """Wait until every worker is there, and return the address where they form their group."""
        offer = role.workers[0] if role.workers else None
        if role.rank == 0 and offer is None:
            offer = f"{own_address(role, resolve(role.servers[0]))}:{reserved_port('meeting')}"
        return self.client.ask({0: on_shard(Shard.meet, offer)})[0]

    def _leave(self, process: int) -> None:
        if process != os.getpid():  # a forked DataLoader worker
            return
        error = getattr(sys, "last_value", None)
        if isinstance(error, PeerError):
            # A collective cannot tell which peer it lost, but the servers soon will.
            self.client.ended.wait(self._grace + 2)
        if self.client.failure and self.client.failure not in str(error):
            self.client.raised = True
            say(f"PeerError: {self.client.failure}")
        self.client.close(error and f"{type(error).__name__}: {error}")
        if self._shard:
            self.group.leave()
            with suppress(PeerError):  # the others report it
                self._shard.wait()


_joined: list[Connection] = []


def connect(role: Role, device: str, tls: str | os.PathLike[str] | None) -> Connection:
    """Join the job on the first call. Every Trainer of the process shares the connection."""
    if not _joined:
        _joined.append(Connection(role, device, tls))
    return _joined[0]
