"""Real servers and clients on loopback, as threads of the test's process."""

from contextlib import ExitStack, contextmanager

from fleettrain.sparse.service.client import Client
from fleettrain.sparse.service.server import Server
from fleettrain.sparse.service.transport import Transport

TRANSPORT = Transport("secret", join_timeout=30, peer_timeout=30)


@contextmanager
def serving(servers=1, workers=1, transport=TRANSPORT):
    with ExitStack() as stack:
        started = []
        for index in range(servers):
            started.append(Server("127.0.0.1:0", (index, servers), workers, transport))
            stack.callback(started[-1].stop)
        yield started


@contextmanager
def connected(servers, rank=0, workers=1, transport=TRANSPORT):
    addresses = [getattr(server, "address", server) for server in servers]
    client = Client(addresses, rank, workers, transport, "server")
    try:
        client.join()
        yield client
    finally:
        client.close()
