"""A job on one host takes no connection from another, however it is started."""

import sys

import pytest

from tests.launch.commands import TRAIN, until
from tests.system.hosts import ADDRESSES, linked_hosts

pytestmark = pytest.mark.system

ALPHA, CRAWL = ADDRESSES["alpha"], [TRAIN, "--trouble=crawl"]
FLEETRUN = ["-m", "paddle.distributed.launch"]
LAUNCH = ["-m", "fleettrain", "launch"]
SERVERS = ["--server_num=1", "--trainer_num=2", *CRAWL, "--sparse"]
TWO_LAUNCHERS = [*LAUNCH, f"--endpoints={ALPHA}:6170,{ALPHA}:7000", "--nproc_per_node=1"]
MASTER = {"WORLD_SIZE": "2", "MASTER_ADDR": ALPHA, "MASTER_PORT": "6170"}
FLUID = {"PADDLE_PSERVER_IPS": ALPHA, "PADDLE_TRAINERS": "2"}
STARTS = {
    "fleetrun": [([*FLEETRUN, f"--host={ALPHA}", "--nproc_per_node=2", *CRAWL, "--sparse"], {})],
    "fleetrun with servers": [([*FLEETRUN, f"--host={ALPHA}", *SERVERS], {})],
    "launch": [([*LAUNCH, "--nproc_per_node=2", *CRAWL], {"GLOO_SOCKET_IFNAME": "wire"})],
    "two launchers": [([*TWO_LAUNCHERS, f"--node_rank={n}", *CRAWL], {}) for n in (0, 1)],
    "by hand": [([*CRAWL, "--sparse"], MASTER | {"RANK": rank}) for rank in "01"],
    "by hand with servers": [
        ([*CRAWL, "--sparse"], FLUID | {"PADDLE_TRAINING_ROLE": kind, "PADDLE_TRAINER_ID": rank})
        for kind, rank in [("PSERVER", "0"), ("TRAINER", "0"), ("TRAINER", "1")]
    ],
}
_KNOCK = """
import socket, sys
for port in sys.argv[2:]:
    with socket.socket() as probe:
        probe.settimeout(1)
        if probe.connect_ex((sys.argv[1], int(port))) == 0:
            print(port)
"""


def open_ports(host, other):
    """The ports of the host's training processes and launchers that `other` can connect to."""
    listeners = host.run("ss", "-Hltnp").splitlines()
    ports = [line.split()[3].rpartition(":")[2] for line in listeners if '"python' in line]
    assert ports
    return other.run(sys.executable, "-c", _KNOCK, ADDRESSES[host.name], *ports).split()


@pytest.fixture
def hosts(tmp_path):
    with linked_hosts(tmp_path) as hosts:
        yield hosts


def under_way(host, processes):
    until(lambda: (host.disk / "troubled").exists() or any(p.code for p in processes))
    assert not any(p.code for p in processes), [p.output for p in processes]


@pytest.mark.parametrize("name", STARTS)
def test_no_port_is_open_to_another_host(hosts, name):
    alpha, beta = hosts
    under_way(alpha, [alpha.start(sys.executable, *words, env=env) for words, env in STARTS[name]])
    assert open_ports(alpha, alpha) and not open_ports(alpha, beta)


def test_hosts_that_share_a_name_are_two_hosts(hosts):
    for host in hosts:
        host.run("hostname", "twin")
    ranks = [
        host.start(sys.executable, *CRAWL, env=MASTER | {"RANK": str(rank)})
        for rank, host in enumerate(hosts)
    ]
    under_way(hosts[1], ranks)
    assert "6170" in open_ports(*hosts)
