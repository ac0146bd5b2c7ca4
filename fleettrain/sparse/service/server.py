"""A shard behind gRPC."""

import hmac
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from fleettrain.distributed.network import close_to_other_hosts, host_id
from fleettrain.distributed.variables import host_of, port_of
from fleettrain.errors import ConfigError, PeerError
from fleettrain.sparse.service import operations, wire
from fleettrain.sparse.service.membership import Membership
from fleettrain.sparse.service.shard import Shard
from fleettrain.sparse.service.transport import CALL, LEAVE, TOKEN_KEY, WATCH, Transport, grpc


class Server(grpc.GenericRpcHandler):
    """Serves shard `place[0]` of `place[1]` on `address` alone. Port 0 picks a free port.

    Other hosts are shut out from the start with `one_host`, and otherwise as soon as every worker
    has joined from this one.
    """

    def __init__(
        self,
        address: str,
        place: tuple[int, int],
        workers: int,
        transport: Transport,
        one_host: bool = False,
    ) -> None:
        host = host_of(address)
        _await_name(host, transport.join_timeout)
        self._layout, self._token = (*place, workers), transport.token.encode()
        self._membership = Membership(workers, transport)
        self._shard = Shard(self._membership)
        self.signalled = False  # whether to stop as soon as no worker is connected
        self._handlers = {
            WATCH: grpc.unary_stream_rpc_method_handler(self._watch),
            CALL: grpc.unary_unary_rpc_method_handler(self._call),
            LEAVE: grpc.unary_unary_rpc_method_handler(self._leave),
        }
        # A worker needs a thread for its stream and one for its call, and as many for retries.
        self._pool = ThreadPoolExecutor(4 * workers + 4, "fleettrain-server")
        self._server = grpc.server(self._pool, [self], options=transport.options())
        try:
            self.address = f"{host}:{transport.listen(self._server, address)}"
        except RuntimeError:
            raise ConfigError(
                f"Cannot serve on {address}: port {port_of(address)} is in use, the address is "
                f"not this host's{', or the TLS files are bad' if transport.tls else ''}. "
                "Give it a free port on one of this host's addresses."
            ) from None
        # The workers that may yet turn out to be on another host.
        self._maybe_remote = set() if one_host else set(range(workers))
        if one_host:
            close_to_other_hosts(port_of(self.address))
        self._server.start()

    def wait(self) -> None:
        """Serve until every worker has left, or raise once one is lost."""
        try:
            while not self._membership.over.wait(0.2):
                if self.signalled and not any(
                    member.streams for member in self._membership.members
                ):
                    self._membership.fail("a signal ended it before its workers were done")
                self._membership.check()
            self._membership.check()
        finally:
            self.stop()

    def stop(self) -> None:
        """Stop serving. Workers that are still connected fail."""
        if not self._membership.over.is_set():
            self._membership.fail("it was stopped")
        self._server.stop(grace=2).wait()
        self._pool.shutdown()

    def answer(self, request: bytes) -> bytes:
        """The reply to the worker in this process, whose requests need no network and no retry."""
        rank, _, _, batch = wire.decode(request)
        return self._run(rank, batch)

    def service(self, details: Any) -> Any:
        """gRPC asks this for the handler of each call."""
        token = dict(details.invocation_metadata).get(TOKEN_KEY, "")
        if hmac.compare_digest(token.encode(errors="replace"), self._token):
            return self._handlers.get(details.method)
        # A streaming handler runs before any message is read, so a stranger's is never held.
        return grpc.stream_stream_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong token")
        )

    def _watch(self, request: bytes, context: Any) -> Iterator[bytes]:
        """A stream that stays open as long as both ends live, and carries news of a failure."""
        with _refusing(context):
            rank, process, layout, known, host = wire.decode(request)
            if tuple(layout) != self._layout:
                raise ValueError(
                    "this is server {} of {} for {} workers, not {} of {} for {}".format(
                        *self._layout, *layout
                    )
                )
            if known and self._membership.member(rank, process).process is None:
                raise PeerError("it was restarted, and has lost its tables")
            self._membership.connect(rank, str(process))
        if not context.add_callback(lambda: self._membership.disconnect(rank)):
            self._membership.disconnect(rank)
        with self._membership.changed:
            if rank in self._maybe_remote and host == host_id():
                self._maybe_remote.remove(rank)
                if not self._maybe_remote:
                    close_to_other_hosts(port_of(self.address))
        yield b""
        with _refusing(context):
            while context.is_active() and not self._membership.over.wait(0.5):
                self._membership.check()
            self._membership.check()

    def _call(self, request: bytes, context: Any) -> bytes:
        """Run a worker's operations once, however often it sends them."""
        with _refusing(context):
            rank, process, sequence, batch = wire.decode(request)
            member = self._membership.member(rank, process)
            if member.process is None:
                raise PeerError("it was restarted, and has lost its tables")
            while not member.busy.acquire(timeout=1):
                if not context.is_active():
                    return b""
            try:
                if sequence == member.sequence + 1:
                    member.sequence, member.reply = sequence, self._run(rank, batch)
                elif sequence != member.sequence:
                    raise ValueError(f"request {sequence!r:.20} cannot follow {member.sequence}")
                return member.reply
            finally:
                member.busy.release()

    def _leave(self, request: bytes, context: Any) -> bytes:
        with _refusing(context):
            self._membership.leave(*wire.decode(request))
        return b""

    def _run(self, rank: int, batch: Any) -> bytes:
        """The reply is an error's text, or each operation's result."""
        try:
            with self._membership.changed:
                if self._membership.failure:  # the streams look out for new ones
                    raise PeerError(self._membership.failure)
                results = [operations.run(self._shard, rank, *operation) for operation in batch]
            return wire.encode([None, results])
        except MemoryError as error:
            self._membership.fail(str(error) or "it ran out of memory")
            raise PeerError(self._membership.failure) from None
        except PeerError:
            raise
        except Exception as error:
            return wire.encode([f"{error!r:.500}", None])


@contextmanager
def _refusing(context: Any) -> Iterator[None]:
    try:
        yield
    except PeerError as error:
        context.abort(grpc.StatusCode.ABORTED, _details(error))
    except (ValueError, TypeError, LookupError) as error:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, _details(error))


def _details(error: Exception) -> str:
    """They travel in a header of 8 KB at most, where each byte beyond ASCII takes three."""
    return str(error).encode(errors="replace")[:2000].decode(errors="ignore")


def _await_name(host: str, timeout: float) -> None:
    """A pod's own DNS name appears some seconds after the pod starts."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(socket.gaierror):
            socket.getaddrinfo(host.strip("[]"), None)
            return
        time.sleep(0.5)
    raise ConfigError(
        f"This server's own name, {host}, did not resolve within {timeout:g} s. "
        "List it by its IP address, or raise FLEETTRAIN_JOIN_TIMEOUT."
    )
