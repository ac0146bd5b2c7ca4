"""What both ends of a gRPC connection agree on."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fleettrain.errors import ConfigError
from fleettrain.sparse.service.wire import MAX_MESSAGE_BYTES

# Forked DataLoader workers never call gRPC, whose fork handlers would only log and stall.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# gRPC's own resolver passes over nsswitch.conf, and so over names that the launcher and gloo find.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
import grpc as grpc

WATCH, CALL, LEAVE = (f"/fleettrain.Shard.v1/{name}" for name in ("Watch", "Call", "Leave"))
TOKEN_KEY = "fleettrain-token"


@dataclass(frozen=True)
class Transport:
    token: str = field(repr=False)
    join_timeout: float  # how long a peer may take to appear
    peer_timeout: float  # how long it may then be out of reach
    tls: Path | None = None  # a folder with tls.crt, tls.key and ca.crt

    @property
    def grace(self) -> float:
        """How long a broken connection may take to come back."""
        return self.peer_timeout / 3

    def options(self) -> list[tuple[str, int]]:
        # gRPC answers pings without the GIL, so they tell a slow process from a frozen one.
        ping, answer = int(self.peer_timeout * 1000 / 6), int(self.peer_timeout * 1000 / 2)
        return [
            ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
            ("grpc.keepalive_time_ms", ping),
            ("grpc.keepalive_timeout_ms", answer),
            ("grpc.http2.ping_timeout_ms", answer),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.http2.max_ping_strikes", 0),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.min_reconnect_backoff_ms", int(self.grace * 1000)),  # the time to connect
            ("grpc.max_reconnect_backoff_ms", 500),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_retries", 0),
            ("grpc.enable_http_proxy", 0),
            ("grpc.so_reuseport", 0),  # or two jobs could share a port without noticing
        ]

    def channel(self, address: str) -> Any:
        if self.tls is None:
            return grpc.insecure_channel(address, self.options())
        credentials = grpc.ssl_channel_credentials(self._read("ca.crt"))
        return grpc.secure_channel(address, credentials, self.options())

    def listen(self, server: Any, address: str) -> int:
        if self.tls is None:
            return server.add_insecure_port(address)
        credentials = grpc.ssl_server_credentials([(self._read("tls.key"), self._read("tls.crt"))])
        return server.add_secure_port(address, credentials)

    def _read(self, name: str) -> bytes:
        assert self.tls is not None
        try:
            return (self.tls / name).read_bytes()
        except OSError as error:
            raise ConfigError(
                f"Cannot read {name} in the TLS folder: {error}. "
                "The folder needs tls.crt, tls.key and ca.crt"
            ) from None
