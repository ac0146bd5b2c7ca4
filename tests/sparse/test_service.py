import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from fleettrain.errors import ConfigError, PeerError
from fleettrain.sparse.service import wire
from fleettrain.sparse.service.operations import ALLOWED
from fleettrain.sparse.service.remote import RemoteTable
from fleettrain.sparse.service.server import Server
from fleettrain.sparse.service.transport import CALL, TOKEN_KEY, grpc
from fleettrain.sparse.table.protocol import Rows, Spec
from fleettrain.sparse.table.rules import Rule
from fleettrain.sparse.table.table import Table
from tests.sparse.fuzz import OPERATIONS, fuzz
from tests.sparse.service import TRANSPORT, connected, serving

SPEC = Spec(2, seed=3, init_scale=0.1)
IDS, ONES, SGD = np.arange(-20, 20), np.ones((40, 2), "f4"), Rule("sgd", 1.0)
IMPATIENT = replace(TRANSPORT, join_timeout=0.5, peer_timeout=3)


@contextmanager
def closed_port():
    """An address where nobody listens, and which no other test can take."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield "{}:{}".format(*holder.getsockname())


def test_a_sharded_table_equals_a_local_one(monkeypatch):
    monkeypatch.setattr("fleettrain.sparse.table.table.CHUNK_BYTES", 150)
    rng, rule = np.random.default_rng(0), Rule("adam", 0.1, beta1=0.9, beta2=0.99, epsilon=1e-8)
    with serving(3) as servers, connected(servers) as client:
        tables = Table(SPEC), RemoteTable(client, "t", SPEC)
        steps = [rng.permutation(IDS)[:size] for size in (9, 0, 1, 25)]
        for table in tables:
            table.restart(2)
            for ids in steps:
                table.update(ids, np.float32(np.sin([ids, ids + 1]).T.copy()), rule)
            table.prune(max_age=2)
        local, remote = tables
        assert (len(remote), remote.status().steps) == (len(local), 4)
        assert sum(len(rows.ids) for rows in remote.chunks()) == len(local)
        assert np.array_equal(remote.read(IDS), local.read(IDS))
        assert all(map(np.array_equal, remote.export(IDS), local.export(IDS)))


def test_a_synchronous_update_waits_for_a_worker_that_is_slower_than_every_deadline():
    def work(rank):
        with connected(servers, rank, 2, replace(IMPATIENT, join_timeout=30)) as client:
            table = RemoteTable(client, "t", Spec(2))
            time.sleep(4 * rank)
            table.stage(IDS[rank:], ONES[rank:])
            norm = table.staged_norm_later()()
            table.commit(SGD)
            return norm, table.read(IDS[:2]).tolist()

    with (
        serving(2, 2, replace(IMPATIENT, join_timeout=30)) as servers,
        ThreadPoolExecutor() as pool,
    ):
        assert list(pool.map(work, range(2))) == [(2 + 39 * 8, [[-1, -1], [-2, -2]])] * 2
        servers[0].wait()


class Dropped(grpc.RpcError):
    def code(self):
        return grpc.StatusCode.UNAVAILABLE


def test_a_push_whose_reply_is_lost_is_applied_once():
    with serving() as servers, connected(servers) as client:
        table, link, sent = RemoteTable(client, "t", Spec(2)), client._links[0], []
        call = link.call

        def lossy(request, deadline, metadata):
            sent.append(call(request, deadline, metadata))
            if len(sent) < 3:
                raise Dropped
            return sent[-1]

        link.call = lossy
        table.update(IDS, ONES, SGD)
        assert np.array_equal(table.read(IDS), -ONES)
        assert len(sent) == 3


def test_delay_compensation_follows_the_formula():
    with serving() as servers, connected(servers) as client:
        table = RemoteTable(client, "t", Spec(2))
        table.assign(IDS, 5 * ONES)
        table.compensate(IDS, ONES, 2 * ONES, SGD._replace(scale=2.0), 0.5)
        assert np.array_equal(table.read(IDS), (5 - (2 + 0.5 * 2 * 2 * (5 - 2))) * ONES)


def test_a_merged_change_counts_less_for_each_that_came_between():
    with serving() as servers, connected(servers) as client:
        table = RemoteTable(client, "t", Spec(2))
        change = table.export(IDS)._replace(weights=ONES)
        table.merge(change.take(slice(1)), 1)
        table.merge(Rows(*change), 1)
        assert table.read(IDS[:2])[:, 0].tolist() == [1.5, 1]


def test_a_change_that_comes_late_is_as_old_as_its_step():
    with serving() as servers, connected(servers) as client:
        table = RemoteTable(client, "t", Spec(2))
        table.clear(10)
        table.merge(table.export(IDS[1:3]), 3)
        table.merge(table.export(IDS[:2]), 1)
        assert table.export(IDS[:3]).usage[:, 1].tolist() == [11, 13, 13]
        assert table.status() == (3, 0, 3, 13, 0)


def test_a_wrong_token_is_refused_and_the_server_carries_on():
    with serving() as servers:
        stranger = connected(servers, transport=replace(TRANSPORT, token="wrong"))
        with pytest.raises(PeerError, match=r"server 0 at .* token.*FLEETTRAIN_TOKEN"), stranger:
            pass
        with TRANSPORT.channel(servers[0].address) as channel:
            with pytest.raises(grpc.RpcError) as refusal:
                channel.unary_unary(CALL)(wire.encode([0, "x", 1, []]), 10)
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
        with connected(servers) as client:
            assert len(RemoteTable(client, "t", SPEC)) == 0


def test_a_server_binds_only_its_own_address_and_never_shares_it():
    with serving() as (server,):
        port = int(server.address.split(":")[1])
        socket.create_server(("127.0.0.2", port)).close()
        with pytest.raises(ConfigError, match="in use"):
            Server(server.address, (0, 1), 1, TRANSPORT)


def test_oversized_messages_are_refused_and_the_server_carries_on():
    with serving() as servers, connected(servers) as client:
        with TRANSPORT.channel(servers[0].address) as channel:
            request = bytes(wire.MAX_MESSAGE_BYTES + 1)
            with pytest.raises(grpc.RpcError) as refusal:
                channel.unary_unary(CALL)(request, 30, [(TOKEN_KEY, TRANSPORT.token)])
            assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        table = RemoteTable(client, "t", Spec(60000))
        with pytest.raises(PeerError, match="over the limit"):
            table.read(np.arange(10**6))
        assert table.read(IDS).shape == (40, 60000)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_damaged_requests_are_refused():
    outcomes = fuzz(range(600))
    assert min(outcomes[kind] for kind in ("done", "refused", "malformed")) > 20


@pytest.mark.parametrize(
    "operation",
    [
        ("table", "t"),
        ("empty", "t"),
        ("__init__", "t", SPEC),
        ("clear", "t"),
        ("clear", "t", 0, 0),
        ("clear", "t", None),
        ("restart", "t", 1, ONES, 0),
        ("open", "t", SPEC[:2]),
        ("update", "t", IDS.tolist(), ONES, SGD),
    ],
)
def test_only_listed_operations_run_and_only_with_their_arguments(operation):
    with serving() as servers, connected(servers) as client:
        table = RemoteTable(client, "t", SPEC)
        table.assign(IDS, ONES)
        with pytest.raises(PeerError, match="refused a request"):
            client.ask({0: operation})
        assert table.status() == (40, 0, 0, 0, 0)


def test_the_fuzzer_knows_every_operation_on_rows():
    public = set(ALLOWED)
    assert public - {name for name, *_ in OPERATIONS} == {"meet", "drop", "clear", "reschedule"}


@pytest.mark.parametrize(
    ("rank", "workers", "message"), [(0, 2, "another process"), (1, 3, "for 2 workers, not")]
)
def test_a_worker_of_another_job_is_refused(rank, workers, message):
    with (
        serving(1, 2) as servers,
        connected(servers, 0, 2),
        pytest.raises(PeerError, match=message),
        connected(servers, rank, workers),
    ):
        pass


def test_a_missing_worker_is_named_to_those_who_wait():
    with serving(1, 2, replace(TRANSPORT, join_timeout=1.5)) as servers:
        with pytest.raises(PeerError, match="worker 0 did not"), connected(servers, 1, 2) as client:
            client.ask({0: ("meet", None)})
        with pytest.raises(PeerError, match="worker 0 did not join"):
            servers[0].wait()


def test_a_missing_server_is_named():
    with closed_port() as address:
        missing = connected([address], transport=IMPATIENT)
        with pytest.raises(PeerError, match=f"server 0 at {address} did not answer"), missing:
            pass


def test_a_proxy_in_the_environment_is_not_used(monkeypatch):
    for name in ("no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    with closed_port() as address:
        monkeypatch.setenv("grpc_proxy", f"http://{address}")
        with serving() as servers, connected(servers) as client:
            assert len(RemoteTable(client, "t", SPEC)) == 0


def test_a_workers_long_error_in_any_script_reaches_the_others():
    with serving(1, 2) as servers, connected(servers, 0, 2) as client:
        with connected(servers, 1, 2) as failing:
            failing.close("错" * 5000)
        with pytest.raises(PeerError, match="worker 1 failed: 错错"):
            client.ask({0: ("meet", None)})


def test_a_restarted_server_is_not_mistaken_for_the_old_one():
    with serving() as (server,), connected([server]) as client:
        table = RemoteTable(client, "t", SPEC)
        server._server.stop(0).wait()
        successor = Server(server.address, (0, 1), 1, TRANSPORT)
        with pytest.raises(PeerError, match="restarted"):
            table.read(IDS)
        successor.stop()


def test_a_full_shard_ends_the_job():
    with serving() as servers, connected(servers) as client:
        table = RemoteTable(client, "t", Spec(2, "clicks", max_bytes=100))
        with pytest.raises(PeerError, match=r"server 0 .* 'clicks' is full"):
            table.assign(IDS, ONES)


def test_tls(tmp_path):
    def certified(name):
        folder = tmp_path / name
        folder.mkdir()
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
        command += " -subj /CN=job -addext subjectAltName=IP:127.0.0.1 -keyout tls.key -out tls.crt"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True, timeout=60)
        (folder / "ca.crt").write_bytes((folder / "tls.crt").read_bytes())
        return folder

    secure = replace(TRANSPORT, tls=certified("ours"))
    with serving(transport=secure) as servers:
        for tls in (None, certified("theirs")):
            stranger = connected(servers, transport=replace(IMPATIENT, tls=tls))
            with pytest.raises(PeerError, match="did not answer"), stranger:
                pass
        with connected(servers, transport=secure) as client:
            assert RemoteTable(client, "t", SPEC).read(IDS, True).all()
