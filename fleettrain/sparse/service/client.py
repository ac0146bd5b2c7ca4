"""A worker's connections to the servers."""

import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from fleettrain.distributed.network import host_id
from fleettrain.distributed.secret import TOKEN_VARIABLE
from fleettrain.errors import PeerError
from fleettrain.sparse.service import wire
from fleettrain.sparse.service.transport import CALL, LEAVE, TOKEN_KEY, WATCH, Transport, grpc
from fleettrain.sparse.service.wire import Operation
from fleettrain.utils.signals import uninterrupted

_TRANSIENT = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)


class _Link:
    """One server."""

    def __init__(self, name: str, address: str) -> None:
        self.name, self.address = name, address
        self.channel: Any = None
        self.call: Any = None
        self.joined = threading.Event()
        self.queue: list[Operation] = []
        self.answers: list[Any] = []  # the next request puts the queue's results here
        self.sequence = 0


class Client:
    """Calls have deadlines, and are repeated for as long as the server lives.

    A thread for each server holds a stream open, by which each end knows that the other lives.
    If this worker hosts server number `rank`, `hosted` gives that one's reply to a request.
    """

    def __init__(
        self,
        servers: Sequence[str],
        rank: int,
        workers: int,
        transport: Transport,
        noun: str,
        hosted: Callable[[bytes], bytes] | None = None,
    ) -> None:
        self.size, self.rank, self.workers = len(servers), rank, workers
        self.failure: str | None = None
        self.ended = threading.Event()
        self.raised = False  # whether the script has been told of the failure
        self.unused: list[str] = []  # the keys of tables that the servers may drop
        self._transport, self._process = transport, secrets.token_hex(8)
        self._hosted = hosted
        self._metadata = ((TOKEN_KEY, transport.token),)
        self._lock = threading.RLock()
        self._links = [_Link(f"{noun} {i} at {a}", a) for i, a in enumerate(servers)]
        for link in self._links:
            self._connect(link)
        self._threads = [
            threading.Thread(target=self._watch, args=(i,), name="fleettrain-link", daemon=True)
            for i in range(self.size)
        ]
        for thread in self._threads:
            thread.start()

    def join(self) -> None:
        """Wait until every server has answered."""
        for link in self._links:
            while not link.joined.wait(0.05):
                self.check()

    def check(self) -> None:
        """Raise if the job has failed, or this worker has left it."""
        if self.ended.is_set():
            self.raised = True
            raise PeerError(self.failure or "This worker has left its servers.")

    def post(self, operations: dict[int, Operation]) -> None:
        """Queue an operation for each of these servers, until the next request."""
        with self._lock:
            for server, operation in operations.items():
                self._links[server].queue.append(operation)

    def ask(self, operations: dict[int, Operation]) -> list[Any]:
        """Send these operations after all queued ones, to all servers at once."""
        with uninterrupted(), self._lock:
            self.check()
            return self.ask_later(operations)()

    def ask_later(self, operations: dict[int, Operation]) -> Callable[[], list[Any]]:
        """`post`, with a function that gives the results. It sends the queues if need be."""
        with self._lock:
            places = [(self._links[i].answers, len(self._links[i].queue)) for i in operations]
            self.post(operations)

        def results() -> list[Any]:
            if not all(answers for answers, _ in places):
                self.flush()
            return [answers[place] for answers, place in places]

        return results

    def flush(self) -> None:
        """Send the queued operations."""
        with uninterrupted(), self._lock:
            self.check()
            answers = [link.answers for link in self._links]
            try:
                results = self._exchange()
            except ValueError:
                self.check()  # gRPC's answer to a call on a channel that a failure has closed
                raise
            for server, (error, values) in results.items():
                if error:
                    raise PeerError(f"{self._links[server].name} refused a request: {error}")
                answers[server] += values

    def close(self, error: str | None = None) -> None:
        """Tell the servers that this worker is done, or why it failed."""
        self.ended.set()
        request = wire.encode([self.rank, self._process, error or self.failure])
        for link in self._links:
            # On a new channel, because a failure closes the usual one.
            with suppress(grpc.RpcError), self._transport.channel(link.address) as channel:
                channel.unary_unary(LEAVE)(request, self._transport.grace / 2, self._metadata)
            link.channel.close()
        for thread in self._threads:
            thread.join(2)  # it may be stuck for good, if a call was interrupted after all

    def _exchange(self) -> dict[int, Any]:
        """The futures end with this call. Later, their destructors could swallow a Ctrl-C."""
        requests = {i: self._request(link) for i, link in enumerate(self._links) if link.queue}
        # A future costs a thread, so one request is a plain call: that to this process, if any.
        order = sorted(requests, key=lambda i: i != self.rank)
        futures = {i: self._start(i, requests[i]) for i in order[1:]}
        return {i: self._finish(i, requests[i], futures.get(i)) for i in order}

    def _request(self, link: _Link) -> bytes:
        operations, link.queue, link.answers = link.queue, [], []
        request = wire.encode([self.rank, self._process, link.sequence + 1, operations])
        link.sequence += 1
        return request

    def _start(self, server: int, request: bytes) -> Any:
        return self._links[server].call.future(
            request, self._transport.peer_timeout, self._metadata
        )

    def _finish(self, server: int, request: bytes, future: Any) -> Any:
        link, deadline = self._links[server], self._transport.peer_timeout
        if self._hosted and server == self.rank:
            try:
                return wire.decode(self._hosted(request))
            except PeerError as error:
                self._end(f"{link.name} reports: {error}")
                self.check()
        while True:
            try:
                reply = future.result() if future else link.call(request, deadline, self._metadata)
                return wire.decode(reply)
            except grpc.RpcError as error:
                if error.code() not in _TRANSIENT:
                    self._fail(link, error)
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    deadline *= 2  # or a large message might never cross a slow network
            self.ended.wait(0.1)
            self.check()
            future = None

    def _connect(self, link: _Link) -> None:
        link.channel = self._transport.channel(link.address)
        link.call = link.channel.unary_unary(CALL)

    def _watch(self, server: int) -> None:
        link, transport = self._links[server], self._transport
        deadline: float | None = time.monotonic() + transport.join_timeout
        while not self.ended.is_set():
            layout = (server, self.size, self.workers)
            hello = wire.encode([self.rank, self._process, layout, link.joined.is_set(), host_id()])
            try:
                with suppress(ValueError):
                    for _ in link.channel.unary_stream(WATCH)(hello, metadata=self._metadata):
                        link.joined.set()
                        deadline = None
                return
            except grpc.RpcError as error:
                deadline = deadline or time.monotonic() + transport.grace
                if error.code() not in _TRANSIENT or time.monotonic() > deadline:
                    self._fail(link, error)
            if not self.ended.wait(0.1) and not link.joined.is_set():
                link.channel.close()  # a new channel looks the name up again at once
                self._connect(link)

    def _fail(self, link: _Link, error: Any) -> None:
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            problem = (
                f"refused this worker's token. Set {TOKEN_VARIABLE} to the same secret in every "
                "process, or share the home folder"
            )
        elif error.code() not in _TRANSIENT:
            problem = f"reports: {error.details()}"
        elif link.joined.is_set():
            problem = "is dead, frozen or cut off"
        else:
            problem = (
                f"did not answer within {self._transport.join_timeout:g} s, the wait that "
                f"FLEETTRAIN_JOIN_TIMEOUT sets ({error.details()})"
            )
        self._end(f"{link.name} {problem}")

    def _end(self, failure: str) -> None:
        if self.ended.is_set():
            return
        self.failure = failure
        self.ended.set()
        for other in self._links:
            other.channel.close()  # which ends the calls that wait on it
